"""Running ONNX, TFLite and Circle models, whole or a layer at a time, each in its own runtime."""
