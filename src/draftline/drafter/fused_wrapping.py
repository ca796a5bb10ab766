"""What surrounds a sublayer in the fused step: nothing in DFlash, and two convolutions in DFlash2.

An instance serves one sublayer on one pass. Its methods are called in their order here.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftline.drafter.arch.dflash2 import Convolution
from draftline.kernels.convolution import convolve, convolve_backward
from draftline.kernels.linear import add_matmul
from draftline.kernels.rows import Rows


class Wrapping:
    def enter(self, normed: Rows) -> Rows:
        """From the normed stream to the sublayer's input."""
        return normed

    def leave(self, output: Tensor) -> Tensor:
        """From the sublayer's output to what is added to the stream."""
        return output

    def leave_backward(self, gradient: Rows) -> Rows:
        return gradient

    def enter_backward(self, gradient: Tensor) -> Tensor:
        return gradient


class Convolved(Wrapping):
    """With `fp8`, it quantises the rows that it hands to the sublayer's products. Those that it is given never are."""

    def __init__(self, module: Convolution, gradients: Mapping[Tensor, Tensor], block_size: int, fp8: bool) -> None:
        """`gradients` are by parameter."""
        self.module, self.gradients, self.block_size, self.fp8 = module, gradients, block_size, fp8

    def enter(self, normed: Rows) -> Rows:
        self._normed, self._taps = normed.values, self.module.taps(normed.values)
        return convolve(self._normed, self.module.base_kernel[0], self._taps[:, 0], self.block_size, self.fp8)

    def leave(self, output: Tensor) -> Tensor:
        self._output = output
        return convolve(output, self.module.base_kernel[1], self._taps[:, 1], self.block_size).values

    def leave_backward(self, gradient: Rows) -> Rows:
        self._grad_taps = torch.empty_like(self._taps)
        return self._backward(1, gradient.values, self._output, self.fp8)

    def enter_backward(self, gradient: Tensor) -> Tensor:
        grad_normed = self._backward(0, gradient, self._normed, fp8=False).values
        grad_taps, projection = self._grad_taps.flatten(1), self.module.kernel_projection.weight
        add_matmul(self.gradients[projection], grad_taps.T, self._normed)
        return grad_normed.addmm_(grad_taps, projection)

    def _backward(self, side: int, gradient: Tensor, rows: Tensor, fp8: bool) -> Rows:
        base, taps = self.module.base_kernel, self._taps[:, side]
        grad_base, grad_taps = self.gradients[base][side], self._grad_taps[:, side]
        return convolve_backward(gradient, rows, base[side], taps, self.block_size, grad_base, grad_taps, fp8)
