"""Gated DeltaNet's write strengths and log decays, straight from the residual stream. Forward only.

  [b, a] = W RMSNorm(x)        β = sigmoid(b)        g = rate · softplus(a + bias)

W has only two rows for each head, so reading x is the whole cost. One kernel reads it once: the norm's divisor is the
same along a row, so it is applied after the matmul, and the norm's weight is folded into W beforehand.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import cdiv, jit, power_of_two, tl
from draftline.kernels.linear import matmul
from draftline.kernels.norm import reference_norm
from draftline.kernels.rows import Rows, load_fp32, sigmoid
from draftline.kernels.tiles import runs_matmul_kernels

_BLOCK_M = 64
_BLOCK_K = 64


class GateWeights:
    """The weights from which one layer computes β and g."""

    def __init__(self, norm: Tensor, projection: Tensor, decay_rates: Tensor, decay_bias: Tensor) -> None:
        self.norm = norm  # [hidden] fp32, of the RMSNorm
        self.projection = projection  # [2 · heads, hidden]: the rows of b, then those of a
        self.folded_projection = (projection * norm).to(projection.dtype)
        self.decay_rates = decay_rates  # [heads] fp32, negative
        self.decay_bias = decay_bias  # [heads] fp32


def reference_delta_gates(hidden: Tensor, weights: GateWeights, eps: float) -> tuple[Tensor, Tensor]:
    """Compute `delta_gates` in PyTorch."""
    normed = reference_norm(hidden, weights.norm, eps).to(hidden.dtype)
    b, a = matmul(Rows(normed), Rows(weights.projection), hidden.dtype).chunk(2, 1)
    decay = weights.decay_rates * F.softplus(a + weights.decay_bias)
    return decay, b.sigmoid()


@jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)), which keeps its relative precision where it is tiny."""
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 0.01, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p


@jit
def _delta_gates_kernel(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    x_row_stride: tl.tensor,
    projection_ptr: tl.tensor,  # [2 * NUM_HEADS, WIDTH]
    rates_ptr: tl.tensor,  # [NUM_HEADS]
    bias_ptr: tl.tensor,  # [NUM_HEADS]
    g_ptr: tl.tensor,  # [rows, NUM_HEADS]
    beta_ptr: tl.tensor,  # [rows, NUM_HEADS]
    num_rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program computes g and β of all heads, for BLOCK_M rows."""
    indices = tl.arange(0, BLOCK_M)
    rows = (tl.program_id(0).to(tl.int64) * BLOCK_M + indices)[:, None]
    heads = tl.arange(0, BLOCK_N)[None, :]
    b = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    a = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    gram = tl.zeros([BLOCK_M, BLOCK_M], tl.float32)  # only for its diagonal, but this way x never enters registers
    for first_dim in range(0, WIDTH, BLOCK_K):
        dims = first_dim + tl.arange(0, BLOCK_K)
        x_mask = (rows < num_rows) & (dims < WIDTH)[None, :]
        x = tl.load(x_ptr + rows * x_row_stride + dims[None, :], mask=x_mask, other=0.0)
        weight_ptrs = projection_ptr + heads * WIDTH + dims[:, None]
        weight_mask = (heads < NUM_HEADS) & (dims < WIDTH)[:, None]
        b = tl.dot(x, tl.load(weight_ptrs, mask=weight_mask, other=0.0), b)
        a = tl.dot(x, tl.load(weight_ptrs + NUM_HEADS * WIDTH, mask=weight_mask, other=0.0), a)
        gram = tl.dot(x, x.T, gram)
    squares = tl.sum(tl.where(indices[:, None] == indices[None, :], gram, 0.0), 1)
    rstd = tl.rsqrt(squares / WIDTH + eps)[:, None]

    rates = load_fp32(rates_ptr + heads, heads < NUM_HEADS)
    bias = load_fp32(bias_ptr + heads, heads < NUM_HEADS)
    mask = (rows < num_rows) & (heads < NUM_HEADS)
    tl.store(g_ptr + rows * NUM_HEADS + heads, rates * _softplus(a * rstd + bias), mask=mask)
    tl.store(beta_ptr + rows * NUM_HEADS + heads, sigmoid(b * rstd), mask=mask)


def delta_gates(hidden: Tensor, weights: GateWeights, eps: float) -> tuple[Tensor, Tensor]:
    """Return g and β, each [rows, heads], from `hidden` [rows, hidden], which is not yet normed. g is in fp32."""
    if not runs_matmul_kernels(hidden):
        return reference_delta_gates(hidden, weights, eps)
    num_rows, width = hidden.shape
    num_heads = len(weights.decay_rates)
    decay = hidden.new_empty(num_rows, num_heads, dtype=torch.float32)
    beta = torch.empty_like(decay)
    _delta_gates_kernel[(cdiv(num_rows, _BLOCK_M),)](
        hidden,
        hidden.stride(0),
        weights.folded_projection,
        weights.decay_rates,
        weights.decay_bias,
        decay,
        beta,
        num_rows,
        eps,
        WIDTH=width,
        NUM_HEADS=num_heads,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=max(16, power_of_two(num_heads)),
        BLOCK_K=_BLOCK_K,
        num_stages=4,
        num_warps=4,
    )
    return decay, beta
