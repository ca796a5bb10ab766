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
from draftline.target.hf.model import decoder_layers, tapped

# Rows are padded to the longest of their group. A CPU pays for padding in full; a GPU pays more for another launch.
_PADDING_PER_GROUP = {"cpu": 32, "cuda": 4096}


class _LastTapReached(Exception):
    """Ends a forward pass early."""


class TransformersTarget:
    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        """Takes `model` over, and frees its head and the layers after the last tap."""
        self.taps, self.layers, self.decoder = taps, decoder_layers(model), model.base_model
        for index in range(max(taps) + 1, len(self.layers)):
            self.layers[index] = nn.Identity()

    @torch.no_grad()
    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""
        out[batch.num_tokens :] = 0
        for group in _groups(batch.extents(), _PADDING_PER_GROUP[out.device.type]):
            self._write_group(batch, group, out.unflatten(1, (len(self.taps), -1)))

    def _write_group(self, batch: Batch, group: list[tuple[int, int]], out: Tensor) -> None:
        starts, ends = np.array(group).T
        places = starts[:, None] + np.arange((ends - starts).max())
        is_real = places < ends[:, None]
        tokens, origins, destinations = (
            torch.from_numpy(array).to(out.device)
            for array in (batch.tokens[np.where(is_real, places, 0)], np.flatnonzero(is_real), places[is_real])
        )

        def receive(place: int, hidden: Tensor) -> None:
            out[destinations, place] = hidden.flatten(0, 1)[origins].to(out.dtype)
            if place == len(self.taps) - 1:
                raise _LastTapReached

        with tapped(self.layers, self.taps, receive), suppress(_LastTapReached):
            self.decoder(input_ids=tokens, use_cache=False)


def _groups(extents: list[tuple[int, int]], most_padding: int) -> Iterator[list[tuple[int, int]]]:
    """Documents of similar length, longest first."""
    group: list[tuple[int, int]] = []
    longest = padding = 0
    for start, end in sorted(extents, key=lambda extent: extent[0] - extent[1]):
        if group and padding + longest - (end - start) > most_padding:
            yield group
            group = []
        if not group:
            longest, padding = end - start, 0
        group.append((start, end))
        padding += longest - (end - start)
    if group:
        yield group
