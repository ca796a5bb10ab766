"""From a batch's anchors to blocks: their labels, their loss weights and the keys that they see.

A anchors, B block size, T token budget. Slot j of a block stands at its anchor's position plus j, and for j >= 1
predicts the token there.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.drafter.spec import AttentionPattern
from draftline.kernels.block_attention import Attend, Spans


class Blocks(NamedTuple):
    anchors: Tensor  # [A] ascending indices into the batch
    positions: Tensor  # [A] of the anchors in their documents, which is also the length of their contexts
    tokens: Tensor  # [A] at the anchors
    embedded: Tensor  # [A, hidden]: their rows of the target's embedding
    labels: Tensor  # [A, B-1]
    weights: Tensor  # [A, B-1] fp32; zero after the end of an answer, and in blocks that only pad


Pass = tuple[
    Blocks, Mapping[AttentionPattern, Attend]
]  # some of a batch's blocks, and how each kind of layer attends for them


def slot_weights(block_size: int) -> np.ndarray:
    """The DFlash paper's decay. Its scale is 4, 5 and 7 for blocks of 8, 10 and 16; other sizes follow the trend."""
    scale = {8: 4, 10: 5, 16: 7}.get(block_size, 4 * math.pow(block_size / 8, 0.8))
    return np.exp(-np.arange(block_size - 1) / scale).astype(np.float32)


def make_blocks(batch: Batch, num_anchors: int, block_size: int, embedding: Tensor) -> Blocks:
    """Exactly `num_anchors` blocks, on the CPU. Those that pad have no context, so attention skips them."""
    is_real = np.arange(num_anchors) < len(batch.anchors)
    anchors = np.full(num_anchors, batch.anchors[-1] if len(batch.anchors) else 0)
    anchors[is_real] = batch.anchors
    places = anchors[:, None] + np.arange(1, block_size)
    continues = np.pad(batch.supervised & (batch.positions > 0), (0, block_size))
    in_answer = np.logical_and.accumulate(continues[places], axis=1) & is_real[:, None]
    labels = np.pad(batch.tokens, (0, block_size))[places]
    tokens = torch.from_numpy(batch.tokens[anchors])
    return Blocks(
        anchors=torch.from_numpy(anchors),
        positions=torch.from_numpy(batch.positions[anchors] * is_real),
        tokens=tokens,
        embedded=embedding.index_select(0, tokens),
        labels=torch.from_numpy(labels),
        weights=torch.from_numpy(in_answer * slot_weights(block_size)),
    )


def slot_positions(positions: Tensor, block_size: int) -> Tensor:
    """[A, B] from the anchors' positions [A]."""
    return positions[:, None] + torch.arange(block_size, device=positions.device)


def visible_spans(
    anchors: Tensor, positions: Tensor, block_size: int, num_context: int, pattern: AttentionPattern
) -> Spans:
    """A slot sees its document before the anchor, and its own block, as far as the window reaches from the slot."""
    slots = torch.arange(block_size, device=anchors.device)
    window = pattern.window or num_context + block_size
    context_end = anchors[:, None].expand(-1, block_size)
    context_start = context_end - torch.minimum(positions[:, None], (window - 1 - slots).clamp(min=0))
    first = num_context + block_size * torch.arange(len(anchors), device=anchors.device)[:, None]
    own_start = first + (slots - window + 1).clamp(min=0)
    own_end = first + (slots + 1 if pattern.causal else (slots + window).clamp(max=block_size))
    return Spans(context_start.int(), context_end.int(), own_start.int(), own_end.int())
