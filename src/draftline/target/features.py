"""The way to a target's features."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from draftline.data.plan import Batch
from draftline.target.general import GeneralTarget
from draftline.target.model import load_model
from draftline.target.source import Source


class Target(Protocol):
    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""


def load_target(source: Source, taps: Sequence[int], device: torch.device, dtype: torch.dtype) -> Target:
    return GeneralTarget(load_model(source, device, dtype), taps)
