"""Running a causal language model on text: KL and sensitivity. Only `text` and `memory` work without torch."""
