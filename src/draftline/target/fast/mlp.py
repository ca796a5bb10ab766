"""The dense SwiGLU MLP: W_down (SiLU(W_gate x) · W_up x)."""

from typing import Any

import torch
from torch import Tensor

from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows
from draftline.kernels.swiglu import swiglu
from draftline.kernels.swiglu_matmul import fuses_swiglu, swiglu_matmul
from draftline.target.fast.parts import LayerSettings, stack_weights


class DenseMlp:
    """The feed-forward part of a layer without experts."""

    def __init__(self, module: Any, settings: LayerSettings) -> None:
        self.fp8 = settings.fp8
        self.gate_up = stack_weights(module.gate_proj, module.up_proj, fp8=settings.fp8)
        self.down = stack_weights(module.down_proj, fp8=settings.fp8)
        self.num_active_weights = self.gate_up.values.numel() + self.down.values.numel()

    def __call__(self, normed: Rows, dtype: torch.dtype) -> Tensor:
        if fuses_swiglu(self.gate_up):
            activated = swiglu_matmul(normed, self.gate_up)
        else:
            # The first matmul's result is the layer's largest tensor. Left unnamed, it is freed before the second.
            activated = swiglu(matmul(normed, self.gate_up, dtype), self.fp8)
        return matmul(activated, self.down, dtype)
