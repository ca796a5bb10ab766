"""What a fused layer is made of: a token mixer and a feed-forward part, and what the two have in common.

Each part is built from the transformers module that it replaces, and keeps nothing of it but the numbers. All are
forward only, and work on the rows of packed documents.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from draftline.kernels.block_attention import Attend
from draftline.kernels.delta import Bounds
from draftline.kernels.rope import Rotation
from draftline.kernels.rows import Rows, quantise


class Packing(NamedTuple):
    """What layers need to know of the documents in their rows."""

    positions: Tensor  # [rows], from 0 in each document
    rotation: Rotation
    attention: Callable[[int | None], Attend]  # for a layer's sliding window, or for None
    bounds: Bounds | None  # None in a CUDA graph, where only `positions` changes from batch to batch


class LayerSettings(NamedTuple):
    """What every part of a layer is built with."""

    fp8: bool  # whether large matmuls run in FP8
    eps: float  # of the RMSNorms
    norm_offset: int  # the RMSNorms multiply by this plus the stored weight


class Mixer(Protocol):
    """The part of a layer that carries information between tokens."""

    needs_bounds: bool  # whether it reads `Packing.bounds`, which rules out a CUDA graph

    def __call__(self, hidden: Tensor, normed: Rows, packing: Packing) -> Tensor:
        """What to add to `hidden` [rows, hidden], given also its normed and perhaps quantised rows."""


class FeedForward(Protocol):
    """The part of a layer that treats each token alone."""

    fp8: bool  # whether it takes its rows quantised
    num_active_weights: int  # those that one token is multiplied by

    def __call__(self, normed: Rows, dtype: torch.dtype) -> Tensor:
        """What to add to the residual stream [rows, hidden]."""


def stack_weights(*modules: nn.Module, fp8: bool) -> Rows:
    """The weights of linear layers with one input, as one matrix [sum of their outputs, input]."""
    weights = [module.get_parameter("weight").detach() for module in modules]
    return quantise(torch.cat(weights), fp8)


def norm_weight(module: nn.Module, settings: LayerSettings) -> Tensor:
    """What an RMSNorm multiplies by, in fp32."""
    return module.get_parameter("weight").detach().float() + settings.norm_offset
