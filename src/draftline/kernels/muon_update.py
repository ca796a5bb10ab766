"""One Muon update (Jordan et al.) of a stack of equal matrices, fused around the orthogonalisation.

With G the scaled gradient:

  M ← μ M + G
  W ← decay_factor · W + step_size · √max(height, width) · orthogonalise(G + μ M)

The fused form goes over the stack three times: for the norm of G + μ M, to store that in fp16 while it updates M and
clears G, and to update W. The scalars are read from the device, so that a CUDA graph can hold all of it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, runs_triton, tl
from draftline.kernels.muon import FP16_SCALE, orthogonalise, orthogonalise_fp16_

_SIDE_MULTIPLE = 8  # fp16 elements in the 16 bytes to which the matmul kernel's rows must be aligned
_BLOCK_SIZE = 2048
_SUM_BLOCK_SIZE = 8192


class Stack(NamedTuple):
    """Matrices that are updated together. Each tensor is [parameters, matrices in each, height, width]."""

    master: Tensor  # fp32, as are the next two
    momentum: Tensor
    gradient: Tensor
    weights: Tensor  # gets a copy of the new `master` in its own dtype, and may be `master` itself


def _reference_muon(stack: Stack, scalars: Tensor, mu: float) -> None:
    """Compute `muon` in PyTorch, orthogonalising in the weights' dtype."""
    gradient_scale, decay_factor, step_size = scalars
    master, momentum, gradient, weights = stack
    gradient.mul_(gradient_scale)
    torch.add(gradient, momentum, alpha=mu, out=momentum)
    gradient.add_(momentum, alpha=mu)  # Nesterov momentum
    directions = orthogonalise(gradient.flatten(0, 1), weights.dtype).unflatten(0, gradient.shape[:2])
    master.mul_(decay_factor)
    master.addcmul_(directions, step_size, value=max(master.shape[2:]) ** 0.5)
    weights.copy_(master)
    gradient.zero_()


@jit
def _block_of_matrix(matrix_size: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of this program's elements, on a grid of (blocks in a matrix, matrices)."""
    within = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return tl.program_id(1).to(tl.int64) * matrix_size + within, within < matrix_size


@jit
def _muon_norm_kernel(
    momentum_ptr: tl.tensor,  # [count, matrix_size]
    grad_ptr: tl.tensor,  # [count, matrix_size]
    scalars_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,  # [count, blocks in a matrix]
    matrix_size: tl.tensor,
    mu: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program sums the squares of BLOCK_SIZE elements of G + μ M, with M as it is about to be."""
    offsets, mask = _block_of_matrix(matrix_size, BLOCK_SIZE)
    grad = tl.load(grad_ptr + offsets, mask=mask, other=0.0) * tl.load(scalars_ptr)
    momentum = mu * tl.load(momentum_ptr + offsets, mask=mask, other=0.0) + grad
    nesterov = grad + mu * momentum
    tl.store(partial_sums_ptr + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(nesterov * nesterov))


@jit
def _muon_momentum_kernel(
    momentum_ptr: tl.tensor,  # [count, matrix_size], as are the next two
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    squared_norms_ptr: tl.tensor,  # [count]
    matrix_size: tl.tensor,
    mu: tl.tensor,
    x_norm: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program updates BLOCK_SIZE elements of M, clears G, and stores G + μ M scaled to a norm of `x_norm`."""
    offsets, mask = _block_of_matrix(matrix_size, BLOCK_SIZE)
    grad = tl.load(grad_ptr + offsets, mask=mask) * tl.load(scalars_ptr)
    momentum = mu * tl.load(momentum_ptr + offsets, mask=mask) + grad
    norm = tl.sqrt(tl.load(squared_norms_ptr + tl.program_id(1)))
    x = (grad + mu * momentum) * (x_norm / (norm + 1e-20))
    tl.store(momentum_ptr + offsets, momentum, mask=mask)
    tl.store(x_ptr + offsets, x.to(x_ptr.dtype.element_ty), mask=mask)
    tl.store(grad_ptr + offsets, tl.zeros([BLOCK_SIZE], tl.float32), mask=mask)


@jit
def _muon_weights_kernel(
    master_ptr: tl.tensor,  # [count, matrix_size], as are the next two
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    scalars_ptr: tl.tensor,
    matrix_size: tl.tensor,
    x_scale: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program decays BLOCK_SIZE elements of W, and moves them along the orthogonalised `x`."""
    offsets, mask = _block_of_matrix(matrix_size, BLOCK_SIZE)
    decay_factor = tl.load(scalars_ptr + 1)
    step_size = tl.load(scalars_ptr + 2)
    direction = tl.load(x_ptr + offsets, mask=mask).to(tl.float32) * x_scale
    master = decay_factor * tl.load(master_ptr + offsets, mask=mask) + step_size * direction
    tl.store(master_ptr + offsets, master, mask=mask)
    tl.store(weights_ptr + offsets, master.to(weights_ptr.dtype.element_ty), mask=mask)


def _fused_muon(stack: Stack, scalars: Tensor, mu: float) -> None:
    """Compute `muon` for a contiguous stack, orthogonalising in fp16."""
    master, momentum, gradient, weights = (tensor.flatten(0, 1) for tensor in stack)
    count, height, width = master.shape
    matrix_size = height * width

    grid = (cdiv(matrix_size, _SUM_BLOCK_SIZE), count)
    partial_sums = master.new_empty(count, grid[0])
    _muon_norm_kernel[grid](
        momentum, gradient, scalars, partial_sums, matrix_size, mu, BLOCK_SIZE=_SUM_BLOCK_SIZE, num_warps=8
    )
    squared_norms = partial_sums.sum(1)

    grid = (cdiv(matrix_size, _BLOCK_SIZE), count)
    x = torch.empty_like(master, dtype=torch.float16)
    _muon_momentum_kernel[grid](
        momentum, gradient, x, scalars, squared_norms, matrix_size, mu, FP16_SCALE, _BLOCK_SIZE, num_warps=8
    )
    orthogonalise_fp16_(x)
    x_scale = max(height, width) ** 0.5 / FP16_SCALE
    _muon_weights_kernel[grid](master, weights, x, scalars, matrix_size, x_scale, _BLOCK_SIZE, num_warps=8)


def muon(stack: Stack, scalars: Tensor, mu: float) -> None:
    """Apply one Muon update to `stack` in place, and leave its gradient zero.

    `scalars` [3] are what multiplies the gradient, the weights (their decay) and the direction (a negative step size).
    `mu` is the momentum μ. A run in fp32 keeps to the reference, and so to fp32.
    """
    height, width = stack.master.shape[2:]
    is_aligned = height % _SIDE_MULTIPLE == 0 and width % _SIDE_MULTIPLE == 0 and stack.master.is_contiguous()
    if runs_triton(stack.master) and is_aligned and stack.weights.dtype != torch.float32:
        _fused_muon(stack, scalars, mu)
    else:
        _reference_muon(stack, scalars, mu)
