"""The weights that training starts from."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from draftline.hardware import count_cores


def start_values(shapes: Mapping[str, torch.Size], head: Tensor, seed: int) -> dict[str, Tensor]:
    """In threads: one core takes a quarter of a minute to draw a large drafter."""
    with ThreadPoolExecutor(count_cores()) as pool:
        return dict(
            zip(shapes, pool.map(lambda name: _start_value(name, shapes[name], head, seed), shapes), strict=True)
        )


def _start_value(name: str, shape: torch.Size, head: Tensor, seed: int) -> Tensor:
    """One parameter in fp32, drawn on the CPU from its name, so that every device and rank count starts alike."""
    if name == "norm.weight":
        # Logits then start with a spread near 1, and the loss near that of a uniform guess, whatever the head's scale.
        sample = head[:: max(1, len(head) // 4096)].double()
        return torch.full(shape, sample.square().sum(1).mean().rsqrt().item())
    if len(shape) == 1:
        return torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).normal_(std=0.02, generator=generator)
