"""The real models that the benchmarks run."""

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
