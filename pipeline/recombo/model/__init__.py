"""A fitted model: what it holds, its files, and all that a user does with one."""
