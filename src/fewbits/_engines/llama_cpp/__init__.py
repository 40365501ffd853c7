"""Any GGUF, run by llama.cpp. That happens in a process of its own, and only there is `llama_cpp` imported."""
