"""Features from the families that we run ourselves: packed documents, fused layers, and FP8 if asked."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.kernels.backend import runs_triton
from draftline.kernels.compiling import capture, upload
from draftline.kernels.delta import Bounds
from draftline.kernels.rope import Rotation
from draftline.target.fast.attention import causal_attention
from draftline.target.fast.layers import FusedLayer
from draftline.target.fast.parts import Packing

TOKENS_AT_A_TIME = 16384  # matmuls are at full speed by then, and a longer batch would only take memory
_LAUNCH_BOUND = 4e10  # an MLP's weights times the tokens, below which Python takes longer than the GPU


class _Graph(NamedTuple):
    """A captured forward pass, and the buffers whose addresses it has recorded."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # [2, token budget]: tokens and positions
    out: Tensor  # holding it keeps its address from being used again


class FastTarget:
    """The feature source that runs our fused layers."""

    def __init__(self, embedding: Tensor, rotary: Any, layers: Sequence[FusedLayer], taps: Sequence[int]) -> None:
        """`layers` end with the last tap. `rotary` is the model's own rotary module."""
        self.embedding = embedding  # [vocab size, hidden]
        self.layers = layers
        self.taps = list(taps)
        self.frequencies = rotary.inv_freq.to(embedding.device).float()
        self.rotation_scale = rotary.attention_scaling
        self._graphs: dict[tuple[int, int], _Graph] = {}

    @torch.no_grad()
    def write_features(self, batch: Batch, out: Tensor) -> None:
        """Fill `out` [token budget, taps · hidden]. Rows of padding become zero."""
        inputs = torch.stack([torch.from_numpy(batch.tokens), torch.from_numpy(batch.positions)])
        if self._wants_graph(out):
            self._replay(inputs, out)
        else:
            self._run_in_pieces(inputs, batch.bounds, out)
        out[batch.num_tokens :] = 0

    def pack(self, positions: Tensor, bounds: Bounds | None) -> Packing:
        """What all layers share for the rows at `positions` [rows]."""
        rotation = Rotation.at(positions, self.frequencies, self.rotation_scale)
        attention = cache(partial(causal_attention, positions, bounds))  # layers with equal windows share one
        return Packing(positions, rotation, attention, bounds)

    def _wants_graph(self, out: Tensor) -> bool:
        """Whether launches would take longer than the work, and the layers can be captured."""
        if not out.is_cuda or not runs_triton(out):
            return False
        is_small = self.layers[0].feed_forward.num_active_weights * len(out) < _LAUNCH_BOUND
        return is_small and not any(layer.mixer.needs_bounds for layer in self.layers)

    def _replay(self, inputs: Tensor, out: Tensor) -> None:
        """Run the CUDA graph that writes to `out`. The padding is computed too, as documents of one token."""
        key = (out.data_ptr(), len(out))
        if key not in self._graphs:
            buffer = torch.zeros_like(inputs, device=out.device)
            (graph,) = capture([lambda: self._forward(buffer[0], buffer[1], None, out)], out.device)
            self._graphs[key] = _Graph(graph, buffer, out)
        captured = self._graphs[key]
        upload(captured.inputs, inputs)
        captured.graph.replay()

    def _run_in_pieces(self, inputs: Tensor, bounds: Sequence[int], out: Tensor) -> None:
        """Run without a graph, about `TOKENS_AT_A_TIME` rows at a time."""
        for piece in _pieces(bounds):
            rows = slice(piece[0], piece[-1])
            host_bounds = torch.tensor(piece) - piece[0]
            tokens = _to_device(inputs[0, rows], out.device)
            positions = _to_device(inputs[1, rows], out.device)
            device_bounds = _to_device(host_bounds, out.device)
            self._forward(tokens, positions, Bounds(host_bounds, device_bounds), out[rows])

    def _forward(self, tokens: Tensor, positions: Tensor, bounds: Bounds | None, out: Tensor) -> None:
        """Write the features of `tokens` [rows] to `out` [rows, taps · hidden]."""
        packing = self.pack(positions, bounds)
        features = out
        if out.dtype != self.embedding.dtype:
            features = torch.empty_like(out, dtype=self.embedding.dtype)
        columns_of_tap = dict(zip(self.taps, features.chunk(len(self.taps), 1), strict=True))

        hidden = self.embedding[tokens]
        update = None
        for number, layer in enumerate(self.layers):
            # A tap is the next layer's input, so that layer's first residual sum writes the features.
            hidden, update = layer(hidden, update, packing, columns_of_tap.get(number - 1))
        assert update is not None
        torch.add(hidden, update, out=columns_of_tap[self.taps[-1]])
        if features is not out:
            out.copy_(features)


def _to_device(host: Tensor, device: torch.device) -> Tensor:
    """A copy on `device` that the host does not wait for."""
    buffer = torch.empty_like(host, device=device)
    upload(buffer, host)
    return buffer


def _pieces(bounds: Sequence[int]) -> Iterator[Sequence[int]]:
    """The bounds of runs of whole documents, the runs about equally long."""
    num_tokens = bounds[-1]
    num_pieces = max(1, math.ceil(num_tokens / TOKENS_AT_A_TIME))
    first = 0
    for last in range(1, len(bounds)):
        is_full = bounds[last] - bounds[first] >= num_tokens / num_pieces
        if is_full or last == len(bounds) - 1:
            yield bounds[first : last + 1]
            first = last
