"""Draws synthetic rows of any combination from a stored model."""
