"""One pass over flat buffers that scales the gradient, applies AdamW, clears the gradient and rounds the weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import jit, runs_triton, tl

_BLOCK = 2048
_EPS = 1e-8


class Update(NamedTuple):
    rate: float
    weight_decay: float
    beta1: float
    beta2: float
    number: int  # of this update, from 1
    gradient_scale: float  # averages and clips


@jit
def _adamw(
    masters: tl.tensor, means: tl.tensor, squares: tl.tensor, gradients: tl.tensor, weights: tl.tensor, size: tl.tensor,
    scale: tl.tensor, kept: tl.tensor, beta1: tl.tensor, beta2: tl.tensor, step_size: tl.tensor, correction: tl.tensor,
    eps: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    gradient = tl.load(gradients + at, mask=inside) * scale
    mean = beta1 * tl.load(means + at, mask=inside) + (1 - beta1) * gradient
    square = beta2 * tl.load(squares + at, mask=inside) + (1 - beta2) * gradient * gradient
    master = kept * tl.load(masters + at, mask=inside) - step_size * mean / (tl.sqrt(square) * correction + eps)
    tl.store(means + at, mean, mask=inside)
    tl.store(squares + at, square, mask=inside)
    tl.store(masters + at, master, mask=inside)
    tl.store(weights + at, master.to(weights.dtype.element_ty), mask=inside)
    tl.store(gradients + at, tl.zeros([BLOCK], tl.float32), mask=inside)


def adamw(master: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, weights: Tensor, update: Update) -> None:
    """All are flat and fp32, but for `weights`, which gets a copy of the new `master` and may be `master` itself."""
    rate, weight_decay, beta1, beta2, number, scale = update
    kept, step_size, correction = 1 - rate * weight_decay, rate / (1 - beta1**number), (1 - beta2**number) ** -0.5
    if runs_triton(master) and len(master):
        _adamw[(-(-len(master) // _BLOCK),)](
            master, mean, square, gradient, weights, len(master), scale, kept, beta1, beta2, step_size, correction,
            _EPS, _BLOCK, num_warps=8,
        )  # fmt: skip
        return
    gradient *= scale
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    master.mul_(kept).addcdiv_(mean, torch.sqrt(square, out=gradient).mul_(correction).add_(_EPS), value=-step_size)
    weights.copy_(master)
    gradient.zero_()


@jit
def _sum_squares(values: tl.tensor, sums: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(values + at, mask=at < size, other=0.0)
    tl.store(sums + tl.program_id(0), tl.sum(x * x))


def sum_squares(values: Tensor) -> Tensor:
    if not runs_triton(values) or not len(values):
        return torch.stack([part.square().sum() for part in values.split(1 << 20)]).sum()
    sums = values.new_empty(-(-len(values) // (4 * _BLOCK)))
    _sum_squares[(len(sums),)](values, sums, len(values), 4 * _BLOCK, num_warps=8)
    return sums.sum()
