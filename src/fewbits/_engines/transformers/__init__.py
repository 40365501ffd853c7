"""Running a causal language model on text: KL and sensitivity. Only `opening` and `memory` load without torch."""
