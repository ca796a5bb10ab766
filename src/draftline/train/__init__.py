"""The step, the optimizer, the exchange between ranks, checkpoints, the loop and the launcher."""
