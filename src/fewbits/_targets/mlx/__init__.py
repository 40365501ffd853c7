"""MLX, the folder that mlx-lm loads."""
