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
from draftline.kernels.linear import add_matmul, matmul, transposed
from draftline.kernels.rows import FP8_ALIGNMENT, Rows, quantise
from draftline.kernels.softmax import RowLosses, cross_entropy, distil, token_probs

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
    recorded_prob: Tensor  # [rows] fp32: the teacher's probability of the labels given; [0] unless it was asked for


class _Supervision(NamedTuple):
    """What a chunk's logits are scored against."""

    labels: Tensor  # [rows]: those given, or the teacher's
    teacher_logits: Tensor | None  # [rows, width], if the loss or the labels need them
    recorded_prob: Tensor  # as in `HeadResult`


class LogitsGradient(NamedTuple):
    """The gradient of a chunk's logits, which is scale · values."""

    values: Tensor  # [rows, vocab size], in the model's dtype
    scale: Tensor  # [rows] fp32


class LowRankBias(NamedTuple):
    """A trained term inputs · weightᵀ that is added to the logits before the loss."""

    inputs: Tensor  # [rows, rank]
    weight: Tensor  # [vocab size, rank]

    def backward(self, grad_logits: LogitsGradient, row_weights: Tensor, grad_weight: Tensor) -> Tensor:
        """For the loss Σ row_weights · losses, add to the fp32 `grad_weight`, and return the gradient of `inputs`."""
        factors = (grad_logits.scale * row_weights)[:, None]
        dtype = self.inputs.dtype
        add_matmul(grad_weight, grad_logits.values.T, (self.inputs * factors).to(dtype))
        grad_inputs = matmul(Rows(grad_logits.values), Rows(self.weight.T), dtype)
        return (grad_inputs * factors).to(dtype)


class BestLogProbs(NamedTuple):
    """The log-probabilities l of each row's best tokens over the whole vocabulary, and what their gradient needs.

    With z the logits, y the label and W the head, l[v] = z[v] - z[y] - cross-entropy, so

        ∂l[v] / ∂hidden = W[v] - W[y] - ∂cross-entropy / ∂hidden
    """

    values: Tensor  # [rows, num_best] fp32
    best_rows: Tensor  # [rows, num_best, hidden]: W[v]
    label_rows: Tensor  # [rows, hidden]: W[y]
    grad_cross_entropy: Tensor  # [rows, hidden] fp32, or [rows, 0] if no gradient was wanted

    def backward(self, grad_values: Tensor) -> Tensor:
        """From the gradient of `values` to that of the head's input, [rows, hidden] in fp32."""
        row_differences = self.best_rows - self.label_rows[:, None]
        grad_direct = grad_values[:, None].to(row_differences.dtype) @ row_differences
        return grad_direct[:, 0] - grad_values.sum(1, keepdim=True) * self.grad_cross_entropy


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


def _with_one_scale(rows: Rows | None) -> Rows | None:
    if rows is None:
        return None
    return rows.with_one_scale()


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
        rates_recorded: bool = False,
    ) -> None:
        """`weight` is [vocab size, hidden]. With `fp8`, only a quantised copy of it is kept.

        `loss` is "ce", "kl" or "lk". With `teacher_labels`, the teacher's most probable token is the label. The result
        lists each row's `num_best` highest logits. `logit_transform` is applied to the teacher's logits. With
        `rates_recorded`, the result has the teacher's probability of each label that is given.
        """
        self.vocab_size = len(weight)
        self.dtype = weight.dtype
        self.fp8 = fp8
        self.loss = loss
        self.teacher_labels = teacher_labels
        self.rates_recorded = rates_recorded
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
        teacher = _with_one_scale(teacher)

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

    @torch.no_grad()
    def with_bias(
        self, hidden: Rows, labels: Tensor, teacher: Rows | None, bias: LowRankBias, with_gradient: bool
    ) -> tuple[HeadResult, LogitsGradient]:
        """As a call, but with `bias` added to the logits, and for about `rows_per_chunk` rows at most.

        The logits' gradient is returned because the bias needs the rows' weights, which may depend on the result.
        """
        supervision = self._supervision(_with_one_scale(teacher), labels)
        logits = matmul(hidden.with_one_scale(), self.weight, self.dtype)
        logits[:, : self.vocab_size].addmm_(bias.inputs, bias.weight.T)
        result, losses = self._score(logits, supervision, with_gradient)
        del logits, supervision  # in FP8, the widened gradient takes their memory

        values = losses.values.to(self.dtype)
        if self.loss == "ce":  # the label's entry has been left at zero
            min_scale = torch.finfo(torch.float32).tiny
            label_values = losses.onehot_scale / losses.scale.clamp(min=min_scale)
            values.scatter_(1, result.labels[:, None], label_values[:, None].to(self.dtype))
        return result, LogitsGradient(values[:, : self.vocab_size], losses.scale)

    @torch.no_grad()
    def with_log_probs(
        self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool
    ) -> tuple[HeadResult, BestLogProbs]:
        """As a call, but also with the best tokens' log-probabilities, and for about `rows_per_chunk` rows at most."""
        supervision = self._supervision(_with_one_scale(teacher), labels)
        labels = supervision.labels
        logits = matmul(hidden.with_one_scale(), self.weight, self.dtype)
        label_logits = logits.gather(1, labels[:, None]).float()
        if self.loss == "ce":
            result, _ = self._score(logits, supervision, with_gradient)
            label_losses = result.loss
            grad_label_losses = result.gradient
        else:
            label_losses, grad_label_losses = self._cross_entropy(logits.clone(), labels, with_gradient)
            result, _ = self._score(logits, supervision, with_gradient)
        log_probs = result.best_logits.float() - label_logits - label_losses[:, None]
        return result, BestLogProbs(log_probs, self._rows(result.best_tokens), self._rows(labels), grad_label_losses)

    def teacher_logits_at(self, teacher: Rows, rows: Tensor) -> Tensor:
        """The teacher's logits [rows, count] in fp32, for some of the head's `rows` [rows, count, hidden].

        In FP8 they may be shifted by a constant for each row.
        """
        logits = (rows @ teacher.widen().to(self.dtype)[:, :, None])[:, :, 0].float()
        if self.logit_transform is not None:
            return self.logit_transform(logits)
        return logits

    def _rows(self, tokens: Tensor) -> Tensor:
        """The head's rows [..., hidden] for `tokens` [...], in the model's dtype."""
        rows = self.weight.values.index_select(0, tokens.flatten()).to(self.dtype)
        if self.weight.scales is not None:
            rows *= self.weight.scales
        return rows.unflatten(0, tokens.shape)

    def _run_chunk(self, hidden: Rows, labels: Tensor, teacher: Rows | None, with_gradient: bool) -> HeadResult:
        """Compute the result for rows whose logits fit in memory together."""
        supervision = self._supervision(teacher, labels)
        logits = matmul(hidden, self.weight, self.dtype)
        result, _ = self._score(logits, supervision, with_gradient)
        return result

    def _supervision(self, teacher: Rows | None, labels: Tensor) -> _Supervision:
        """Compute what is needed of the teacher's logits, which may be nothing."""
        recorded_prob = labels.new_empty(0, dtype=torch.float32)
        needs_logits = self.loss != "ce" or self.teacher_labels or self.rates_recorded
        if teacher is None or not needs_logits:
            return _Supervision(labels, None, recorded_prob)
        logits = matmul(teacher, self.weight, self.dtype)
        if self.logit_transform is not None:
            logits = self.logit_transform(logits)
        if self.rates_recorded:
            recorded_prob = token_probs(logits, labels, self.vocab_size)
        if self.teacher_labels:
            labels = logits[:, : self.vocab_size].argmax(1)
        return _Supervision(labels, logits, recorded_prob)

    def _score(self, logits: Tensor, supervision: _Supervision, with_gradient: bool) -> tuple[HeadResult, RowLosses]:
        """Apply the loss to a chunk's `logits`, which it may overwrite."""
        labels, teacher_logits, recorded_prob = supervision
        if self.num_best:
            best_logits, best_tokens = top_k(logits[:, : self.vocab_size], self.num_best)
        else:
            best_logits = logits.new_empty(len(labels), 0)
            best_tokens = labels.new_empty(len(labels), 0)

        if self.loss == "ce":
            losses = cross_entropy(logits, labels, self.vocab_size, self.fp8)
        else:
            assert teacher_logits is not None
            losses = distil(logits, teacher_logits, labels, self.vocab_size, self.fp8, lk=self.loss == "lk")

        grad_hidden = losses.loss.new_empty(len(labels), 0)
        if with_gradient:
            grad_hidden = self._grad_hidden(losses, labels, has_onehot=self.loss == "ce")
        result = HeadResult(
            labels, losses.loss, losses.label_prob, losses.correct, grad_hidden, best_logits, best_tokens, recorded_prob
        )
        return result, losses

    def _cross_entropy(self, logits: Tensor, labels: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """Return each row's cross-entropy and its gradient, whatever the head's own loss. Overwrites `logits`."""
        losses = cross_entropy(logits, labels, self.vocab_size, self.fp8)
        if not with_gradient:
            return losses.loss, losses.loss.new_empty(len(labels), 0)
        return losses.loss, self._grad_hidden(losses, labels, has_onehot=True)

    def _grad_hidden(self, losses: RowLosses, labels: Tensor, has_onehot: bool) -> Tensor:
        """Return grad_logits · weight, [rows, hidden] in fp32, from the parts of grad_logits that `losses` holds."""
        unit_scale = None
        if self.fp8:
            unit_scale = losses.loss.new_ones(())
        values = Rows(losses.values, unit_scale)
        grad_hidden = matmul(values, self._weight_transposed, self.dtype, exact_sums=True) * losses.scale[:, None]
        if has_onehot:  # the one-hot part selects the label's row of the weight
            onehot_scale = losses.onehot_scale
            if self.weight.scales is not None:
                onehot_scale = onehot_scale * self.weight.scales
            label_rows = self.weight.values.index_select(0, labels).to(self.dtype)
            grad_hidden.addcmul_(label_rows, onehot_scale[:, None])
        return grad_hidden
