"""How mlx-lm 0.32 names each family's tensors, and how it reads its config."""
