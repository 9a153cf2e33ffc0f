"""Built-in tasks. Each makes every split of one repeat."""
