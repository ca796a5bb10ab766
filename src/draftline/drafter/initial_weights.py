"""The weights that training starts from: random ones, or those of an earlier drafter."""

import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from draftline.system.hardware import count_cores


def initial_weights(shapes: Mapping[str, torch.Size], head: Tensor, seed: int) -> dict[str, Tensor]:
    """In fp32, each drawn on the CPU from its own name, so that every device and rank count starts alike."""
    with ThreadPoolExecutor(count_cores()) as pool:  # one core takes a quarter of a minute for a large drafter
        values = pool.map(lambda name: _initial_weight(name, shapes[name], head, seed), shapes)
        return dict(zip(shapes, values, strict=True))


def _initial_weight(name: str, shape: torch.Size, head: Tensor, seed: int) -> Tensor:
    if name == "norm.weight":
        # Logits then start with a spread near 1, whatever the head's scale.
        sample = head[:: max(1, len(head) // 4096)].double()
        return torch.full(shape, sample.square().sum(1).mean().rsqrt().item())
    if len(shape) == 1:
        return torch.ones(shape)
    # DFlash2's parts start by changing nothing, so that a DFlash drafter can seed them.
    if name.endswith("base_kernel"):
        return torch.zeros(shape).index_fill_(1, torch.tensor(0), 1)
    if name.endswith(("kernel_projection.weight", "hidden_projection.weight")):
        return torch.zeros(shape)
    if name.endswith("codebook"):  # words that the target finds alike start alike; a wider spread trains worse
        columns = head[:, torch.arange(shape[1]) % head.shape[1]].double()
        spread, mean = torch.std_mean(columns, 0)
        return columns.sub_(mean).mul_(0.1 / spread.clamp(min=1e-12)).float()
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).normal_(std=0.02, generator=generator)
