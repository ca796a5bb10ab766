"""The DFlash drafter: Qwen3 layers whose blocks attend to keys made from the target's features.

T rows of context, Q rows of blocks, H hidden size, D head size. There is no batch dimension.
The context passes through no layer, so its keys and values are made once and serve any number of blocks.
This is the plain form, which decodes and which `fused` must equal.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from draftline.drafter.arch.dflash2 import Convolution, Selector
from draftline.drafter.spec import AttentionPattern, DrafterSpec
from draftline.kernels.block_attention import Attend
from draftline.kernels.linear import matmul
from draftline.kernels.rope import Rotation
from draftline.kernels.rows import Rows
from draftline.kernels.swiglu import reference_swiglu


class KeysValues(NamedTuple):
    keys: Tensor  # [rows, key heads, D], normed and rotated
    values: Tensor  # [rows, key heads, D]


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        hidden, bias = spec.hidden_size, spec.attention_bias
        self.spec = spec
        self.attention_norm = nn.RMSNorm(hidden, spec.norm_eps)
        self.qkv = nn.Linear(hidden, sum(spec.qkv_sizes), bias)
        self.query_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)
        self.key_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)
        self.output = nn.Linear(spec.qkv_sizes[0], hidden, bias)
        self.mlp_norm = nn.RMSNorm(hidden, spec.norm_eps)
        self.gate_up = nn.Linear(hidden, 2 * spec.intermediate_size, bias=False)
        self.down = nn.Linear(spec.intermediate_size, hidden, bias=False)
        self.attention_conv, self.mlp_conv = (
            Convolution(hidden, spec.dflash2) if spec.dflash2 else None for _ in range(2)
        )

    def keys_values(self, rows: Tensor, rotation: Rotation) -> KeysValues:
        """Of the context, which has no queries."""
        spec, skipped = self.spec, self.spec.qkv_sizes[0]
        projected = F.linear(rows, self.qkv.weight[skipped:], self.qkv.bias[skipped:] if spec.attention_bias else None)
        keys, values = projected.unflatten(1, (2, -1, spec.head_dim)).unbind(1)
        return KeysValues(rotation.apply(self.key_norm(keys)), values)

    def forward(
        self, hidden: Tensor, rotation: Rotation, context: KeysValues, attend: Attend, block_size: int
    ) -> Tensor:
        def attention(normed: Tensor) -> Tensor:
            queries, keys, values = split_heads(self.qkv(normed), self.spec)
            queries, keys = rotation.apply(self.query_norm(queries)), rotation.apply(self.key_norm(keys))
            mixed = attend(queries, torch.cat([context.keys, keys]), torch.cat([context.values, values]))
            return self.output(mixed.flatten(1))

        def mlp(normed: Tensor) -> Tensor:
            return self.down(reference_swiglu(self.gate_up(normed)))

        for norm, sublayer, conv in (
            (self.attention_norm, attention, self.attention_conv),
            (self.mlp_norm, mlp, self.mlp_conv),
        ):
            normed = norm(hidden)
            if conv is None:
                hidden = hidden + sublayer(normed)
            else:
                taps = conv.taps(normed)
                hidden = hidden + conv(sublayer(conv(normed, 0, taps, block_size)), 1, taps, block_size)
        return hidden


def split_heads(qkv: Tensor, spec: DrafterSpec) -> list[Tensor]:
    """Views [rows, heads, D] of the queries, the keys and the values."""
    return [part.unflatten(1, (-1, spec.head_dim)) for part in qkv.split(list(spec.qkv_sizes), 1)]


class Drafter(nn.Module):
    frequencies: Tensor

    def __init__(self, spec: DrafterSpec, device: torch.device, dtype: torch.dtype) -> None:
        """The weights are left unset, for `start_values` or a file to fill."""
        super().__init__()
        self.spec = spec
        with torch.device("meta"):
            self.fc = nn.Linear(spec.feature_size, spec.hidden_size, bias=False)
            self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
            self.layers: Sequence[Layer] = nn.ModuleList(Layer(spec) for _ in spec.patterns)  # type: ignore[assignment]
            self.norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
            self.candidate_selector = (
                Selector(spec.hidden_size, spec.vocab_size, spec.dflash2) if spec.dflash2 else None
            )
        self.to(dtype).to_empty(device=device)
        rope = {"rope_type": "default", "rope_theta": spec.rope_theta, **spec.rope_scaling}
        rotary = Qwen3RotaryEmbedding(
            Qwen3Config(head_dim=spec.head_dim, max_position_embeddings=spec.max_positions, rope_parameters=rope)
        )
        self.frequencies, self.rotation_scale = rotary.inv_freq.to(device), rotary.attention_scaling

    def rotation(self, positions: Tensor) -> Rotation:
        return Rotation.at(positions, self.frequencies, self.rotation_scale)

    def context(self, features: Tensor, positions: Tensor) -> list[KeysValues]:
        """Each layer's keys and values for features [T, taps · H] at positions [T]."""
        rows, rotation = self.hidden_norm(self.fc(features)), self.rotation(positions)
        return [layer.keys_values(rows, rotation) for layer in self.layers]

    def embed(self, anchors: Tensor, mask: Tensor, block_size: int) -> Tensor:
        """[Q, H] from rows of the target's embedding: each anchor's [A, H], followed by the mask token's [H]."""
        blocks = torch.cat([anchors[:, None], mask.expand(len(anchors), block_size - 1, -1)], 1)
        return blocks.flatten(0, 1) * self.spec.embedding_scale

    def forward(
        self,
        hidden: Tensor,
        positions: Tensor,
        context: Sequence[KeysValues],
        attends: Mapping[AttentionPattern, Attend],
        run_layer: Callable[..., Tensor] = Layer.forward,
    ) -> Tensor:
        """Embedded blocks [Q, H] at positions [blocks, size], to the rows [Q, H] that the target's head reads."""
        rotation = self.rotation(positions.flatten())
        for layer, keys_values, pattern in zip(self.layers, context, self.spec.patterns, strict=True):
            hidden = run_layer(layer, hidden, rotation, keys_values, attends[pattern], positions.shape[1])
        return self.norm(hidden)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        logits = matmul(Rows(hidden), Rows(head), head.dtype) * self.spec.logit_scale
        cap = self.spec.logit_cap
        return torch.tanh(logits / cap) * cap if cap else logits
