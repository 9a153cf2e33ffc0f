"""A study: its plans, its jobs, their checkpoints, and the choices made on validation rows."""
