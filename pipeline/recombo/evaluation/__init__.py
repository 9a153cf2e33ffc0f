"""Scores, their intervals, and estimates for the holes."""
