"""The DFlash backbone: Qwen3 layers whose blocks attend to keys made from the target's features.

T rows of context, Q rows of blocks, H hidden size, D head size, V vocab size. There is no batch dimension.
The context passes through no layer, so its keys and values are made once and serve any number of blocks.
This is the reference form, which decodes and which `fused` must equal.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from draftline.drafter.arch.wrapping import SublayerWrapper
from draftline.drafter.spec import AttentionPattern, DrafterSpec
from draftline.kernels.block_attention import Attend
from draftline.kernels.linear import matmul
from draftline.kernels.rope import Rotation
from draftline.kernels.rows import Rows
from draftline.kernels.swiglu import reference_swiglu


class KeysValues(NamedTuple):
    """What one layer attends to."""

    keys: Tensor  # [rows, key heads, D], normed and rotated
    values: Tensor  # [rows, key heads, D]


class Layer(nn.Module):
    """A pre-norm Qwen3 layer, whose queries come from the blocks, and whose keys also from the context."""

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec = spec
        self.attention_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.qkv = nn.Linear(spec.hidden_size, sum(spec.qkv_sizes), spec.attention_bias)
        self.query_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)
        self.key_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)
        self.output = nn.Linear(spec.query_size, spec.hidden_size, spec.attention_bias)
        self.mlp_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.gate_up = nn.Linear(spec.hidden_size, 2 * spec.intermediate_size, bias=False)
        self.down = nn.Linear(spec.intermediate_size, spec.hidden_size, bias=False)
        # The architecture's wrappers, or None. Checkpoints and engines know them by these names.
        self.attention_conv = spec.architecture.make_wrapper(spec)
        self.mlp_conv = spec.architecture.make_wrapper(spec)

    def keys_values(self, rows: Tensor, rotation: Rotation) -> KeysValues:
        """The keys and values of context rows [T, H], which have no queries."""
        spec = self.spec
        bias = None
        if spec.attention_bias:
            bias = self.qkv.bias[spec.query_size :]
        projected = F.linear(rows, self.qkv.weight[spec.query_size :], bias)
        keys, values = projected.unflatten(1, (2, -1, spec.head_dim)).unbind(1)
        return KeysValues(rotation.apply(self.key_norm(keys)), values)

    def forward(
        self, hidden: Tensor, rotation: Rotation, context: KeysValues, attend: Attend, block_size: int
    ) -> Tensor:
        """From the residual stream [Q, H] before the layer to that after it."""
        attention = partial(self._attention, rotation=rotation, context=context, attend=attend)
        hidden = hidden + _wrapped(self.attention_conv, attention, self.attention_norm(hidden), block_size)
        return hidden + _wrapped(self.mlp_conv, self._mlp, self.mlp_norm(hidden), block_size)

    def _attention(self, normed: Tensor, rotation: Rotation, context: KeysValues, attend: Attend) -> Tensor:
        queries, keys, values = split_heads(self.qkv(normed), self.spec)
        queries = rotation.apply(self.query_norm(queries))
        keys = rotation.apply(self.key_norm(keys))
        attended = attend(queries, torch.cat([context.keys, keys]), torch.cat([context.values, values]))
        return self.output(attended.flatten(1))

    def _mlp(self, normed: Tensor) -> Tensor:
        return self.down(reference_swiglu(self.gate_up(normed)))


def _wrapped(
    wrapper: SublayerWrapper | None, sublayer: Callable[[Tensor], Tensor], normed: Tensor, block_size: int
) -> Tensor:
    if wrapper is None:
        return sublayer(normed)
    return wrapper(normed, sublayer, block_size)


def split_heads(qkv: Tensor, spec: DrafterSpec) -> list[Tensor]:
    """Views [rows, heads, D] of the queries, the keys and the values in `qkv` [rows, their three widths]."""
    return [part.unflatten(1, (-1, spec.head_dim)) for part in qkv.split(list(spec.qkv_sizes), 1)]


class Drafter(nn.Module):
    """The backbone with its architecture's modules. It borrows the target's embedding and head, and holds neither."""

    def __init__(self, spec: DrafterSpec, device: torch.device, dtype: torch.dtype) -> None:
        """The weights are left unset, for `initial_weights` or a file to fill."""
        super().__init__()
        self.spec = spec
        with torch.device("meta"):
            self.fc = nn.Linear(spec.feature_size, spec.hidden_size, bias=False)
            self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
            self.layers: Sequence[Layer] = nn.ModuleList(Layer(spec) for _ in spec.patterns)  # type: ignore[assignment]
            self.norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
            self.output_modules = spec.architecture.make_output_modules(spec)
        for name, module in self.output_modules.items():
            self.add_module(name, module)  # at the top level, where engines look for their weights
        self.to(dtype).to_empty(device=device)

        rope = {"rope_type": "default", "rope_theta": spec.rope_theta, **spec.rope_scaling}
        config = Qwen3Config(head_dim=spec.head_dim, max_position_embeddings=spec.max_positions, rope_parameters=rope)
        rotary = Qwen3RotaryEmbedding(config)
        self.frequencies: Tensor = rotary.inv_freq.to(device)
        self.rotation_scale: float = rotary.attention_scaling

    def rotation(self, positions: Tensor) -> Rotation:
        """RoPE at `positions` [rows]."""
        return Rotation.at(positions, self.frequencies, self.rotation_scale)

    def context_rows(self, features: Tensor) -> Tensor:
        """The context [T, H] that every layer sees, for features [T, taps · H]."""
        return self.hidden_norm(self.fc(features))

    def context(self, features: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for features [T, taps · H] at positions [T]."""
        rows = self.context_rows(features)
        rotation = self.rotation(positions)
        return [layer.keys_values(rows, rotation) for layer in self.layers]

    def embed(self, anchors: Tensor, mask: Tensor, block_size: int) -> Tensor:
        """The blocks' input [Q, H]: each anchor's embedding [A, H], followed by copies of the mask token's [H]."""
        masks = mask.expand(len(anchors), block_size - 1, -1)
        blocks = torch.cat([anchors[:, None], masks], 1)
        return blocks.flatten(0, 1) * self.spec.embedding_scale

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        context: Sequence[KeysValues],
        attends: Mapping[AttentionPattern, Attend],
        run_layer: Callable[..., Tensor] = Layer.forward,
    ) -> Tensor:
        """From embedded blocks [Q, H] at positions [blocks, block size] to the rows [Q, H] that the head reads."""
        block_size = positions.shape[1]
        rotation = self.rotation(positions.flatten())
        for layer, keys_values, pattern in zip(self.layers, context, self.spec.patterns, strict=True):
            hidden = run_layer(layer, hidden, rotation, keys_values, attends[pattern], block_size)
        return self.norm(hidden)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        """[rows, V] from the drafter's output [rows, H] and the target's head [V, H]."""
        logits = matmul(Rows(hidden), Rows(head), head.dtype) * self.spec.logit_scale
        cap = self.spec.logit_cap
        if cap:
            return torch.tanh(logits / cap) * cap
        return logits
