"""The fused kernels applied to a drafter's modules. Each backward function adds to its module's weight gradient.

H hidden size, D head size. `Rows` are the operands of matmuls, which in FP8 carry their scales.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from draftline.kernels.linear import linear_backward, matmul
from draftline.kernels.norm import add_norm, norm_backward
from draftline.kernels.rope import Rotation, norm_rope, norm_rope_backward
from draftline.kernels.rows import Rows, quantise


class Stream(NamedTuple):
    """The residual stream [rows, H], with the last sublayer's output not yet added: the next norm does that."""

    hidden: Tensor
    update: Tensor | None = None


class StreamGradient(NamedTuple):
    """The gradient of the residual stream [rows, H], in the two forms that the sublayer before it needs."""

    residual: Tensor  # to pass along the skip connection
    rows: Rows  # for the sublayer's last matmul


class FusedOps:
    """Holds the operands of the linear layers' weights, and the fp32 sums of all weight gradients."""

    def __init__(self, gradients: Mapping[Tensor, Tensor], norm_eps: float, dtype: torch.dtype) -> None:
        """`gradients` are by parameter."""
        self.gradients = gradients
        self.norm_eps = norm_eps
        self.dtype = dtype
        self._matrices: dict[nn.Linear, Rows] = {}

    def add_linear(self, module: nn.Linear, fp8: bool) -> None:
        """Prepare a module for `linear`. In FP8 that keeps a quantised copy of its weight."""
        self._matrices[module] = quantise(module.weight.detach(), fp8)

    def weights_changed(self) -> None:
        """Quantise the weights again, in place, since a CUDA graph holds the copies' addresses."""
        for module, matrix in self._matrices.items():
            quantise(module.weight.detach(), matrix.scales is not None, out=matrix)

    def linear(self, module: nn.Linear, inputs: Rows) -> Tensor:
        return matmul(inputs, self._matrices[module], self.dtype)

    def linear_backward(self, module: nn.Linear, grad_output: Rows, inputs: Rows) -> Tensor:
        """Return the gradient of `inputs`."""
        grad_weight = self.gradients[module.weight]
        return linear_backward(grad_output, inputs, self._matrices[module], grad_weight, self.dtype)

    def norm(self, module: nn.RMSNorm, stream: Stream, fp8: bool) -> tuple[Tensor, Rows]:
        """Return the stream with its update added, and that sum normed."""
        return add_norm(stream.hidden, stream.update, module.weight, self.norm_eps, fp8)

    def norm_backward(
        self, module: nn.RMSNorm, grad_normed: Tensor, hidden: Tensor, grad_residual: Tensor | None, fp8: bool
    ) -> StreamGradient:
        """Return the gradient of `hidden`: what comes through the norm, plus `grad_residual`, which went around it."""
        grad_weight = self.gradients[module.weight]
        both_forms = norm_backward(grad_normed, hidden, module.weight, self.norm_eps, grad_weight, grad_residual, fp8)
        return StreamGradient(*both_forms)

    def norm_rope(self, module: nn.RMSNorm, heads: Tensor, rotation: Rotation, out: Tensor | None = None) -> Tensor:
        """Norm and rotate each of `heads` [rows, heads, D]."""
        return norm_rope(heads, module.weight, self.norm_eps, rotation, out)

    def norm_rope_backward(
        self, module: nn.RMSNorm, grad_rotated: Tensor, heads: Tensor, rotation: Rotation, out: Tensor
    ) -> None:
        """Write the gradient of `heads` into `out`."""
        grad_weight = self.gradients[module.weight]
        norm_rope_backward(grad_rotated, heads, module.weight, self.norm_eps, rotation, grad_weight, out)
