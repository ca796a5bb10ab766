"""A fused linear layer and loss: the loss through a frozen LM head, with its gradient, in one pass over the rows.

The head needs no gradient, so nothing is kept for a backward pass, and only one chunk of logits exists at a time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import cdiv
from draftline.kernels.linear import matmul, transposed
from draftline.kernels.rows import FP8_ALIGNMENT, Rows, quantise
from draftline.kernels.softmax import RowLosses, cross_entropy, distil

# Large enough on a GPU that the backward matmul fills it; small enough on a CPU to reuse memory.
LOGITS_PER_CHUNK = {"cuda": 1 << 30, "cpu": 1 << 23}
_TOKENS_PER_SEGMENT = 64


class HeadResult(NamedTuple):
    """What the head gives for each row. The caller applies the rows' weights."""

    labels: Tensor  # [rows]: those given, or the teacher's
    loss: Tensor  # [rows] fp32
    label_prob: Tensor  # [rows] fp32
    correct: Tensor  # [rows] bool: the argmax of the logits is the label
    gradient: Tensor  # [rows, hidden] fp32, or [rows, 0] if none was wanted
    best_logits: Tensor  # [rows, num_best], highest first
    best_tokens: Tensor  # [rows, num_best]


def top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest of each row of `logits` [rows, vocab size] and their token ids, as `torch.topk` does.

    It takes one pass over the rows: the best tokens lie in the `count` segments whose own maxima are highest.
    """
    segment_size = math.gcd(logits.shape[1], _TOKENS_PER_SEGMENT)
    segments = logits.unflatten(1, (-1, segment_size))  # [rows, segments, segment_size]
    num_best_segments = min(count, segments.shape[1])
    best_segments = segments.amax(2).topk(num_best_segments, sorted=False).indices
    candidates = segments.gather(1, best_segments[..., None].expand(-1, -1, segment_size))
    best_logits, indices = candidates.flatten(1).topk(count)
    segment_starts = best_segments.gather(1, indices // segment_size) * segment_size
    return best_logits, segment_starts + indices % segment_size


class Head:
    """A frozen LM head and a loss on its logits."""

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
        """`weight` is [vocab size, hidden]. With `fp8`, only a quantised copy of it is kept.

        `loss` is "ce", "kl" or "lk". With `teacher_labels`, the teacher's most probable token is the label. The result
        lists each row's `num_best` highest logits. `logit_transform` is applied to the teacher's logits.
        """
        self.vocab_size = len(weight)
        self.dtype = weight.dtype
        self.fp8 = fp8
        self.loss = loss
        self.teacher_labels = teacher_labels
        self.num_best = num_best
        self.logit_transform = logit_transform
        self.rows_per_chunk = max(FP8_ALIGNMENT, LOGITS_PER_CHUNK[weight.device.type] // self.vocab_size)
        if fp8:
            # A softmax does not change when every token's row moves by the same vector, unless a transform comes
            # first. With the mean taken out, FP8's few bits go to what tells tokens apart, and probabilities that
            # underflow leave no bias.
            if logit_transform is None:
                weight = weight - weight.mean(0)
            num_padding_rows = -self.vocab_size % FP8_ALIGNMENT
            weight = F.pad(weight, (0, 0, 0, num_padding_rows))
        self.weight = quantise(weight, fp8).with_one_scale()
        self._weight_transposed = transposed(self.weight)

    @torch.no_grad()
    def __call__(self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool = True) -> HeadResult:
        """Compute the loss of each row, and the gradient of `hidden`.

        `hidden` and `teacher`, the target's own final hidden states, are [rows, hidden], in FP8 if the head is.
        `labels` is [rows].
        """
        hidden = hidden.with_one_scale()
        if teacher is not None:
            teacher = teacher.with_one_scale()

        # Chunks of nearly equal size, each a multiple of the alignment.
        num_rows = len(labels)
        num_chunks = cdiv(num_rows, self.rows_per_chunk)
        chunk_size = cdiv(num_rows, num_chunks * FP8_ALIGNMENT) * FP8_ALIGNMENT
        results = []
        for start in range(0, num_rows, chunk_size):
            rows = slice(start, start + chunk_size)
            teacher_chunk = None
            if teacher is not None:
                teacher_chunk = teacher.part(rows)
            results.append(self._run_chunk(hidden.part(rows), labels[rows], teacher_chunk, with_gradient))

        if len(results) == 1:
            return results[0]
        fields = [torch.cat(chunks) for chunks in zip(*results, strict=True)]
        return HeadResult(*fields)

    def _run_chunk(self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool) -> HeadResult:
        """Compute the result for rows whose logits fit in memory together."""
        if teacher is not None:
            teacher_logits = matmul(teacher, self.weight, self.dtype)
            if self.logit_transform is not None:
                teacher_logits = self.logit_transform(teacher_logits)
            if self.teacher_labels:
                labels = teacher_logits[:, : self.vocab_size].argmax(1)

        logits = matmul(hidden, self.weight, self.dtype)
        if self.num_best:  # before the loss overwrites the logits
            best_logits, best_tokens = top_k(logits[:, : self.vocab_size], self.num_best)
        else:
            best_logits = logits.new_empty(len(labels), 0)
            best_tokens = labels.new_empty(len(labels), 0)

        if self.loss == "ce":
            losses = cross_entropy(logits, labels, self.vocab_size, self.fp8)
        else:
            losses = distil(logits, teacher_logits, labels, self.vocab_size, self.fp8, lk=self.loss == "lk")

        grad_hidden = losses.loss.new_empty(len(labels), 0)
        if with_gradient:
            grad_hidden = self._grad_hidden(losses, labels)
        return HeadResult(labels, losses.loss, losses.label_prob, losses.correct, grad_hidden, best_logits, best_tokens)

    def _grad_hidden(self, losses: RowLosses, labels: Tensor) -> Tensor:
        """Return grad_logits · weight, [rows, hidden] in fp32, from the parts of grad_logits that `losses` holds."""
        unit_scale = None
        if self.fp8:
            unit_scale = losses.loss.new_ones(())
        values = Rows(losses.values, unit_scale)
        grad_hidden = matmul(values, self._weight_transposed, self.dtype, exact_sums=True) * losses.scale[:, None]
        if self.loss == "ce":  # the one-hot part selects the label's row of the weight
            onehot_scale = losses.onehot_scale
            if self.weight.scales is not None:
                onehot_scale = onehot_scale * self.weight.scales
            label_rows = self.weight.values.index_select(0, labels).to(self.dtype)
            grad_hidden.addcmul_(label_rows, onehot_scale[:, None])
        return grad_hidden
