"""A study's settings, and the params.yaml that holds them."""
