"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), the linear attention of Qwen3.5.

Queries, keys and values are projected from a token's input x and pass a short causal convolution. Then for each head,
with a state S [key dim, value dim] that starts at zero in every document:

    g = -exp(A_log) · softplus(W_a x + dt_bias)        β = sigmoid(W_b x)
    S ← exp(g) S;   S ← S + β k (v - Sᵀk)ᵀ
    output = RMSNorm(Sᵀq / √(key dim)) · SiLU(W_z x)
"""

from typing import Any

from torch import Tensor

from draftline.kernels.delta import convolve, delta_rule
from draftline.kernels.delta_gates import GateWeights, delta_gates
from draftline.kernels.gates import gated
from draftline.kernels.linear import matmul
from draftline.kernels.rows import Rows
from draftline.target.fast.parts import LayerSettings, Packing, stack_weights


class GatedDeltaNet:
    """The token mixer of a `linear_attention` layer."""

    needs_bounds = True

    def __init__(self, module: Any, input_norm: Tensor, settings: LayerSettings) -> None:
        """`input_norm` is the weight of the layer's norm before this mixer."""
        self.fp8 = settings.fp8
        self.eps = settings.eps
        self.key_shape = (module.num_k_heads, module.head_k_dim)
        self.value_shape = (module.num_v_heads, module.head_v_dim)
        self.widths = [module.key_dim, module.key_dim, module.value_dim, module.value_dim]  # of q, k, v and z
        self.qkvz = stack_weights(module.in_proj_qkv, module.in_proj_z, fp8=settings.fp8)
        self.output = stack_weights(module.out_proj, fp8=settings.fp8)
        # A decay acts over thousands of tokens, so its small projection is never quantised.
        self.gate_weights = GateWeights(
            norm=input_norm,
            projection=stack_weights(module.in_proj_b, module.in_proj_a, fp8=False).values,
            decay_rates=-module.A_log.detach().float().exp(),
            decay_bias=module.dt_bias.detach().float(),
        )
        self.output_norm = module.norm.weight.detach()

        filters = module.conv1d.weight.detach()[:, 0].T.contiguous()  # [filter length, channels]
        query_filter, key_filter, value_filter = filters.split(self.widths[:3], 1)
        self.query_filter = query_filter.unflatten(1, self.key_shape)
        self.key_filter = key_filter.unflatten(1, self.key_shape)
        self.value_filter = value_filter.unflatten(1, self.value_shape)

    def __call__(self, hidden: Tensor, normed: Rows, packing: Packing) -> Tensor:
        assert packing.bounds is not None
        query, key, value, output_gate = matmul(normed, self.qkvz, hidden.dtype).split(self.widths, 1)
        output_gate = output_gate.unflatten(1, self.value_shape)
        # Each becomes [rows, heads, head dim]. The last argument scales queries and keys to unit length.
        query = convolve(query.unflatten(1, self.key_shape), self.query_filter, packing.positions, True)
        key = convolve(key.unflatten(1, self.key_shape), self.key_filter, packing.positions, True)
        value = convolve(value.unflatten(1, self.value_shape), self.value_filter, packing.positions, False)

        decay, beta = delta_gates(hidden, self.gate_weights, self.eps)
        mixed = delta_rule(query, key, value, decay, beta, packing.bounds)
        rows = gated(mixed, output_gate, self.output_norm, self.eps, self.fp8)
        return matmul(rows, self.output, hidden.dtype)
