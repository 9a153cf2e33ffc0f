"""Stored models, and all that a user does with one."""
