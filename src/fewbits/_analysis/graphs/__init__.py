"""Comparing two ONNX, TFLite or Circle models on inputs."""
