"""Model folders for mlx-lm."""
