"""Output gates of gated attention and Gated DeltaNet, applied just before the output projection. Forward only."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, warps_for
from draftline.kernels.norm import reference_norm
from draftline.kernels.rows import Rows, empty_rows, load_fp32, reference_rows, sigmoid, store_row


def reference_gated(heads: Tensor, gates: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    """Compute `gated` in PyTorch, as [rows, heads · D] in fp32."""
    if weight is None:
        out = heads * gates.float().sigmoid()
    else:
        out = reference_norm(heads, weight, eps) * F.silu(gates.float())
    return out.flatten(1)


@jit
def _gated_kernel(
    x_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    gate_ptr: tl.tensor,  # [rows, NUM_HEADS, HEAD_DIM]
    gate_row_stride: tl.tensor,
    gate_head_stride: tl.tensor,
    weight_ptr: tl.tensor,  # [HEAD_DIM], or None
    out_ptr: tl.tensor,  # [rows, NUM_HEADS * HEAD_DIM]
    scales_ptr: tl.tensor,  # [rows], or None
    eps: tl.tensor,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program gates all heads of one row, as a [BLOCK_H, BLOCK_D] tile."""
    WIDTH: tl.constexpr = NUM_HEADS * HEAD_DIM
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = heads * HEAD_DIM + dims
    mask = (heads < NUM_HEADS) & (dims < HEAD_DIM)
    x = load_fp32(x_ptr + row * WIDTH + offsets, mask)
    gate = load_fp32(gate_ptr + row * gate_row_stride + heads * gate_head_stride + dims, mask)
    if weight_ptr is not None:
        weight = load_fp32(weight_ptr + dims, dims < HEAD_DIM)
        rstd = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        x *= rstd * weight * gate  # with the sigmoid below, this makes silu(gate)
    store_row(out_ptr, scales_ptr, row, WIDTH, offsets, mask, x * sigmoid(gate))


def gated(heads: Tensor, gates: Tensor, weight: Tensor | None, eps: float, fp8: bool = False) -> Rows:
    """Return heads · sigmoid(gates) or, with a `weight` [D], RMSNorm(heads) · silu(gates).

    `heads` and `gates` are [rows, heads, D], and the result is [rows, heads · D].
    """
    if not runs_triton(heads):
        return reference_rows(reference_gated(heads, gates, weight, eps), heads.dtype, fp8)
    num_rows, num_heads, head_dim = heads.shape
    out = empty_rows(heads, num_heads * head_dim, fp8)
    block_h = power_of_two(num_heads)
    block_d = power_of_two(head_dim)
    _gated_kernel[(num_rows,)](
        heads.contiguous(),
        gates,
        gates.stride(0),
        gates.stride(1),
        weight,
        out.values,
        out.scales,
        eps,
        NUM_HEADS=num_heads,
        HEAD_DIM=head_dim,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        num_warps=warps_for(block_h * block_d),
    )
    return out
