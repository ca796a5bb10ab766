"""Heads times a gate, on their way into an output projection. Forward only."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, warps_for
from draftline.kernels.norm import reference_norm
from draftline.kernels.rows import Rows, empty_rows, reference_rows, store_row


def reference_gated(heads: Tensor, gates: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return (heads * gates.float().sigmoid()).flatten(1)
    return (reference_norm(heads, weight, eps) * F.silu(gates.float())).flatten(1)


@jit
def _gated(
    heads: tl.tensor, gates: tl.tensor, row_stride: tl.tensor, head_stride: tl.tensor, weight: tl.tensor,
    values: tl.tensor, scales: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, within = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    columns, inside = head * DIM + within, (head < HEADS) & (within < DIM)
    x = tl.load(heads + row * (HEADS * DIM) + columns, mask=inside, other=0.0).to(tl.float32)
    g = tl.load(gates + row * row_stride + head * head_stride + within, mask=inside, other=0.0).to(tl.float32)
    if weight is not None:
        w = tl.load(weight + within, mask=within < DIM, other=0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * w * g
    store_row(values, scales, row, HEADS * DIM, columns, inside, x * tl.sigmoid(g))


def gated(heads: Tensor, gates: Tensor, weight: Tensor | None, eps: float, fp8: bool = False) -> Rows:
    """heads · sigmoid(gates) or, with a weight, RMSNorm(heads) · silu(gates). Both are [rows, heads, D]."""
    if not runs_triton(heads):
        return reference_rows(reference_gated(heads, gates, weight, eps), heads.dtype, fp8)
    num_rows, num_heads, dim = heads.shape
    out, blocks = empty_rows(heads, num_heads * dim, fp8), (power_of_two(num_heads), power_of_two(dim))
    _gated[(num_rows,)](
        heads.contiguous(), gates, gates.stride(0), gates.stride(1), weight, *out, eps, num_heads, dim, *blocks,
        num_warps=warps_for(blocks[0] * blocks[1] // 2),
    )  # fmt: skip
    return out
