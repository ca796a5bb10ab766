"""Weighted cross-entropy through a frozen head, with its gradient, in one pass over the rows.

With z = h Wᵀ, p = softmax(z), label y and row weight w:  loss = -Σ w ln p[y],  d loss / d h = w (p W - W[y]).
The head needs no gradient, so nothing is kept for a backward pass, and only one chunk of logits exists at a time.
The label's own term stays out of the product p W: near p[y] = 1, rounding it would leave nothing but noise.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl
from draftline.kernels.linear import flip, product
from draftline.kernels.rows import FP8, FP8_ALIGNMENT, Rows, quantise

# Large enough on a GPU that the second product fills it; small enough on a CPU to reuse memory.
_LOGITS_PER_CHUNK = {"cuda": 1 << 30, "cpu": 1 << 23}
_TOP = 256.0  # what a row's likeliest other word is stored as: near the top of FP8's range


class HeadResult(NamedTuple):
    gradient: Tensor  # [rows, hidden]
    figures: Tensor  # [4] fp32: weighted loss, weight, rows whose label scored highest, rows with any weight


def plain_head_loss(hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The twin of the whole: holds all logits, and leaves the gradient to autograd."""
    logits = F.linear(hidden, head).to(weights.dtype)
    return (F.cross_entropy(logits, labels, reduction="none") * weights).sum()


@jit
def _other_words(
    logits: tl.tensor, labels: tl.tensor, values: tl.tensor, statistics: tl.tensor, TOP: tl.constexpr,
    WORDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label, source = tl.load(labels + row), logits + row * WIDTH
    chosen = tl.load(source + label).to(tl.float32)
    largest, total = -1e30, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.load(source + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        z = tl.where((columns < WORDS) & (columns != label.to(tl.int32)), z, -float("inf"))
        grown = tl.maximum(largest, tl.max(z))
        total = total * tl.exp(largest - grown) + tl.sum(tl.exp(z - grown))
        largest = grown
    tl.store(statistics + 3 * row, chosen)
    tl.store(statistics + 3 * row + 1, largest)
    tl.store(statistics + 3 * row + 2, total)
    for start in range(0, WIDTH, BLOCK):
        columns = (WIDTH - 1) // BLOCK * BLOCK - start + tl.arange(0, BLOCK)  # backwards: the end is still in the cache
        z = tl.load(source + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
        share = tl.where((columns < WORDS) & (columns != label.to(tl.int32)), tl.exp(z - largest) * TOP, 0.0)
        tl.store(values + row * WIDTH + columns, share.to(values.dtype.element_ty), mask=columns < WIDTH)


def other_words(logits: Tensor, labels: Tensor, num_words: int, fp8: bool) -> tuple[Tensor, Tensor]:
    """Use up `logits`, whose columns from `num_words` on only pad. Among the words other than the label, with m the
    largest logit: returns exp(z - m) · 256, and [rows, 3] in fp32 with the label's logit, m and Σ exp(z - m).
    """
    if not runs_triton(logits):
        wide = logits.float()
        chosen = wide.gather(1, labels[:, None])
        wide.scatter_(1, labels[:, None], -torch.inf)[:, num_words:] = -torch.inf
        largest = wide.amax(1, keepdim=True)
        total = wide.sub_(largest).exp_().sum(1, keepdim=True)
        return wide.mul_(_TOP).to(FP8 if fp8 else logits.dtype), torch.cat([chosen, largest, total], 1)
    values = torch.empty_like(logits, dtype=FP8) if fp8 else logits
    statistics, width = logits.new_empty(len(logits), 3, dtype=torch.float32), logits.shape[1]
    block = min(8192, power_of_two(width))
    _other_words[(len(logits),)](logits, labels, values, statistics, _TOP, num_words, width, block, num_warps=8)
    return values, statistics


class HeadLoss:
    def __init__(self, head: Tensor, *, fp8: bool = False, rows_per_chunk: int | None = None) -> None:
        """`head` is [vocabulary, hidden]. In FP8 no reference to it is kept."""
        self.num_words, self.dtype, self.fp8 = len(head), head.dtype, fp8
        self.rows_per_chunk = rows_per_chunk or max(FP8_ALIGNMENT, _LOGITS_PER_CHUNK[head.device.type] // len(head))
        if fp8:
            # Neither loss nor gradient changes when every word's row moves by the same vector. With the mean taken
            # out, FP8's few bits go to what tells words apart, and probabilities that underflow leave no bias.
            centred = F.pad(head - head.mean(0), (0, 0, 0, -len(head) % FP8_ALIGNMENT))
            self.head = quantise(centred)
        else:
            self.head = Rows(head)
        self._flipped = flip(self.head)

    @torch.no_grad()
    def __call__(self, hidden: Rows, labels: Tensor, weights: Tensor) -> HeadResult:
        """hidden [rows, hidden], in FP8 if the head is; labels [rows]; weights [rows] fp32."""
        num_chunks = -(-len(labels) // self.rows_per_chunk)
        size = -(-len(labels) // (num_chunks * FP8_ALIGNMENT)) * FP8_ALIGNMENT
        parts = [slice(start, start + size) for start in range(0, len(labels), size)]
        chunks = [self._chunk(hidden.part(rows), labels[rows]) for rows in parts]
        mixed, statistics = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
        chosen, largest, total = statistics.unbind(1)
        odds = largest + total.log() - chosen  # ln((1 - p[y]) / p[y])
        missed = odds.sigmoid() * weights
        own_share = -missed if self.head.scales is None else -missed * self.head.scales[labels]
        own = self.head.values.index_select(0, labels)
        gradient = (mixed * (missed / (total * _TOP))[:, None]).addcmul_(own.to(self.dtype), own_share[:, None])
        counts = weights > 0
        figures = torch.stack([F.softplus(odds) * weights, weights, (chosen >= largest) & counts, counts]).sum(1)
        return HeadResult(gradient.to(self.dtype), figures)

    def _chunk(self, hidden: Rows, labels: Tensor) -> tuple[Tensor, Tensor]:
        values, statistics = other_words(product(hidden, self.head, self.dtype), labels, self.num_words, self.fp8)
        shares = Rows(values, statistics.new_ones(len(values)) if self.fp8 else None)
        return product(shares, self._flipped, self.dtype, exact_sums=True), statistics
