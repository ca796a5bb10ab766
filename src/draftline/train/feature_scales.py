"""Bring every channel of the features to the same size for training, and fold that into the export.

A target's deep layers are many times larger than its early ones, and a few channels dwarf the rest. The optimizer moves
all columns of `fc` alike, so the drafter would hardly hear the small channels. It is therefore trained on s ⊙ x, with

    s[c] = rms of all channels / rms of channel c

and the export holds fc · diag(s), which computes the same from plain features. Each s[c] is rounded to a power of two,
so that this is exact in every number format. F is the feature size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.drafter.model import Drafter

_MAX_ROWS = 2048
_MAX_EXPONENT = 6  # a channel that is all but silent in one batch may not be so in the next


def measure_exponents(batch: Batch, features: Tensor) -> Tensor:
    """log2 of each channel's scale, [F] in fp32, from the answers in `batch` and their `features` [token budget, F].

    Prompts are left out, since a document's first tokens have huge activations that no other token has.
    """
    rows = np.flatnonzero(batch.supervised & (batch.positions > 0))
    rows = rows[:: len(rows) // _MAX_ROWS + 1]
    mean_squares = features[torch.from_numpy(rows).to(features.device)].float().square().mean(0)
    exponents = 0.5 * (mean_squares.mean() / mean_squares).log2()
    return exponents.nan_to_num(0).clamp(-_MAX_EXPONENT, _MAX_EXPONENT).round()


class FeatureScales:
    """The scales of one run. Until they are set, features and weights are left as they are."""

    def __init__(self, drafter: Drafter) -> None:
        self._fc_weight = drafter.fc.weight
        self.values: Tensor | None = None  # [F]

    def set(self, exponents: Sequence[int] | None) -> None:
        """Take the scales from their log2, as a checkpoint stores them."""
        if exponents is not None:
            self.values = torch.tensor([2.0**exponent for exponent in exponents]).to(self._fc_weight)

    def apply(self, features: Tensor) -> None:
        """Scale a batch's features [token budget, F or more] in place. Further columns are the teacher's, and stay."""
        if self.values is not None:
            features[:, : len(self.values)].mul_(self.values)

    @contextmanager
    def folded(self) -> Iterator[None]:
        """Meanwhile, the drafter takes plain features."""
        if self.values is None:
            yield
            return
        self._fc_weight.data.mul_(self.values)
        try:
            yield
        finally:
            self._fc_weight.data.div_(self.values)
