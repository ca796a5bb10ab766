"""Weighted cross-entropy through a frozen head, with its gradient, in one pass over the rows.

With z = h Wᵀ, label y and row weight w:  loss = Σ w (logsumexp(z) - z[y]),  d loss / d h = w (softmax(z) W - W[y]).
The head needs no gradient, so nothing is kept for a backward pass, and only one chunk of logits exists at a time.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.compiling import compile_fixed

# Large enough on a GPU that the head's weights are read few times; small enough on a CPU to reuse memory.
_LOGITS_PER_CHUNK = {"cuda": 1 << 29, "cpu": 1 << 23}


class HeadResult(NamedTuple):
    loss: Tensor  # [] fp32, summed over the rows
    gradient: Tensor  # [rows, hidden]
    correct: Tensor  # [rows] bool: no word scored above the label


def plain_head_loss(hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The twin: holds all logits, and leaves the gradient to autograd."""
    logits = F.linear(hidden, head).to(weights.dtype)
    return (F.cross_entropy(logits, labels, reduction="none") * weights).sum()


def _softmax_rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = logits.float()
    chosen = wide.gather(1, labels[:, None])
    largest = wide.amax(1, keepdim=True)
    shifted = (wide - largest).exp()
    total = shifted.sum(1, keepdim=True)
    losses = total.log() + largest - chosen
    return losses[:, 0], (shifted / total).to(logits.dtype), (chosen >= largest)[:, 0]


class HeadLoss:
    def __init__(self, head: Tensor, *, compiled: bool = False, rows_per_chunk: int | None = None) -> None:
        self.head = head  # [vocabulary, hidden]
        self.rows_per_chunk = rows_per_chunk or max(1, _LOGITS_PER_CHUNK[head.device.type] // len(head))
        self._softmax_rows = compile_fixed(_softmax_rows) if compiled else _softmax_rows

    @torch.no_grad()
    def __call__(self, hidden: Tensor, labels: Tensor, weights: Tensor) -> HeadResult:
        """hidden [rows, hidden], labels [rows], weights [rows] fp32."""
        num_chunks = -(-len(hidden) // self.rows_per_chunk)
        chunks = [
            self._chunk(rows, wanted)
            for rows, wanted in zip(hidden.chunk(num_chunks), labels.chunk(num_chunks), strict=True)
        ]
        losses, expected, correct = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        gradient = (expected.float() - self.head[labels]) * weights[:, None]
        return HeadResult((losses * weights).sum(), gradient.to(hidden.dtype), correct)

    def _chunk(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        losses, probabilities, correct = self._softmax_rows(F.linear(hidden, self.head), labels)
        return losses, probabilities @ self.head, correct
