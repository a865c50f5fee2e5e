"""Models, the training loop, metrics, callbacks and checkpoints."""
