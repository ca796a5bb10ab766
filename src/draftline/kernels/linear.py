"""The three matrix products of a linear layer, y = x Wᵀ, dx = dy W and dW += dyᵀ x, plain or in FP8."""

from __future__ import annotations

import platform

import torch
from torch import Tensor

from draftline.kernels.backend import jit, runs_triton, tl
from draftline.kernels.rows import Rows, transpose

# PyTorch's usual fp32 product on x86 is MKL's, which runs at a third of oneDNN's speed on AMD processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_LEAST_FOR_ONEDNN = 1 << 17  # elements of the right operand; below this its set-up costs more than it gains


def matmul(left: Rows, right: Rows, dtype: torch.dtype, *, exact_sums: bool = False) -> Tensor:
    """left · rightᵀ. FP8 tensor cores sum in about 14 bits, unless asked for `exact_sums`, which is a little slower."""
    if left.scales is None or right.scales is None:
        return _plain_matmul(left.values, right.values)
    if not left.values.is_cuda:
        return _plain_matmul(left.widen(), right.widen()).to(dtype)
    scales = left.scales, right.scales
    if left.scales.ndim or right.scales.ndim:
        scales = (
            left.scales.expand(len(left.values)).contiguous()[:, None],
            right.scales.expand(len(right.values)).contiguous()[None],
        )
    return torch._scaled_mm(left.values, right.values.T, *scales, out_dtype=dtype, use_fast_accum=not exact_sums)


def _plain_matmul(left: Tensor, right: Tensor) -> Tensor:
    is_large = right.numel() >= _LEAST_FOR_ONEDNN and len(left)
    if _HAS_ONEDNN and left.is_cpu and left.dtype == torch.float32 and is_large:
        if not right.T.is_contiguous():  # with gaps between its rows, it would get a kernel hundreds of times slower
            right = right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def flip(matrix: Rows) -> Rows:
    """The transposed matrix."""
    return Rows(matrix.values.T) if matrix.scales is None else transpose(*matrix)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left · right, with `total` in fp32 and no rounded copy of the product in between."""
    if not total.is_cuda:
        total += _plain_matmul(left.float(), right.float().T)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@jit
def _accumulate(total: tl.tensor, addend: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, mask=at < size) + tl.load(addend + at, mask=at < size), mask=at < size)


def accumulate(total: Tensor, addend: Tensor) -> None:
    """total += addend, both contiguous. PyTorch's FP8 product cannot add, and its sum of unlike types is slow."""
    if runs_triton(total):
        _accumulate[(-(-total.numel() // 2048),)](total, addend, total.numel(), 2048)
    else:
        total += addend


def linear_backward(gradient: Rows, inputs: Rows, weight: Rows, weight_gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Add to `weight_gradient`, and return the gradient of `inputs`."""
    if gradient.scales is None or inputs.scales is None:
        add_matmul(weight_gradient, gradient.values.T, inputs.values)
    else:
        left, right = transpose(gradient.values, None), transpose(inputs.values, gradient.scales * inputs.scales)
        accumulate(weight_gradient, matmul(left, right, dtype, exact_sums=True))
        del left, right
    return matmul(gradient, flip(weight), dtype)
