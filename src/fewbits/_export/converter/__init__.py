"""Running the converter of a checkout of llama.cpp, without ever running a model's own code."""
