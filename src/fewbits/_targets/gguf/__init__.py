"""GGUF, the file that llama.cpp runs."""
