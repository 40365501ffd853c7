"""Reading a folder for MLX: its codes, and then its tensors under transformers' names."""
