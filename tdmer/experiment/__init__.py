"""Settings and presets, the training loop, evaluation and results."""
