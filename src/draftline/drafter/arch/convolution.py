"""Short causal convolutions along a block, before and after a sublayer, for any architecture that wants them.

With u the sublayer's normed input, d = kernel_projection(u) is viewed as (side, tap, group). Side s maps x to

    y[j, c] = Σ_t (base[s, t, c] + d[j, s, t, c // group size]) · x[j - t, c]

for slot j and channel c, with zeros before the anchor. Side 0 acts on u, and side 1 on the sublayer's output.
Q rows of blocks, H hidden size.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from draftline.drafter.arch.protocol import BatchWork, ExtraCost
from draftline.drafter.arch.wrapping import FusedWrapping, SublayerWrapper
from draftline.kernels.convolution import convolve, convolve_backward, reference_convolve
from draftline.kernels.linear import add_matmul
from draftline.kernels.rows import Rows

_BEFORE = 0
_AFTER = 1
_NUM_SIDES = 2

GGUF_NAMES = {
    "layers.{layer}.attention_conv.base_kernel": "blk.{layer}.attn_conv_base",
    "layers.{layer}.attention_conv.kernel_projection": "blk.{layer}.attn_conv_proj",
    "layers.{layer}.mlp_conv.base_kernel": "blk.{layer}.ffn_conv_base",
    "layers.{layer}.mlp_conv.kernel_projection": "blk.{layer}.ffn_conv_proj",
}

# For the forecast. Each is for one layer, which has two wrappers and so four convolutions.
_CONVOLUTIONS_PER_LAYER = 4
_ROWS_MOVED = 40  # rows of H read or written for each slot, forward and backward
_LAUNCHES_PER_LAYER = 26
ROWS_KEPT = 5  # rows of H kept for each slot: the convolutions' inputs and their taps


class Convolution(SublayerWrapper):
    """The two convolutions around one sublayer, whose taps depend on the sublayer's input."""

    def __init__(self, hidden_size: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.base_kernel = nn.Parameter(torch.empty(_NUM_SIDES, kernel_size, hidden_size))
        num_groups = hidden_size // group_size
        self.kernel_projection = nn.Linear(hidden_size, _NUM_SIDES * kernel_size * num_groups, bias=False)

    def taps(self, normed: Tensor) -> Tensor:
        """What each row of `normed` [Q, H] adds to the base kernels: [Q, sides, kernel size, groups]."""
        return self.kernel_projection(normed).unflatten(1, (_NUM_SIDES, self.kernel_size, -1))

    def forward(self, normed: Tensor, sublayer: Callable[[Tensor], Tensor], block_size: int) -> Tensor:
        taps = self.taps(normed)
        convolved = reference_convolve(normed, self.base_kernel[_BEFORE], taps[:, _BEFORE], block_size)
        output = sublayer(convolved)
        return reference_convolve(output, self.base_kernel[_AFTER], taps[:, _AFTER], block_size)

    def fused(self, gradients: Mapping[Tensor, Tensor], block_size: int, fp8: bool) -> FusedWrapping:
        return _FusedConvolution(self, gradients, block_size, fp8)


class _FusedConvolution(FusedWrapping):
    """A `Convolution` on one pass of the fused step."""

    def __init__(self, module: Convolution, gradients: Mapping[Tensor, Tensor], block_size: int, fp8: bool) -> None:
        self.module = module
        self.gradients = gradients
        self.block_size = block_size
        self.fp8 = fp8

    def enter(self, normed: Rows) -> Rows:
        self._normed = normed.values
        self._taps = self.module.taps(normed.values)
        return self._forward(_BEFORE, self._normed, self.fp8)

    def leave(self, output: Tensor) -> Tensor:
        self._output = output
        return self._forward(_AFTER, output, fp8=False).values

    def leave_backward(self, grad_update: Rows) -> Rows:
        self._grad_taps = torch.empty_like(self._taps)
        return self._backward(_AFTER, grad_update.values, self._output, self.fp8)

    def enter_backward(self, grad_input: Tensor) -> Tensor:
        grad_normed = self._backward(_BEFORE, grad_input, self._normed, fp8=False).values
        grad_taps = self._grad_taps.flatten(1)
        projection = self.module.kernel_projection.weight
        add_matmul(self.gradients[projection], grad_taps.T, self._normed)
        return grad_normed.addmm_(grad_taps, projection)

    def _forward(self, side: int, rows: Tensor, fp8: bool) -> Rows:
        return convolve(rows, self.module.base_kernel[side], self._taps[:, side], self.block_size, fp8)

    def _backward(self, side: int, grad_output: Tensor, rows: Tensor, fp8: bool) -> Rows:
        """Return the gradient of `rows`, add to that of the base kernel, and fill in that of this side's taps."""
        base = self.module.base_kernel
        taps = self._taps[:, side]
        grad_base = self.gradients[base][side]
        grad_taps = self._grad_taps[:, side]
        return convolve_backward(grad_output, rows, base[side], taps, self.block_size, grad_base, grad_taps, fp8)


def initial_weight(name: str, shape: torch.Size) -> Tensor | None:
    """The values that make a convolution the identity, or None if `name` is no parameter of one."""
    if name.endswith("base_kernel"):
        kernel = torch.zeros(shape)
        kernel[:, 0] = 1
        return kernel
    if name.endswith("kernel_projection.weight"):
        return torch.zeros(shape)
    return None


def cost(hidden_size: int, kernel_size: int, group_size: int, work: BatchWork) -> ExtraCost:
    """What convolutions around every sublayer add to a batch."""
    num_taps = _CONVOLUTIONS_PER_LAYER * kernel_size * hidden_size // group_size
    return ExtraCost(
        flops=6 * work.num_slots * hidden_size * work.layer_runs * num_taps,
        elements=work.num_slots * work.layer_runs * _ROWS_MOVED * hidden_size,
        num_launches=work.num_passes * work.layer_runs * _LAUNCHES_PER_LAYER,
    )
