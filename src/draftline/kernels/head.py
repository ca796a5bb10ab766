"""A loss through a frozen head, with its gradient, in one pass over the rows.

The head needs no gradient, so nothing is kept for a backward pass, and only one chunk of logits exists at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.linear import flip, matmul
from draftline.kernels.rows import FP8_ALIGNMENT, Rows, quantise
from draftline.kernels.softmax import cross_entropy, distil

# Large enough on a GPU that the second product fills it; small enough on a CPU to reuse memory.
LOGITS_PER_CHUNK = {"cuda": 1 << 30, "cpu": 1 << 23}
_TOKENS_PER_SEGMENT = 64


class HeadResult(NamedTuple):
    """Row by row, and without weights."""

    labels: Tensor
    loss: Tensor
    label_prob: Tensor  # of the label
    correct: Tensor
    gradient: Tensor  # [rows, hidden] fp32, or [rows, 0] if none was wanted
    best_logits: Tensor  # [rows, num_best]
    best_tokens: Tensor


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`torch.topk` in one pass over the rows: the best words lie in the stretches whose own best are highest."""
    size = math.gcd(logits.shape[1], _TOKENS_PER_SEGMENT)
    stretches = logits.unflatten(1, (-1, size))
    chosen = stretches.amax(2).topk(min(count, stretches.shape[1]), sorted=False).indices
    values, places = stretches.gather(1, chosen[..., None].expand(-1, -1, size)).flatten(1).topk(count)
    return values, chosen.gather(1, places // size) * size + places % size


class Head:
    def __init__(
        self,
        weight: Tensor,
        *,
        fp8: bool = False,
        loss: str = "ce",
        teacher_labels: bool = False,
        num_best: int = 0,
        logit_transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`weight` is [vocabulary, hidden]; in FP8 no reference to it is kept. `loss` is "ce", "kl" or "lk".

        With `teacher_labels`, the teacher's likeliest word is the label. `squash` is applied to the teacher's logits.
        """
        self.vocab_size, self.dtype, self.fp8 = len(weight), weight.dtype, fp8
        self.loss, self.teacher_labels, self.num_best, self.logit_transform = (
            loss,
            teacher_labels,
            num_best,
            logit_transform,
        )
        self.rows_per_chunk = max(FP8_ALIGNMENT, LOGITS_PER_CHUNK[weight.device.type] // len(weight))
        if fp8:
            # A softmax does not change when every word's row moves by the same vector. With the mean taken out, FP8's
            # few bits go to what tells words apart, and probabilities that underflow leave no bias.
            weight = F.pad(
                weight if logit_transform else weight - weight.mean(0), (0, 0, 0, -len(weight) % FP8_ALIGNMENT)
            )
        self.weight = quantise(weight, fp8).with_one_scale()
        self._flipped = flip(self.weight)

    @torch.no_grad()
    def __call__(self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool = True) -> HeadResult:
        """`hidden` and the target's own `teacher` are [rows, hidden], in FP8 if the head is."""
        hidden, teacher = hidden.with_one_scale(), teacher and teacher.with_one_scale()
        num_chunks = -(-len(labels) // self.rows_per_chunk)
        size = -(-len(labels) // (num_chunks * FP8_ALIGNMENT)) * FP8_ALIGNMENT
        chunks = [
            self._chunk(hidden.part(rows), labels[rows], teacher and teacher.part(rows), with_gradient)
            for rows in (slice(start, start + size) for start in range(0, len(labels), size))
        ]
        return chunks[0] if len(chunks) == 1 else HeadResult(*map(torch.cat, zip(*chunks, strict=True)))

    def _chunk(self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool) -> HeadResult:
        if teacher:
            taught = matmul(teacher, self.weight, self.dtype)
            taught = self.logit_transform(taught) if self.logit_transform else taught
            labels = taught[:, : self.vocab_size].argmax(1) if self.teacher_labels else labels
        logits = matmul(hidden, self.weight, self.dtype)
        best = top_k(logits[:, : self.vocab_size], self.num_best) if self.num_best else (labels[:, None][:, :0],) * 2
        if self.loss == "ce":
            rows = cross_entropy(logits, labels, self.vocab_size, self.fp8)
        else:
            rows = distil(logits, taught, labels, self.vocab_size, self.fp8, lk=self.loss == "lk")
        gradient = rows.loss.new_empty(len(labels), 0)
        if with_gradient:
            values = Rows(rows.values, rows.loss.new_ones(()) if self.fp8 else None)
            gradient = matmul(values, self._flipped, self.dtype, exact_sums=True) * rows.scale[:, None]
            if self.loss == "ce":
                own = rows.onehot_scale if self.weight.scales is None else rows.onehot_scale * self.weight.scales
                gradient.addcmul_(self.weight.values.index_select(0, labels).to(self.dtype), own[:, None])
        return HeadResult(labels, rows.loss, rows.label_prob, rows.correct, gradient, best[0], best[1])
