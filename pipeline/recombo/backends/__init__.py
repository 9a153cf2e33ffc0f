"""Where work runs and is recorded: this process, Ray and MLflow."""
