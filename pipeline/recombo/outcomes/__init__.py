"""Models of measured outcomes: their ensembles, intervals and suggestions."""
