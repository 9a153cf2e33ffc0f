"""The train, infer and evaluate stages of a study that has `data.outcome`."""
