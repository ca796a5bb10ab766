"""Fused AdamW on flat buffers, and the sum of squares that gradient clipping needs.

One pass scales the gradient, applies AdamW (Loshchilov and Hutter), clears the gradient and rounds the weights.
With g the scaled gradient, at update t:

  m ← β1 m + (1 - β1) g
  v ← β2 v + (1 - β2) g²
  w ← (1 - lr · weight_decay) w - lr / (1 - β1^t) · m / (√(v / (1 - β2^t)) + eps)
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, runs_triton, tl

_EPS = 1e-8
_ADAMW_BLOCK_SIZE = 2048
_SUM_BLOCK_SIZE = 8192
_REFERENCE_SUM_CHUNK = 1 << 20  # elements that the reference squares at a time


class Update(NamedTuple):
    """The hyperparameters of one AdamW update."""

    rate: float  # the learning rate
    weight_decay: float
    beta1: float
    beta2: float
    number: int  # t, which counts updates from 1
    gradient_scale: float  # multiplies the gradient, to average and clip it

    @property
    def decay_factor(self) -> float:
        """What weight decay multiplies the weights by."""
        return 1 - self.rate * self.weight_decay

    @property
    def step_size(self) -> float:
        """The learning rate, with the bias correction of m."""
        return self.rate / (1 - self.beta1**self.number)

    @property
    def rms_correction(self) -> float:
        """The bias correction of √v."""
        return (1 - self.beta2**self.number) ** -0.5


def _reference_adamw(
    master: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, grad: Tensor, weights: Tensor, update: Update
) -> None:
    """Compute `adamw` in PyTorch, with no temporary buffer."""
    grad *= update.gradient_scale
    exp_avg.lerp_(grad, 1 - update.beta1)
    exp_avg_sq.mul_(update.beta2)
    exp_avg_sq.addcmul_(grad, grad, value=1 - update.beta2)
    denominator = torch.sqrt(exp_avg_sq, out=grad)  # the gradient's buffer is free by now
    denominator.mul_(update.rms_correction).add_(_EPS)
    master.mul_(update.decay_factor)
    master.addcdiv_(exp_avg, denominator, value=-update.step_size)
    weights.copy_(master)
    grad.zero_()


@jit
def _adamw_kernel(
    master_ptr: tl.tensor,
    exp_avg_ptr: tl.tensor,
    exp_avg_sq_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    n_elements: tl.tensor,
    grad_scale: tl.tensor,
    decay_factor: tl.tensor,
    beta1: tl.tensor,
    beta2: tl.tensor,
    step_size: tl.tensor,
    rms_correction: tl.tensor,
    eps: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program updates BLOCK_SIZE elements of each of the five buffers, which are all [n_elements]."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < n_elements
    grad = tl.load(grad_ptr + offsets, mask=mask) * grad_scale
    exp_avg = tl.load(exp_avg_ptr + offsets, mask=mask)
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad
    exp_avg_sq = tl.load(exp_avg_sq_ptr + offsets, mask=mask)
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    master = tl.load(master_ptr + offsets, mask=mask)
    master = decay_factor * master - step_size * exp_avg / (tl.sqrt(exp_avg_sq) * rms_correction + eps)

    tl.store(exp_avg_ptr + offsets, exp_avg, mask=mask)
    tl.store(exp_avg_sq_ptr + offsets, exp_avg_sq, mask=mask)
    tl.store(master_ptr + offsets, master, mask=mask)
    tl.store(weights_ptr + offsets, master.to(weights_ptr.dtype.element_ty), mask=mask)
    tl.store(grad_ptr + offsets, tl.zeros([BLOCK_SIZE], tl.float32), mask=mask)


def adamw(master: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, weights: Tensor, update: Update) -> None:
    """Apply one AdamW update in place to the `master` weights and the moments m (`mean`) and v (`square`).

    `gradient` is left zero. All are flat and fp32, except `weights`, which gets a copy of the new `master` in its own
    dtype, and may be `master` itself.
    """
    n_elements = len(master)
    if not runs_triton(master) or n_elements == 0:
        _reference_adamw(master, mean, square, gradient, weights, update)
        return
    grid = (cdiv(n_elements, _ADAMW_BLOCK_SIZE),)
    _adamw_kernel[grid](
        master,
        mean,
        square,
        gradient,
        weights,
        n_elements,
        update.gradient_scale,
        update.decay_factor,
        update.beta1,
        update.beta2,
        update.step_size,
        update.rms_correction,
        _EPS,
        BLOCK_SIZE=_ADAMW_BLOCK_SIZE,
        num_warps=8,
    )


def _reference_sum_squares(values: Tensor) -> Tensor:
    partial_sums = [chunk.square().sum() for chunk in values.split(_REFERENCE_SUM_CHUNK)]
    return torch.stack(partial_sums).sum()


@jit
def _sum_squares_kernel(
    x_ptr: tl.tensor,  # [n_elements]
    partial_sums_ptr: tl.tensor,  # [programs]
    n_elements: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program sums the squares of BLOCK_SIZE elements."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + offsets, mask=offsets < n_elements, other=0.0)
    tl.store(partial_sums_ptr + tl.program_id(0), tl.sum(x * x))


def sum_squares(values: Tensor) -> Tensor:
    """Return the sum of the squares of the flat fp32 `values`, as a scalar on their device."""
    n_elements = len(values)
    if not runs_triton(values) or n_elements == 0:
        return _reference_sum_squares(values)
    num_programs = cdiv(n_elements, _SUM_BLOCK_SIZE)
    partial_sums = values.new_empty(num_programs)
    _sum_squares_kernel[(num_programs,)](values, partial_sums, n_elements, BLOCK_SIZE=_SUM_BLOCK_SIZE, num_warps=8)
    return partial_sums.sum()
