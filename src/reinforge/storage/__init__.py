"""The run folder: settings, metrics and checkpoints."""
