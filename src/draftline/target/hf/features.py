"""Features from any transformers causal LM.

Each document gets a row of its own, padded on the right. That is exact for every causal model, recurrent ones
included, whereas packing needs each kind of layer to know about document boundaries.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from draftline.data.schedule import Batch
from draftline.target.hf.model import tapped
from draftline.target.skeleton import decoder_layers, find_decoder

# Rows are padded to the longest of their group. A CPU pays for padding in full; a GPU pays more for another launch.
_MAX_PADDING_PER_GROUP = {"cpu": 32, "cuda": 4096}

_Extent = tuple[int, int]  # where a document starts and ends in its batch


class _LastTapReached(Exception):
    """Ends a forward pass early."""


class TransformersTarget:
    """The feature source that runs the transformers model."""

    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        """Takes `model` over, and frees its head, its vision tower and the layers after the last tap."""
        self.taps = taps
        self.layers = decoder_layers(model)
        self.decoder = find_decoder(model)
        for index in range(max(taps) + 1, len(self.layers)):
            self.layers[index] = nn.Identity()

    @torch.no_grad()
    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""
        out[batch.num_tokens :] = 0
        by_tap = out.unflatten(1, (len(self.taps), -1))
        for group in _groups(batch.extents(), _MAX_PADDING_PER_GROUP[out.device.type]):
            self._write_group(batch, group, by_tap)

    def _write_group(self, batch: Batch, group: list[_Extent], out: Tensor) -> None:
        """Run some documents in one forward pass, and fill their rows of `out` [token budget, taps, hidden]."""
        starts, ends = np.array(group).T
        batch_rows = starts[:, None] + np.arange((ends - starts).max())  # [documents, longest]
        is_real = batch_rows < ends[:, None]
        tokens = torch.from_numpy(batch.tokens[np.where(is_real, batch_rows, 0)]).to(out.device)
        origins = torch.from_numpy(np.flatnonzero(is_real)).to(out.device)
        destinations = torch.from_numpy(batch_rows[is_real]).to(out.device)

        def receive(index: int, hidden: Tensor) -> None:
            out[destinations, index] = hidden.flatten(0, 1)[origins].to(out.dtype)
            if index == len(self.taps) - 1:
                raise _LastTapReached

        with tapped(self.layers, self.taps, receive), suppress(_LastTapReached):
            self.decoder(input_ids=tokens, use_cache=False)


def _length(extent: _Extent) -> int:
    start, end = extent
    return end - start


def _groups(extents: list[_Extent], max_padding: int) -> Iterator[list[_Extent]]:
    """Groups of documents of similar length, longest first."""
    group: list[_Extent] = []
    padding = 0
    for extent in sorted(extents, key=_length, reverse=True):
        if group:
            padding += _length(group[0]) - _length(extent)
        if padding > max_padding:
            yield group
            group = []
            padding = 0
        group.append(extent)
    if group:
        yield group
