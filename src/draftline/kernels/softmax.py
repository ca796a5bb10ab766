"""Fused softmax losses: from a chunk of logits to each row's loss and the gradient of its logits.

q is the softmax of the logits z, y the label, and p a teacher's distribution.

  cross-entropy   -ln q[y]                 gradient q - onehot(y)
  KL              Σ p ln(p / q)            gradient q - p
  LK              λ KL + (1 - λ)(1 - a)    gradient λ (q - p) - (1 - λ) q ([q < p] - s)

LK is the hybrid loss of arXiv 2602.23881. a = Σ min(p, q) is the probability that speculative sampling accepts a draft,
s = Σ_{q < p} q, and λ = exp(-3a) counts as a constant.

Logits are contiguous [rows, width], and columns from `vocab_size` on are padding. Arithmetic is in fp32. To save memory
the logits may be overwritten: unless it is stored in FP8, a kernel writes the gradient in their place.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl
from draftline.kernels.rows import FP8

# A row's gradient is scaled so that its largest entry is stored as about this: near the top of FP8's range.
_GRAD_MAX = 256.0
_MAX_BLOCK_SIZE = 8192


class RowLosses(NamedTuple):
    """Each row's loss, and the gradient of its logits: scale · values + onehot_scale · onehot(y)."""

    values: Tensor  # [rows, width], in FP8 or the logits' dtype
    scale: Tensor  # [rows] fp32
    onehot_scale: Tensor  # [rows] fp32
    loss: Tensor  # [rows] fp32
    label_prob: Tensor  # [rows] fp32: q[y]
    correct: Tensor  # [rows] bool: argmax gives the label. As in greedy decoding, a tie goes to the lowest token id.


class _NonLabelSoftmax(NamedTuple):
    """The softmax statistics of each row without its label's column."""

    values: Tensor  # [rows, width]: _GRAD_MAX · exp(z - row_max), and 0 at the label
    label_logit: Tensor  # [rows] fp32
    row_max: Tensor  # [rows] fp32
    row_sum: Tensor  # [rows] fp32: Σ exp(z - row_max)
    correct: Tensor  # [rows] bool


def _reference_correct(logits: Tensor, labels: Tensor, vocab_size: int) -> Tensor:
    return logits[:, :vocab_size].argmax(1) == labels


def _reference_non_label_softmax(logits: Tensor, labels: Tensor, vocab_size: int, fp8: bool) -> _NonLabelSoftmax:
    """Compute what `_cross_entropy_kernel` does, in PyTorch."""
    correct = _reference_correct(logits, labels, vocab_size)
    z = logits.float()
    label_logit = z.gather(1, labels[:, None])[:, 0]
    z.scatter_(1, labels[:, None], -torch.inf)
    z[:, vocab_size:] = -torch.inf
    row_max = z.amax(1)
    numerators = z.sub_(row_max[:, None]).exp_()
    row_sum = numerators.sum(1)
    values = numerators.mul_(_GRAD_MAX).to(FP8 if fp8 else logits.dtype)
    return _NonLabelSoftmax(values, label_logit, row_max, row_sum, correct)


def _reference_distil(
    logits: Tensor, teacher: Tensor, labels: Tensor, vocab_size: int, fp8: bool, lk: bool
) -> RowLosses:
    """Compute `distil` in PyTorch."""
    log_q = logits[:, :vocab_size].float().log_softmax(1)
    log_p = teacher[:, :vocab_size].float().log_softmax(1)
    q = log_q.exp()
    p = log_p.exp_()
    loss = torch.special.xlogy(p, p).sum(1) - torch.linalg.vecdot(p, log_q)
    grad = q - p
    if lk:
        q_where_below = q * (grad < 0)
        mass_below = q_where_below.sum(1, keepdim=True)
        overlap = torch.minimum(p, q).sum(1)
        kl_weight = torch.exp(-3 * overlap)
        loss = kl_weight * loss + (1 - kl_weight) * (1 - overlap)
        grad_distance = q.mul_(mass_below).sub_(q_where_below)  # of 1 - a
        grad = torch.lerp(grad_distance, grad, kl_weight[:, None])

    scale = torch.maximum(log_q.amax(1).exp(), p.amax(1)) / _GRAD_MAX
    grad.div_(scale[:, None])
    padding = logits.shape[1] - vocab_size
    values = F.pad(grad, (0, padding)).to(FP8 if fp8 else logits.dtype)
    label_prob = log_q.gather(1, labels[:, None])[:, 0].exp()
    correct = _reference_correct(logits, labels, vocab_size)
    return RowLosses(values, scale, torch.zeros_like(loss), loss, label_prob, correct)


@jit
def _load_logits(row_ptr: tl.tensor, offsets: tl.tensor, VOCAB_SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a tile of a row's logits in fp32. Padding gets a logit whose probability is 0."""
    is_token = offsets < VOCAB_SIZE
    logits = tl.load(row_ptr + offsets, mask=offsets < WIDTH, other=0.0).to(tl.float32)
    return tl.where(is_token, logits, -1e30)


@jit
def _online_softmax_step(row_max: tl.tensor, row_sum: tl.tensor, logits: tl.tensor) -> tuple:
    """Return the running max, and the running sum of exp(logit - max), after one more tile."""
    new_max = tl.maximum(row_max, tl.max(logits))
    new_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(logits - new_max))
    return new_max, new_sum


@jit
def _label_is_argmax(
    row_ptr: tl.tensor,
    label: tl.tensor,
    label_logit: tl.tensor,
    row_max: tl.tensor,
    max_tile_start: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return 1.0 if no logit exceeds the label's and no earlier column equals it, and otherwise 0.0.

    `row_max` may leave the label out. `max_tile_start` is the first column of the first tile that reaches `row_max`, so
    reading that one tile again settles a tie. Call this before the logits are overwritten.
    """
    is_argmax = label_logit > row_max
    if label_logit == row_max:
        offsets = max_tile_start + tl.arange(0, BLOCK_SIZE)
        logits = _load_logits(row_ptr, offsets, VOCAB_SIZE, WIDTH)
        first_max_column = tl.min(tl.where(logits == row_max, offsets, WIDTH))
        is_argmax = label <= first_max_column
    return tl.where(is_argmax, 1.0, 0.0)


@jit
def _cross_entropy_kernel(
    logits_ptr: tl.tensor,  # [rows, WIDTH]
    labels_ptr: tl.tensor,  # [rows]
    values_ptr: tl.tensor,  # [rows, WIDTH], may be the logits
    stats_ptr: tl.tensor,  # [rows, 4]
    GRAD_MAX: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program computes one row of `_NonLabelSoftmax`, in two passes: the statistics, then the values."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels_ptr + row).to(tl.int32)
    row_ptr = logits_ptr + row * WIDTH
    label_logit = tl.load(row_ptr + label).to(tl.float32)

    row_max = -1e29
    row_sum = 0.0
    max_tile_start = 0
    for start in range(0, WIDTH, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        logits = tl.where(offsets != label, _load_logits(row_ptr, offsets, VOCAB_SIZE, WIDTH), -1e30)
        new_max, row_sum = _online_softmax_step(row_max, row_sum, logits)
        max_tile_start = tl.where(new_max > row_max, start, max_tile_start)
        row_max = new_max
    correct = _label_is_argmax(row_ptr, label, label_logit, row_max, max_tile_start, VOCAB_SIZE, WIDTH, BLOCK_SIZE)
    tl.store(stats_ptr + 4 * row, label_logit)
    tl.store(stats_ptr + 4 * row + 1, row_max)
    tl.store(stats_ptr + 4 * row + 2, row_sum)
    tl.store(stats_ptr + 4 * row + 3, correct)

    # The second pass runs backwards, because the end of the row is still in the cache.
    LAST_TILE_START: tl.constexpr = (WIDTH - 1) // BLOCK_SIZE * BLOCK_SIZE
    for distance in range(0, WIDTH, BLOCK_SIZE):
        offsets = LAST_TILE_START - distance + tl.arange(0, BLOCK_SIZE)
        is_other = offsets != label
        logits = _load_logits(row_ptr, offsets, VOCAB_SIZE, WIDTH)
        values = tl.where(is_other, tl.exp(logits - row_max) * GRAD_MAX, 0.0)
        tl.store(values_ptr + row * WIDTH + offsets, values.to(values_ptr.dtype.element_ty), mask=offsets < WIDTH)


@jit
def _lk_sums(
    student_row_ptr: tl.tensor,
    teacher_row_ptr: tl.tensor,
    student_lse: tl.tensor,
    teacher_lse: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple:
    """Return LK's a and s for one row: the sum of min(p, q), and the sum of q where q < p."""
    overlap = 0.0
    mass_below = 0.0
    for start in range(0, WIDTH, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        q = tl.exp(_load_logits(student_row_ptr, offsets, VOCAB_SIZE, WIDTH) - student_lse)
        p = tl.exp(_load_logits(teacher_row_ptr, offsets, VOCAB_SIZE, WIDTH) - teacher_lse)
        overlap += tl.sum(tl.minimum(p, q))
        mass_below += tl.sum(tl.where(q < p, q, 0.0))
    return overlap, mass_below


@jit
def _distil_kernel(
    logits_ptr: tl.tensor,  # [rows, WIDTH]
    teacher_ptr: tl.tensor,  # [rows, WIDTH]
    labels_ptr: tl.tensor,  # [rows]
    values_ptr: tl.tensor,  # [rows, WIDTH], may be the logits
    stats_ptr: tl.tensor,  # [rows, 4]: scale, loss, label_prob, correct
    LK: tl.constexpr,
    GRAD_MAX: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program computes one row's KL or LK loss and gradient, in two passes for KL and three for LK."""
    row = tl.program_id(0).to(tl.int64)
    student_row_ptr = logits_ptr + row * WIDTH
    teacher_row_ptr = teacher_ptr + row * WIDTH
    label = tl.load(labels_ptr + row)
    label_logit = tl.load(student_row_ptr + label).to(tl.float32)

    student_max = -1e29
    student_sum = 0.0
    teacher_max = -1e29
    teacher_sum = 0.0
    max_tile_start = 0
    for start in range(0, WIDTH, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        student_logits = _load_logits(student_row_ptr, offsets, VOCAB_SIZE, WIDTH)
        new_max, student_sum = _online_softmax_step(student_max, student_sum, student_logits)
        max_tile_start = tl.where(new_max > student_max, start, max_tile_start)
        student_max = new_max
        teacher_logits = _load_logits(teacher_row_ptr, offsets, VOCAB_SIZE, WIDTH)
        teacher_max, teacher_sum = _online_softmax_step(teacher_max, teacher_sum, teacher_logits)
    student_lse = student_max + tl.log(student_sum)
    teacher_lse = teacher_max + tl.log(teacher_sum)
    correct = _label_is_argmax(
        student_row_ptr, label, label_logit, student_max, max_tile_start, VOCAB_SIZE, WIDTH, BLOCK_SIZE
    )

    overlap = 0.0
    mass_below = 0.0
    kl_weight = 1.0
    if LK:
        overlap, mass_below = _lk_sums(
            student_row_ptr, teacher_row_ptr, student_lse, teacher_lse, VOCAB_SIZE, WIDTH, BLOCK_SIZE
        )
        kl_weight = tl.exp(-3 * overlap)

    # No entry of the gradient exceeds the larger of max q = 1 / student_sum and max p = 1 / teacher_sum.
    inverse_scale = GRAD_MAX * tl.minimum(student_sum, teacher_sum)
    kl = 0.0
    for start in range(0, WIDTH, BLOCK_SIZE):
        offsets = start + tl.arange(0, BLOCK_SIZE)
        log_q = _load_logits(student_row_ptr, offsets, VOCAB_SIZE, WIDTH) - student_lse
        log_p = _load_logits(teacher_row_ptr, offsets, VOCAB_SIZE, WIDTH) - teacher_lse
        q = tl.exp(log_q)
        p = tl.exp(log_p)
        kl += tl.sum(p * (log_p - log_q))
        grad = q - p
        if LK:
            grad = kl_weight * grad - (1 - kl_weight) * q * (tl.where(q < p, 1.0, 0.0) - mass_below)
        values = (grad * inverse_scale).to(values_ptr.dtype.element_ty)
        tl.store(values_ptr + row * WIDTH + offsets, values, mask=offsets < WIDTH)
    tl.store(stats_ptr + 4 * row, 1 / inverse_scale)
    tl.store(stats_ptr + 4 * row + 1, kl_weight * kl + (1 - kl_weight) * (1 - overlap))
    tl.store(stats_ptr + 4 * row + 2, tl.exp(label_logit - student_lse))
    tl.store(stats_ptr + 4 * row + 3, correct)


@jit
def _token_prob_kernel(
    logits_ptr: tl.tensor,  # [rows, WIDTH]
    tokens_ptr: tl.tensor,  # [rows]
    probs_ptr: tl.tensor,  # [rows]
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program computes the probability of one row's token, in one pass."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr = logits_ptr + row * WIDTH
    token_logit = tl.load(row_ptr + tl.load(tokens_ptr + row)).to(tl.float32)
    row_max = -1e29
    row_sum = 0.0
    for start in range(0, WIDTH, BLOCK_SIZE):
        logits = _load_logits(row_ptr, start + tl.arange(0, BLOCK_SIZE), VOCAB_SIZE, WIDTH)
        row_max, row_sum = _online_softmax_step(row_max, row_sum, logits)
    tl.store(probs_ptr + row, tl.exp(token_logit - row_max) / row_sum)


def _kernel_outputs(logits: Tensor, fp8: bool) -> tuple[Tensor, Tensor]:
    """Return the buffers that a kernel fills: the gradient's values [rows, width] and the statistics [rows, 4]."""
    values = logits
    if fp8:
        values = torch.empty_like(logits, dtype=FP8)
    stats = logits.new_empty(len(logits), 4, dtype=torch.float32)
    return values, stats


def _non_label_softmax(logits: Tensor, labels: Tensor, vocab_size: int, fp8: bool) -> _NonLabelSoftmax:
    """Run `_cross_entropy_kernel` or its reference."""
    if not runs_triton(logits):
        return _reference_non_label_softmax(logits, labels, vocab_size, fp8)
    num_rows, width = logits.shape
    values, stats = _kernel_outputs(logits, fp8)
    _cross_entropy_kernel[(num_rows,)](
        logits,
        labels,
        values,
        stats,
        GRAD_MAX=_GRAD_MAX,
        VOCAB_SIZE=vocab_size,
        WIDTH=width,
        BLOCK_SIZE=min(_MAX_BLOCK_SIZE, power_of_two(width)),
        num_warps=8,
    )
    label_logit, row_max, row_sum, correct = stats.unbind(1)
    return _NonLabelSoftmax(values, label_logit, row_max, row_sum, correct.bool())


def cross_entropy(logits: Tensor, labels: Tensor, vocab_size: int, fp8: bool) -> RowLosses:
    """Return the cross-entropy of `logits` [rows, width] against `labels` [rows], with its gradient.

    The label's entry stays out of `values`: near q[y] = 1, rounding it there would leave nothing but noise.
    """
    others = _non_label_softmax(logits, labels, vocab_size, fp8)
    log_odds = others.row_max + others.row_sum.log() - others.label_logit  # ln((1 - q[y]) / q[y])
    others_prob = log_odds.sigmoid()  # 1 - q[y]
    return RowLosses(
        values=others.values,
        scale=others_prob / (others.row_sum * _GRAD_MAX),
        onehot_scale=-others_prob,
        loss=F.softplus(log_odds),
        label_prob=1 - others_prob,
        correct=others.correct,
    )


def distil(logits: Tensor, teacher: Tensor, labels: Tensor, vocab_size: int, fp8: bool, lk: bool) -> RowLosses:
    """Return the KL or LK loss of `logits` against the logits `teacher`, both [rows, width], with its gradient.

    `labels` [rows] decide only `label_prob` and `correct`.
    """
    if not runs_triton(logits):
        return _reference_distil(logits, teacher, labels, vocab_size, fp8, lk)
    num_rows, width = logits.shape
    values, stats = _kernel_outputs(logits, fp8)
    _distil_kernel[(num_rows,)](
        logits,
        teacher,
        labels,
        values,
        stats,
        LK=lk,
        GRAD_MAX=_GRAD_MAX,
        VOCAB_SIZE=vocab_size,
        WIDTH=width,
        BLOCK_SIZE=min(_MAX_BLOCK_SIZE, power_of_two(width)),
        num_warps=16,
    )
    scale, loss, label_prob, correct = stats.unbind(1)
    return RowLosses(values, scale, torch.zeros_like(loss), loss, label_prob, correct.bool())


def token_probs(logits: Tensor, tokens: Tensor, vocab_size: int) -> Tensor:
    """Return the fp32 probability [rows] that `logits` [rows, width] give to `tokens` [rows]. The logits stay."""
    if not runs_triton(logits):
        return logits[:, :vocab_size].float().softmax(1).gather(1, tokens[:, None])[:, 0]
    num_rows, width = logits.shape
    probs = logits.new_empty(num_rows, dtype=torch.float32)
    _token_prob_kernel[(num_rows,)](
        logits,
        tokens,
        probs,
        VOCAB_SIZE=vocab_size,
        WIDTH=width,
        BLOCK_SIZE=min(_MAX_BLOCK_SIZE, power_of_two(width)),
        num_warps=8,
    )
    return probs
