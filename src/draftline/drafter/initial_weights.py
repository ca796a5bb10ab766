"""The weights that training starts from, where no initial checkpoint gives them."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from draftline.drafter.arch import ARCHITECTURES
from draftline.system.hardware import count_cores

_MATRIX_STD = 0.02
_HEAD_ROWS_SAMPLED = 4096


def initial_weights(shapes: Mapping[str, torch.Size], head: Tensor, seed: int) -> dict[str, Tensor]:
    """Make an fp32 value for each parameter in `shapes`, given the target's head [vocab size, hidden size].

    Each is drawn on the CPU from its own name, so that every device and rank count starts alike.
    """
    make = partial(_initial_weight, head=head, seed=seed)
    with ThreadPoolExecutor(count_cores()) as pool:  # one core takes a quarter of a minute for a large drafter
        values = pool.map(make, shapes.keys(), shapes.values())
        return dict(zip(shapes, values, strict=True))


def _initial_weight(name: str, shape: torch.Size, head: Tensor, seed: int) -> Tensor:
    for architecture in ARCHITECTURES.values():  # each knows its own parameters by their names
        value = architecture.initial_weight(name, shape, head)
        if value is not None:
            return value
    if name == "norm.weight":
        # Logits then start with a standard deviation near 1, whatever the head's scale.
        sample = head[:: max(1, len(head) // _HEAD_ROWS_SAMPLED)].double()
        return torch.full(shape, sample.square().sum(1).mean().rsqrt().item())
    if len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).normal_(std=_MATRIX_STD, generator=generator)
