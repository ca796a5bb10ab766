"""DFlash2's dynamic causal convolution along each block, and its backward pass.

Tap t of row j is k[j,t] = base[t] + dynamic[j,t]. `base` is a weight with a value for each channel. The dynamic part,
which the functions call `own`, is computed for each row, and a group of channels shares one value. Within a block:

  y[j] = Σ_t k[j,t] x[j-t]
  grad_x[j] = Σ_t k[j+t,t] grad_y[j+t]
  grad_k[j,t] = grad_y[j] x[j-t]

Rows are contiguous [rows, width], one block after another. `base` is [taps, width] and `own` [rows, taps, groups].
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.kernels.backend import jit, power_of_two, runs_triton, tl, vjp, warps_for
from draftline.kernels.norm import MAX_PROGRAMS
from draftline.kernels.rows import Rows, empty_rows, reference_rows, store_row


def reference_convolve(rows: Tensor, base: Tensor, own: Tensor, block_size: int) -> Tensor:
    """Compute `convolve` in PyTorch, differentiably, as [rows, width]."""
    num_groups = own.shape[2]
    x = rows.unflatten(1, (num_groups, -1))  # [rows, groups, group size]
    base_taps = base.unflatten(1, x.shape[1:]).unbind(0)  # each [groups, group size]
    dynamic_taps = own[..., None].unbind(1)  # each [rows, groups, 1]
    y = (base_taps[0] + dynamic_taps[0]) * x
    for tap in range(1, len(base_taps)):
        blocks = rows.unflatten(0, (-1, block_size))
        shifted = F.pad(blocks, (0, 0, tap, 0))[:, :block_size]  # x[j - tap], and 0 before the block's start
        y = torch.addcmul(y, base_taps[tap] + dynamic_taps[tap], shifted.reshape(x.shape))
    return y.flatten(1)


@jit
def _row_tile(
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tuple:
    """Lay one row out as a [BLOCK_G groups, BLOCK_C channels] tile. Return its groups, offsets and mask."""
    groups = tl.arange(0, BLOCK_G)[:, None]
    channels = tl.arange(0, BLOCK_C)[None, :]
    offsets = groups * GROUP_SIZE + channels
    mask = (groups < NUM_GROUPS) & (channels < GROUP_SIZE)
    return groups, offsets, mask


@jit
def _block_conv_kernel(
    x_ptr: tl.tensor,  # [rows, width]
    base_ptr: tl.tensor,  # [NUM_TAPS, width]
    dynamic_ptr: tl.tensor,  # [rows, NUM_TAPS, NUM_GROUPS]
    dynamic_row_stride: tl.tensor,
    out_ptr: tl.tensor,  # [rows, width]
    scales_ptr: tl.tensor,  # [rows], or None
    BACKWARD: tl.constexpr,
    NUM_TAPS: tl.constexpr,
    NUM_SLOTS: tl.constexpr,  # rows in a block
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program computes one row of y from x or, with BACKWARD, one row of grad_x from grad_y."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.program_id(0) % NUM_SLOTS
    groups, offsets, mask = _row_tile(NUM_GROUPS, GROUP_SIZE, BLOCK_G, BLOCK_C)
    acc = tl.zeros([BLOCK_G, BLOCK_C], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        if BACKWARD:
            x_row = row + tap
            dynamic_row = row + tap
            in_block = slot + tap < NUM_SLOTS
        else:
            x_row = row - tap
            dynamic_row = row
            in_block = slot >= tap
        tap_mask = groups < tl.where(in_block, NUM_GROUPS, 0)  # all false if the tap reaches outside the block
        x = tl.load(x_ptr + x_row * NUM_GROUPS * GROUP_SIZE + offsets, mask=mask & tap_mask, other=0.0)
        base = tl.load(base_ptr + tap * NUM_GROUPS * GROUP_SIZE + offsets, mask=mask, other=0.0)
        dynamic_ptrs = dynamic_ptr + dynamic_row * dynamic_row_stride + tap * NUM_GROUPS + groups
        dynamic = tl.load(dynamic_ptrs, mask=tap_mask, other=0.0)
        acc += (base.to(tl.float32) + dynamic.to(tl.float32)) * x.to(tl.float32)
    store_row(out_ptr, scales_ptr, row, NUM_GROUPS * GROUP_SIZE, offsets, mask, acc)


@jit
def _block_conv_grad_taps_kernel(
    grad_y_ptr: tl.tensor,  # [rows, width]
    x_ptr: tl.tensor,  # [rows, width]
    grad_dynamic_ptr: tl.tensor,  # [rows, taps, NUM_GROUPS]
    grad_dynamic_row_stride: tl.tensor,
    partial_grad_base_ptr: tl.tensor,  # [P, taps, width]
    num_rows: tl.tensor,
    NUM_SLOTS: tl.constexpr,  # rows in a block
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Program (t, p) of (taps, P) computes grad_k for tap t of rows p, p + P, ...

    Its sum over each group's channels is the dynamic gradient. Its sum over those rows is a part of base's gradient.
    """
    tap = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    groups, offsets, mask = _row_tile(NUM_GROUPS, GROUP_SIZE, BLOCK_G, BLOCK_C)
    grad_base = tl.zeros([BLOCK_G, BLOCK_C], tl.float32)
    partial_row = row * tl.num_programs(0) + tap
    while row < num_rows:
        grad_y = tl.load(grad_y_ptr + row * NUM_GROUPS * GROUP_SIZE + offsets, mask=mask, other=0.0)
        in_block = row % NUM_SLOTS >= tap
        tap_mask = groups < tl.where(in_block, NUM_GROUPS, 0)
        x = tl.load(x_ptr + (row - tap) * NUM_GROUPS * GROUP_SIZE + offsets, mask=mask & tap_mask, other=0.0)
        grad_tap = grad_y.to(tl.float32) * x.to(tl.float32)
        grad_base += grad_tap
        grad_dynamic = tl.sum(grad_tap, 1, keep_dims=True).to(grad_dynamic_ptr.dtype.element_ty)
        grad_dynamic_ptrs = grad_dynamic_ptr + row * grad_dynamic_row_stride + tap * NUM_GROUPS + groups
        tl.store(grad_dynamic_ptrs, grad_dynamic, mask=groups < NUM_GROUPS)
        row += tl.num_programs(1)
    tl.store(partial_grad_base_ptr + partial_row * NUM_GROUPS * GROUP_SIZE + offsets, grad_base, mask=mask)


def _tile_arguments(base: Tensor, dynamic: Tensor) -> dict[str, int]:
    """Return the launch arguments that both kernels share, for a program that holds one row."""
    num_groups = dynamic.shape[2]
    group_size = base.shape[1] // num_groups
    block_g = power_of_two(num_groups)
    block_c = power_of_two(group_size)
    return {
        "NUM_GROUPS": num_groups,
        "GROUP_SIZE": group_size,
        "BLOCK_G": block_g,
        "BLOCK_C": block_c,
        "num_warps": warps_for(block_g * block_c),
    }


def _launch_block_conv(x: Tensor, base: Tensor, dynamic: Tensor, block_size: int, fp8: bool, backward: bool) -> Rows:
    num_rows, width = x.shape
    out = empty_rows(x, width, fp8)
    _block_conv_kernel[(num_rows,)](
        x,
        base,
        dynamic,
        dynamic.stride(0),
        out.values,
        out.scales,
        BACKWARD=backward,
        NUM_TAPS=len(base),
        NUM_SLOTS=block_size,
        **_tile_arguments(base, dynamic),
    )
    return out


def convolve(rows: Tensor, base: Tensor, own: Tensor, block_size: int, fp8: bool = False) -> Rows:
    """Convolve `rows` [rows, width] within each block of `block_size` rows. `own` may have gaps between its rows."""
    if not runs_triton(rows):
        y = reference_convolve(rows.float(), base.float(), own.float(), block_size)
        return reference_rows(y, rows.dtype, fp8)
    return _launch_block_conv(rows, base, own, block_size, fp8, backward=False)


def convolve_backward(
    gradient: Tensor,
    rows: Tensor,
    base: Tensor,
    own: Tensor,
    block_size: int,
    base_gradient: Tensor,
    own_gradient: Tensor,
    fp8: bool = False,
) -> Rows:
    """Run `convolve`'s backward pass: add to `base_gradient`, fill `own_gradient`, and return the gradient of `rows`.

    `gradient` is that of the output, [rows, width].
    """
    if not runs_triton(rows):
        forward = partial(reference_convolve, block_size=block_size)
        grad_rows, grad_base, grad_dynamic = vjp(forward, (rows, base, own), gradient)
        base_gradient += grad_base
        own_gradient.copy_(grad_dynamic)
        return reference_rows(grad_rows, rows.dtype, fp8)
    num_rows = len(rows)
    num_taps, width = base.shape
    programs_per_tap = min(num_rows, MAX_PROGRAMS)
    partial_grad_base = base_gradient.new_empty(programs_per_tap, num_taps, width)
    _block_conv_grad_taps_kernel[(num_taps, programs_per_tap)](
        gradient,
        rows,
        own_gradient,
        own_gradient.stride(0),
        partial_grad_base,
        num_rows,
        NUM_SLOTS=block_size,
        **_tile_arguments(base, own),
    )
    base_gradient += partial_grad_base.sum(0)
    return _launch_block_conv(gradient, base, own, block_size, fp8, backward=True)
