"""The three matmuls of a linear layer, in the model's dtype or in FP8.

y = x Wᵀ,  grad_x = grad_y W,  grad_W += grad_yᵀ x.
"""

from __future__ import annotations

import platform

import torch
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, runs_triton, tl
from draftline.kernels.rows import Rows, transpose

# PyTorch's usual fp32 matmul on x86 is MKL's, which runs at a third of oneDNN's speed on AMD processors.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_MIN_ONEDNN_ELEMENTS = 1 << 17  # of the right operand; below this oneDNN's set-up costs more than it gains

_ACCUMULATE_BLOCK_SIZE = 2048


def matmul(left: Rows, right: Rows, dtype: torch.dtype, *, exact_sums: bool = False) -> Tensor:
    """Return left [M, K] · right [N, K]ᵀ as [M, N]. With FP8 operands the result is in `dtype`.

    FP8 tensor cores accumulate in about 14 bits, unless asked for `exact_sums`, which is a little slower.
    """
    if left.scales is None or right.scales is None:
        return _unscaled_matmul(left.values, right.values)
    if not left.values.is_cuda:
        return _unscaled_matmul(left.widen(), right.widen()).to(dtype)
    left_scales = left.scales
    right_scales = right.scales
    if left_scales.ndim > 0 or right_scales.ndim > 0:  # PyTorch takes per-row scales for both operands or for neither
        left_scales = left_scales.expand(len(left.values)).contiguous()[:, None]
        right_scales = right_scales.expand(len(right.values)).contiguous()[None]
    return torch._scaled_mm(
        left.values, right.values.T, left_scales, right_scales, out_dtype=dtype, use_fast_accum=not exact_sums
    )


def _unscaled_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return left [M, K] · right [N, K]ᵀ, through oneDNN where that is faster."""
    is_cpu_fp32 = left.is_cpu and left.dtype == torch.float32
    is_large = right.numel() >= _MIN_ONEDNN_ELEMENTS and len(left) > 0
    if _HAS_ONEDNN and is_cpu_fp32 and is_large:
        if not right.T.is_contiguous():  # with gaps between its rows, it would get a kernel hundreds of times slower
            right = right.contiguous()
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


def transposed(matrix: Rows) -> Rows:
    """Return the transposed matrix: a view, or in FP8 a contiguous copy with one scale."""
    if matrix.scales is None:
        return Rows(matrix.values.T)
    return transpose(matrix.values, matrix.scales)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left [M, K] · right [K, N] to `total` [M, N] in fp32, with no rounded copy of the result in between."""
    if not total.is_cuda:
        total += _unscaled_matmul(left.float(), right.float().T)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@jit
def _accumulate_kernel(
    total_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    n_elements: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One program adds BLOCK_SIZE elements of the addend to the total, in place."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < n_elements
    total = tl.load(total_ptr + offsets, mask=mask)
    addend = tl.load(addend_ptr + offsets, mask=mask)
    tl.store(total_ptr + offsets, total + addend, mask=mask)


def accumulate(total: Tensor, addend: Tensor) -> None:
    """Add `addend` to `total`. Both are contiguous and of one shape, and their dtypes may differ.

    PyTorch's FP8 matmul cannot add to its output, and its own sum of mixed dtypes is slow.
    """
    if not runs_triton(total):
        total += addend
        return
    n_elements = total.numel()
    grid = (cdiv(n_elements, _ACCUMULATE_BLOCK_SIZE),)
    _accumulate_kernel[grid](total, addend, n_elements, BLOCK_SIZE=_ACCUMULATE_BLOCK_SIZE)


def linear_backward(gradient: Rows, inputs: Rows, weight: Rows, weight_gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Run a linear layer's backward pass: add to `weight_gradient`, and return the gradient of `inputs`.

    `gradient` is [rows, out] and `inputs` [rows, in]. `weight` and the fp32 `weight_gradient` are [out, in].
    """
    if gradient.scales is None or inputs.scales is None:
        add_matmul(weight_gradient, gradient.values.T, inputs.values)
    else:
        # This matmul sums over the rows, so both operands' row scales are folded into one of them.
        gradient_transposed = transpose(gradient.values, None)
        inputs_transposed = transpose(inputs.values, gradient.scales * inputs.scales)
        accumulate(weight_gradient, matmul(gradient_transposed, inputs_transposed, dtype, exact_sums=True))
        del gradient_transposed, inputs_transposed  # free them before the next matmul allocates
    return matmul(gradient, transposed(weight), dtype)
