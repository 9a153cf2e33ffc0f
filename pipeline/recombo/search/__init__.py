"""The latent search: its objective, its optimizers and when a row stops."""
