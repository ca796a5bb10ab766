"""Decoder layers of Llama, Qwen3 and Qwen3.5 over fused kernels, for packed documents. Forward only.

Each is built from the transformers module that it replaces, and keeps nothing of it but the numbers.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.kernels.backend import runs_triton
from draftline.kernels.block_attention import Attend, Spans
from draftline.kernels.delta import Bounds, convolve, delta_rule
from draftline.kernels.gates import gated
from draftline.kernels.linear import matmul
from draftline.kernels.norm import add_norm
from draftline.kernels.rope import Rotation, norm_rope
from draftline.kernels.rows import Rows, quantise
from draftline.kernels.span_attention import SpanAttention
from draftline.kernels.swiglu import swiglu


class Packing(NamedTuple):
    """What layers need to know of the documents in their rows."""

    positions: Tensor
    rotation: Rotation
    attend: Attend
    bounds: Bounds | None  # None in a CUDA graph, where only `positions` changes from batch to batch


def causal_attention(positions: Tensor, bounds: Bounds | None) -> Attend:
    """Each row sees its own document, up to itself."""
    if runs_triton(positions):
        rows = torch.arange(len(positions), dtype=torch.int32, device=positions.device)[:, None]
        return SpanAttention(Spans(rows - positions.int()[:, None], rows + 1, rows * 0, rows * 0), len(rows))

    def attend(*inputs: Tensor) -> Tensor:
        assert bounds is not None
        mixed = torch.empty_like(inputs[0])
        for start, end in pairwise(bounds.host.tolist()):
            query, key, value = (rows[start:end].transpose(0, 1)[None] for rows in inputs)
            own = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            mixed[start:end] = own[0].transpose(0, 1)
        return mixed

    return attend


def _matrix(fp8: bool, *modules: nn.Module) -> Rows:
    return quantise(torch.cat([module.get_parameter("weight").detach() for module in modules]), fp8)


def _norm_weight(module: nn.Module | None, config: Any) -> Tensor | None:
    """Qwen3.5 stores what is added to 1."""
    if module is None:
        return None
    return module.get_parameter("weight").detach().float() + config.model_type.startswith("qwen3_5")


class _Attention:
    def __init__(self, module: Any, config: Any, fp8: bool) -> None:
        self.fp8, self.eps, self.head_dim, self.num_heads = (
            fp8,
            config.rms_norm_eps,
            module.head_dim,
            config.num_attention_heads,
        )
        self.sizes = [projection.out_features for projection in (module.q_proj, module.k_proj, module.v_proj)]
        self.qkv, self.output = _matrix(fp8, module.q_proj, module.k_proj, module.v_proj), _matrix(fp8, module.o_proj)
        self.query_norm, self.key_norm = (
            _norm_weight(getattr(module, name, None), config) for name in ("q_norm", "k_norm")
        )

    def __call__(self, hidden: Tensor, normed: Rows, packing: Packing) -> Tensor:
        queries, keys, values = matmul(normed, self.qkv, hidden.dtype).split(self.sizes, 1)
        keys, values = (part.unflatten(1, (-1, self.head_dim)) for part in (keys, values))
        queries, *gates = queries.unflatten(1, (self.num_heads, -1, self.head_dim)).unbind(2)  # Qwen3.5 has gates
        queries = norm_rope(queries, self.query_norm, self.eps, packing.rotation)
        mixed = packing.attend(queries, norm_rope(keys, self.key_norm, self.eps, packing.rotation), values)
        rows = gated(mixed, gates[0], None, self.eps, self.fp8) if gates else quantise(mixed.flatten(1), self.fp8)
        return matmul(rows, self.output, hidden.dtype)


class _DeltaNet:
    def __init__(self, module: Any, input_norm: Tensor, config: Any, fp8: bool) -> None:
        self.fp8, self.eps, self.input_norm = fp8, config.rms_norm_eps, input_norm
        keys, values = (module.num_k_heads, module.head_k_dim), (module.num_v_heads, module.head_v_dim)
        self.shapes, self.sizes = (keys, keys, values, values), [module.key_dim] * 2 + [module.value_dim] * 2
        self.qkvz, self.output = _matrix(fp8, module.in_proj_qkv, module.in_proj_z), _matrix(fp8, module.out_proj)
        # A decay acts over thousands of tokens, so its small projection is never quantised.
        self.gates = _matrix(False, module.in_proj_b, module.in_proj_a)
        taps = module.conv1d.weight.detach()[:, 0].T.contiguous().split(self.sizes[:3], 1)
        self.taps = [part.unflatten(1, shape) for part, shape in zip(taps, self.shapes, strict=False)]
        self.rates, self.decay_bias = -module.A_log.detach().float().exp(), module.dt_bias.detach().float()
        self.output_norm = module.norm.weight.detach()

    def __call__(self, hidden: Tensor, normed: Rows, packing: Packing) -> Tensor:
        assert packing.bounds is not None
        projected = matmul(normed, self.qkvz, hidden.dtype).split(self.sizes, 1)
        *raw, output_gates = (part.unflatten(1, shape) for part, shape in zip(projected, self.shapes, strict=True))
        query, key, value = (
            convolve(heads, taps, packing.positions, unit)
            for heads, taps, unit in zip(raw, self.taps, (True, True, False), strict=True)
        )
        plain = add_norm(hidden, None, self.input_norm, self.eps)[1] if self.fp8 else normed
        beta, decay = matmul(plain, self.gates, hidden.dtype).chunk(2, 1)
        decay = self.rates * F.softplus(decay + self.decay_bias)
        mixed = delta_rule(query, key, value, decay, beta.sigmoid(), packing.bounds)
        return matmul(gated(mixed, output_gates, self.output_norm, self.eps, self.fp8), self.output, hidden.dtype)


class FusedLayer:
    def __init__(self, module: Any, config: Any, fp8: bool) -> None:
        self.fp8, self.eps = fp8, config.rms_norm_eps
        input_norm, mlp_norm = (
            _norm_weight(norm, config) for norm in (module.input_layernorm, module.post_attention_layernorm)
        )
        assert input_norm is not None and mlp_norm is not None
        self.input_norm, self.mlp_norm = input_norm, mlp_norm
        self.is_recurrent = hasattr(module, "linear_attn")
        self.mixer = (
            _DeltaNet(module.linear_attn, input_norm, config, fp8)
            if self.is_recurrent
            else _Attention(module.self_attn, config, fp8)
        )
        self.gate_up, self.down = (
            _matrix(fp8, module.mlp.gate_proj, module.mlp.up_proj),
            _matrix(fp8, module.mlp.down_proj),
        )

    def __call__(
        self, hidden: Tensor, update: Tensor | None, packing: Packing, tap: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The input is hidden + update, which goes to `tap` if that is given. The output is the result's sum."""
        hidden, normed = add_norm(hidden, update, self.input_norm, self.eps, self.fp8, out=tap)
        hidden, normed = add_norm(hidden, self.mixer(hidden, normed, packing), self.mlp_norm, self.eps, self.fp8)
        activated = swiglu(matmul(normed, self.gate_up, hidden.dtype), self.fp8)
        return hidden, matmul(activated, self.down, hidden.dtype)
