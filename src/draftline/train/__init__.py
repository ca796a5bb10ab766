"""Training: the step, the optimizer, validation and the loop."""
