"""A sparse mixture of SwiGLU experts, with Qwen3.5's shared expert and its gate.

p = softmax(W_router x), cut to its top k and usually renormalised
y = Σ_e p_e · expert_e(x)  +  sigmoid(w_shared · x) · shared_expert(x)
"""

from typing import Any

import torch
from torch import Tensor

from draftline.kernels.grouped_matmul import grouped_down, grouped_gate_up, interleave_gate_up
from draftline.kernels.linear import matmul
from draftline.kernels.routing import choose_experts, combine, group_by_expert
from draftline.kernels.rows import Rows, quantise
from draftline.target.fast.mlp import DenseMlp
from draftline.target.fast.parts import LayerSettings, stack_weights


class Experts:
    """The feed-forward part of a layer with routed experts."""

    fp8 = False  # the router needs unquantised rows, as in engines: rounding them would change many tokens' experts

    def __init__(self, module: Any, settings: LayerSettings) -> None:
        self.experts_in_fp8 = settings.fp8
        self.router = stack_weights(module.gate, fp8=False)  # [experts, hidden]
        self.top_k = module.gate.top_k
        self.renormalises = getattr(module.gate, "norm_topk_prob", True)
        _, self.hidden_size, self.width = module.experts.down_proj.shape
        self.gate_up = quantise(interleave_gate_up(module.experts.gate_up_proj.detach()), settings.fp8)
        self.down = quantise(module.experts.down_proj.detach().flatten(0, 1), settings.fp8)
        self.num_active_weights = self.top_k * 3 * self.width * self.hidden_size

        self.shared_expert: DenseMlp | None = None
        if hasattr(module, "shared_expert"):
            self.shared_expert = DenseMlp(module.shared_expert, settings)
            self.shared_gate = stack_weights(module.shared_expert_gate, fp8=False)  # [1, hidden]
            self.num_active_weights += self.shared_expert.num_active_weights

    def __call__(self, normed: Rows, dtype: torch.dtype) -> Tensor:
        logits = matmul(normed, self.router, dtype)
        routing = group_by_expert(choose_experts(logits, self.top_k, self.renormalises))
        inputs = quantise(normed.values, self.experts_in_fp8)
        activated = quantise(grouped_gate_up(inputs, self.gate_up, self.width, routing, dtype), self.experts_in_fp8)
        routed = grouped_down(activated, self.down, self.hidden_size, routing, dtype)
        del activated
        if self.shared_expert is None:
            return combine(routed, routing)
        return combine(routed, routing, self.shared_expert(inputs, dtype), matmul(normed, self.shared_gate, dtype))
