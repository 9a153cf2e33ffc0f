"""Applies what the user knows about new rows to a model's probabilities. Nothing is refitted."""
