"""compressed-tensors, the folder that transformers and vLLM load."""
