"""From a batch's anchors to blocks: their labels, their loss weights and the keys that they see.

A anchors, B block size, N drafts in a block, H hidden size. Slot j of a block stands at its anchor's position plus j.
The drafts are the N tokens after the anchor, and the block's last N slots predict them (`DrafterSpec.num_drafts`).
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.drafter.spec import AttentionPattern, DrafterSpec
from draftline.kernels.block_attention import Attend, Spans

_PAPER_DECAY_SCALES = {8: 4, 10: 5, 16: 7}  # by the length of the anchor and its drafts


class Blocks(NamedTuple):
    """The blocks of a batch, or of one pass."""

    anchors: Tensor  # [A] ascending indices into the batch
    positions: Tensor  # [A] of the anchors in their documents, which is also the length of their contexts
    tokens: Tensor  # [A] at the anchors
    embedded: Tensor  # [A, H]: their rows of the target's embedding
    labels: Tensor  # [A, N]
    weights: Tensor  # [A, N] fp32; zero after the end of an answer, and in blocks that only pad

    def part(self, blocks: slice) -> "Blocks":
        """Return a view of some of the blocks."""
        return Blocks(*(tensor[blocks] for tensor in self))


class Pass(NamedTuple):
    """The blocks that go through the drafter together, and how each kind of layer attends for them."""

    blocks: Blocks
    attends: Mapping[AttentionPattern, Attend]


def decay_weights(num_drafts: int) -> np.ndarray:
    """[N]: the DFlash paper's weights, exp(-(k - 1) / scale) for draft k.

    The paper gives the scale for three lengths. Others follow the trend.
    """
    length = num_drafts + 1
    scale = _PAPER_DECAY_SCALES.get(length, 4 * math.pow(length / 8, 0.8))
    return np.exp(-np.arange(num_drafts) / scale).astype(np.float32)


def make_blocks(batch: Batch, num_anchors: int, num_drafts: int, embedding: Tensor) -> Blocks:
    """Make exactly `num_anchors` blocks, on the CPU. Those that pad have no context, so attention skips them."""
    is_real = np.arange(num_anchors) < len(batch.anchors)
    anchors = np.full(num_anchors, batch.anchors.max(initial=0))  # padding repeats the last, to stay ascending
    anchors[is_real] = batch.anchors

    label_indices = anchors[:, None] + np.arange(1, num_drafts + 1)
    labels = np.pad(batch.tokens, (0, num_drafts + 1))[label_indices]
    continues_answer = np.pad(batch.supervised & (batch.positions > 0), (0, num_drafts + 1))
    has_label = np.logical_and.accumulate(continues_answer[label_indices], axis=1) & is_real[:, None]

    tokens = torch.from_numpy(batch.tokens[anchors])
    return Blocks(
        anchors=torch.from_numpy(anchors),
        positions=torch.from_numpy(np.where(is_real, batch.positions[anchors], 0)),
        tokens=tokens,
        embedded=embedding.index_select(0, tokens),
        labels=torch.from_numpy(labels),
        weights=torch.from_numpy(np.where(has_label, decay_weights(num_drafts), np.float32(0))),
    )


def teacher_indices(blocks: Blocks) -> Tensor:
    """[A, N]: where in the batch the target predicts each label, which is one position before it."""
    return blocks.anchors[:, None] + torch.arange(blocks.labels.shape[1], device=blocks.anchors.device)


def last_context_indices(blocks: Blocks) -> Tensor:
    """[A]: where in the batch each block's context ends. For an anchor at position 0 it is some other row."""
    return (blocks.anchors - 1).clamp(min=0)


def keep_draft_slots(rows: Tensor, spec: DrafterSpec) -> Tensor:
    """From a row for each slot [A·B, width] to a row for each draft [A·N, width], contiguous."""
    blocks = rows.unflatten(0, (-1, spec.block_size))
    return blocks[:, spec.architecture.first_draft_slot :].contiguous().flatten(0, 1)


def keep_draft_slots_backward(grad_drafts: Tensor, spec: DrafterSpec) -> Tensor:
    """From [A·N, width] to [A·B, width], with zeros for the slots that predict nothing."""
    blocks = grad_drafts.unflatten(0, (-1, spec.num_drafts))
    return F.pad(blocks, (0, 0, spec.architecture.first_draft_slot, 0)).flatten(0, 1)


def slot_positions(positions: Tensor, block_size: int) -> Tensor:
    """The position of every slot [A, B], from those of the anchors [A]."""
    return positions[:, None] + torch.arange(block_size, device=positions.device)


def visible_spans(
    anchors: Tensor, positions: Tensor, block_size: int, num_context: int, pattern: AttentionPattern
) -> Spans:
    """The two ranges of keys that each slot sees, [A, B] each, given `anchors` and their `positions` [A].

    The keys are the `num_context` rows of the context, followed by the blocks' own. A slot sees its document before
    the anchor, and its own block, as far as the window reaches from the slot.
    """
    slots = torch.arange(block_size, device=anchors.device)
    window = pattern.window or num_context + block_size
    context_end = anchors[:, None].expand(-1, block_size)
    context_reach = (window - 1 - slots).clamp(min=0)
    context_start = context_end - torch.minimum(positions[:, None], context_reach)

    block_start = num_context + block_size * torch.arange(len(anchors), device=anchors.device)[:, None]
    own_start = block_start + (slots - window + 1).clamp(min=0)
    end_slots = slots + 1 if pattern.causal else (slots + window).clamp(max=block_size)
    own_end = block_start + end_slots
    return Spans(context_start.int(), context_end.int(), own_start.int(), own_end.int())
