"""Reading GGUF files, and where a model lies in one."""
