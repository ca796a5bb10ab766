"""From a chunk of logits to each row's loss and its gradient by the logits, which take the logits' place.

q is the softmax of the logits z, y the label, and p a teacher's distribution.

  cross-entropy   -ln q[y]                 gradient q - onehot(y)
  KL              Σ p ln(p / q)            gradient q - p
  LK              λ KL + (1 - λ)(1 - a)    gradient λ (q - p) - (1 - λ) q ([q < p] - s)

where a = Σ min(p, q), s = Σ_{q < p} q, and λ = exp(-3a) counts as a constant. Arithmetic is in fp32. Columns from
`num_words` on only pad.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl
from draftline.kernels.rows import FP8

_TOP = 256.0  # about what a row's largest entry is stored as: near the top of FP8's range


class RowLosses(NamedTuple):
    """The gradient by the logits is factor · values + own · onehot(y). All but `values` are [rows]."""

    values: Tensor
    factor: Tensor
    own: Tensor
    loss: Tensor
    label_prob: Tensor  # q[y]
    correct: Tensor  # no word scored above the label


@jit
def _logits(row: tl.tensor, columns: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.where(columns < VOCAB, tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32), -1e30)


@jit
def _grow(largest: tl.tensor, total: tl.tensor, z: tl.tensor) -> tuple:
    grown = tl.maximum(largest, tl.max(z))
    return grown, total * tl.exp(largest - grown) + tl.sum(tl.exp(z - grown))


@jit
def _other_tokens(
    logits: tl.tensor, labels: tl.tensor, values: tl.tensor, statistics: tl.tensor,
    TOP: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    label, source = tl.load(labels + row).to(tl.int32), logits + row * WIDTH
    chosen = tl.load(source + label).to(tl.float32)
    largest, total = -1e29, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        largest, total = _grow(
            largest, total, tl.where(columns != label, _logits(source, columns, VOCAB, WIDTH), -1e30)
        )
    tl.store(statistics + 3 * row, chosen)
    tl.store(statistics + 3 * row + 1, largest)
    tl.store(statistics + 3 * row + 2, total)
    for start in range(0, WIDTH, BLOCK):
        columns = (WIDTH - 1) // BLOCK * BLOCK - start + tl.arange(0, BLOCK)  # backwards: the end is still in the cache
        share = tl.where(columns != label, tl.exp(_logits(source, columns, VOCAB, WIDTH) - largest) * TOP, 0.0)
        tl.store(values + row * WIDTH + columns, share.to(values.dtype.element_ty), mask=columns < WIDTH)


def cross_entropy(logits: Tensor, labels: Tensor, vocab_size: int, fp8: bool) -> RowLosses:
    """The label stays out of `values`: near q[y] = 1, rounding it there would leave nothing but noise."""
    if runs_triton(logits):
        values, statistics, block = _outputs(logits, fp8, 3)
        _other_tokens[(len(logits),)](
            logits, labels, values, statistics, _TOP, vocab_size, logits.shape[1], block, num_warps=8
        )
        chosen, largest, total = statistics.unbind(1)
    else:
        wide = logits.float()
        chosen = wide.gather(1, labels[:, None])[:, 0]
        wide.scatter_(1, labels[:, None], -torch.inf)[:, vocab_size:] = -torch.inf
        largest = wide.amax(1)
        total = wide.sub_(largest[:, None]).exp_().sum(1)
        values = wide.mul_(_TOP).to(FP8 if fp8 else logits.dtype)
    odds = largest + total.log() - chosen  # ln((1 - q[y]) / q[y])
    missed = odds.sigmoid()
    return RowLosses(values, missed / (total * _TOP), -missed, F.softplus(odds), 1 - missed, chosen >= largest)


@jit
def _distil(
    logits: tl.tensor, teacher: tl.tensor, labels: tl.tensor, values: tl.tensor, statistics: tl.tensor,
    LK: tl.constexpr, TOP: tl.constexpr, VOCAB: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    ours, theirs = logits + row * WIDTH, teacher + row * WIDTH
    chosen = tl.load(ours + tl.load(labels + row)).to(tl.float32)
    q_largest, q_total, p_largest, p_total = -1e29, 0.0, -1e29, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        q_largest, q_total = _grow(q_largest, q_total, _logits(ours, columns, VOCAB, WIDTH))
        p_largest, p_total = _grow(p_largest, p_total, _logits(theirs, columns, VOCAB, WIDTH))
    q_log, p_log = q_largest + tl.log(q_total), p_largest + tl.log(p_total)
    overlap, below, share = 0.0, 0.0, 1.0
    if LK:
        for start in range(0, WIDTH, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            q = tl.exp(_logits(ours, columns, VOCAB, WIDTH) - q_log)
            p = tl.exp(_logits(theirs, columns, VOCAB, WIDTH) - p_log)
            overlap += tl.sum(tl.minimum(p, q))
            below += tl.sum(tl.where(q < p, q, 0.0))
        share = tl.exp(-3 * overlap)
    scale, divergence = TOP * tl.minimum(q_total, p_total), 0.0  # no entry exceeds the larger of max q and max p
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        log_q, log_p = _logits(ours, columns, VOCAB, WIDTH) - q_log, _logits(theirs, columns, VOCAB, WIDTH) - p_log
        q, p = tl.exp(log_q), tl.exp(log_p)
        divergence += tl.sum(p * (log_p - log_q))
        gradient = q - p
        if LK:
            gradient = share * gradient - (1 - share) * q * (tl.where(q < p, 1.0, 0.0) - below)
        tl.store(values + row * WIDTH + columns, (gradient * scale).to(values.dtype.element_ty), mask=columns < WIDTH)
    tl.store(statistics + 4 * row, 1 / scale)
    tl.store(statistics + 4 * row + 1, share * divergence + (1 - share) * (1 - overlap))
    tl.store(statistics + 4 * row + 2, tl.exp(chosen - q_log))
    tl.store(statistics + 4 * row + 3, chosen - q_largest)


def distil(logits: Tensor, teacher: Tensor, labels: Tensor, vocab_size: int, fp8: bool, lk: bool) -> RowLosses:
    """KL or LK against the softmax of the logits `teacher`."""
    if runs_triton(logits):
        values, statistics, block = _outputs(logits, fp8, 4)
        _distil[(len(logits),)](
            logits, teacher, labels, values, statistics, lk, _TOP, vocab_size, logits.shape[1], block, num_warps=16
        )
        factor, loss, label_prob, behind = statistics.unbind(1)
        return RowLosses(values, factor, torch.zeros_like(loss), loss, label_prob, behind >= 0)
    log_q, log_p = (part[:, :vocab_size].float().log_softmax(1) for part in (logits, teacher))
    chosen, largest = log_q.gather(1, labels[:, None])[:, 0], log_q.amax(1)
    q, p = log_q.exp(), log_p.exp_()
    loss = torch.special.xlogy(p, p).sum(1) - torch.linalg.vecdot(p, log_q)
    factor, gradient = torch.maximum(largest.exp(), p.amax(1)) / _TOP, q - p
    if lk:
        under = q * (gradient < 0)
        overlap, below = torch.minimum(p, q).sum(1), under.sum(1, keepdim=True)
        share = torch.exp(-3 * overlap)
        loss = share * loss + (1 - share) * (1 - overlap)
        gradient = torch.lerp(q.mul_(below).sub_(under), gradient, share[:, None])
    values = F.pad(gradient.div_(factor[:, None]), (0, logits.shape[1] - vocab_size)).to(FP8 if fp8 else logits.dtype)
    return RowLosses(values, factor, torch.zeros_like(loss), loss, chosen.exp(), chosen >= largest)


def _outputs(logits: Tensor, fp8: bool, num_statistics: int) -> tuple[Tensor, Tensor, int]:
    values = torch.empty_like(logits, dtype=FP8) if fp8 else logits
    statistics = logits.new_empty(len(logits), num_statistics, dtype=torch.float32)
    return values, statistics, min(8192, power_of_two(logits.shape[1]))
