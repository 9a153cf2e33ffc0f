"""Novelty scores for new rows, and test-time adaptation to a batch of them."""
