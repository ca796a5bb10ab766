"""What the architectures share that add modules to the backbone's output.

A blocks, N drafts in a block, H hidden size, V vocab size.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv
from draftline.kernels.linear import accumulate

if TYPE_CHECKING:
    from draftline.drafter.blocks import Blocks

_CODEBOOK_STD = 0.1  # a wider spread trains worse
_WIDTH_MULTIPLE = 64


def scaled_width(hidden_size: int, published: int) -> int:
    """A module's `published` width or, for a narrow target, whose step it would dominate, about a quarter of H."""
    quarter = cdiv(hidden_size, 4 * _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    return min(published, quarter)


def initial_codebook(head: Tensor, rank: int) -> Tensor:
    """[V, rank]: standardised columns of the head [V, H], so that tokens that the target finds alike start alike."""
    columns = head[:, torch.arange(rank) % head.shape[1]].double()
    std, mean = torch.std_mean(columns, 0)
    return columns.sub_(mean).mul_(_CODEBOOK_STD / std.clamp(min=1e-12)).float()


def previous_tokens(blocks: Blocks) -> Tensor:
    """[A·N]: the document's token before each draft, which for a block's first is the anchor."""
    return torch.cat([blocks.tokens[:, None], blocks.labels[:, :-1]], 1).flatten()


def add_gradients(totals: Iterable[Tensor], parts: Iterable[Tensor]) -> None:
    """Add each of autograd's `parts` to its contiguous fp32 sum."""
    for total, part in zip(totals, parts, strict=True):
        accumulate(total, part.contiguous())
