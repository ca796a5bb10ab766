"""The step, the optimizer, the exchange between ranks, checkpoints, the loop and the launcher."""

from draftline.train.command import TrainResult, train

__all__ = ["TrainResult", "train"]
