"""What a feature source is loaded with."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from draftline.data.schedule import Batch
from draftline.system.hardware import DTYPES
from draftline.target.source import Source


class LoadRequest(NamedTuple):
    """The arguments of `load_target`, as every backend gets them."""

    source: Source
    taps: Sequence[int]  # the layers whose outputs make up the features, ascending
    device: torch.device
    precision: str  # "fp32", "bf16" or "fp8"
    probe: Batch  # the documents that the preflight runs on
    report_loss: bool

    @property
    def dtype(self) -> torch.dtype:
        """The residual stream's number format."""
        return DTYPES[self.precision]
