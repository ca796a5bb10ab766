"""One drafter layer's forward and backward passes, written out over fused kernels.

A blocks, B block size, N drafts in a block, T rows of context, H hidden size, D head size. Tensors have a row for each
slot, A·B in all, except where a layer skips work:

- The first layer's input is A anchors and many copies of the mask token. It projects those A + 1 distinct rows only.
- After the last layer's attention nothing reads the slots that predict nothing, so A·N rows go on.

A wrapper around the sublayers may mix neighbouring slots, which rules out both.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from draftline.drafter.arch.wrapping import FusedWrapping, SublayerWrapper
from draftline.drafter.blocks import keep_draft_slots, keep_draft_slots_backward
from draftline.drafter.fused_ops import FusedOps, Stream, StreamGradient
from draftline.drafter.model import KeysValues, Layer, split_heads
from draftline.kernels.block_attention import Attend
from draftline.kernels.rope import Rotation
from draftline.kernels.rows import Rows, quantise
from draftline.kernels.swiglu import swiglu, swiglu_backward


class AttentionInputs(NamedTuple):
    """What one layer needs on one pass, besides the stream."""

    rotation: Rotation  # of the slots
    attend: Attend
    context: KeysValues  # [T, key heads, D]
    grad_context: KeysValues  # the same shape in fp32, summed over the passes


class _SavedAttention(NamedTuple):
    hidden: Tensor  # the stream before the sublayer
    wrapping: FusedWrapping
    qkv_input: Rows
    qkv: Tensor  # before the norms and RoPE
    leaves: tuple[Tensor, ...]  # the queries, keys and values that attention was given
    attended: Tensor  # with its autograd history, since any attention kernel may have made it
    output_input: Rows


class _SavedMlp(NamedTuple):
    hidden: Tensor  # the stream before the sublayer
    wrapping: FusedWrapping
    gate_up_input: Rows
    gate_up: Tensor
    down_input: Rows


class SavedActivations(NamedTuple):
    """What a layer's backward pass needs of its forward pass."""

    attention: _SavedAttention
    mlp: _SavedMlp


class FusedLayer:
    """The fused form of a `Layer`. It keeps nothing between calls."""

    def __init__(self, layer: Layer, ops: FusedOps, fp8: bool, is_first: bool, is_last: bool) -> None:
        self.layer = layer
        self.spec = layer.spec
        self.ops = ops
        self.fp8 = fp8
        is_wrapped = layer.attention_conv is not None or layer.mlp_conv is not None
        self.takes_distinct_rows = is_first and not is_wrapped
        self.keeps_drafts_only = is_last and not is_wrapped and self.spec.num_drafts < self.spec.block_size
        self.norms_quantise = fp8 and not is_wrapped  # whatever comes just before a matmul quantises for it
        # The few distinct rows are not worth quantising, and one of them carries nearly all the gradient.
        ops.add_linear(layer.qkv, fp8 and not self.takes_distinct_rows)
        for module in (layer.output, layer.gate_up, layer.down):
            ops.add_linear(module, fp8)

    def forward(self, stream: Stream, inputs: AttentionInputs) -> tuple[Stream, SavedActivations]:
        """From the stream before the layer to that after it."""
        layer = self.layer
        stream, saved_attention = self._attention_forward(stream, inputs)
        hidden, normed = self.ops.norm(layer.mlp_norm, stream, self.norms_quantise)
        del stream  # frees the attention's output before the MLP's wide tensors are made

        wrapping = self._wrapping(layer.mlp_conv)
        gate_up_input = wrapping.enter(normed)
        gate_up = self.ops.linear(layer.gate_up, gate_up_input)
        down_input = swiglu(gate_up, self.fp8)
        update = wrapping.leave(self.ops.linear(layer.down, down_input))
        saved_mlp = _SavedMlp(hidden, wrapping, gate_up_input, gate_up, down_input)
        return Stream(hidden, update), SavedActivations(saved_attention, saved_mlp)

    def backward(self, grad: StreamGradient, saved: SavedActivations, inputs: AttentionInputs) -> StreamGradient:
        """From the gradient of the stream after the layer to that before it. Adds to `inputs.grad_context`."""
        grad = self._mlp_backward(grad, saved.mlp)
        return self._attention_backward(grad, saved.attention, inputs)

    def _attention_forward(self, stream: Stream, inputs: AttentionInputs) -> tuple[Stream, _SavedAttention]:
        layer = self.layer
        hidden, normed = self.ops.norm(
            layer.attention_norm, stream, self.norms_quantise and not self.takes_distinct_rows
        )
        wrapping = self._wrapping(layer.attention_conv)
        qkv_input = wrapping.enter(normed)
        qkv = self.ops.linear(layer.qkv, qkv_input)
        residual = hidden
        if self.takes_distinct_rows:
            residual = _expand_to_slots(residual, self.spec.block_size)
            qkv = _expand_to_slots(qkv, self.spec.block_size)

        leaves = self._attention_leaves(qkv, inputs)
        with torch.enable_grad():
            attended = inputs.attend(*leaves)
        joined_heads = attended.detach().flatten(1).contiguous()
        if self.keeps_drafts_only:
            residual = keep_draft_slots(residual, self.spec)
            joined_heads = keep_draft_slots(joined_heads, self.spec)

        output_input = quantise(joined_heads, self.fp8)
        update = wrapping.leave(self.ops.linear(layer.output, output_input))
        saved = _SavedAttention(hidden, wrapping, qkv_input, qkv, leaves, attended, output_input)
        return Stream(residual, update), saved

    def _attention_leaves(self, qkv: Tensor, inputs: AttentionInputs) -> tuple[Tensor, ...]:
        """Queries [A·B, heads, D], and keys and values [T + A·B, key heads, D], as leaves for autograd."""
        num_context = len(inputs.context.keys)
        queries, keys, values = split_heads(qkv, self.spec)
        all_keys, all_values = qkv.new_empty(2, num_context + len(qkv), *keys.shape[1:])
        all_keys[:num_context] = inputs.context.keys
        all_values[:num_context] = inputs.context.values
        all_values[num_context:] = values
        self.ops.norm_rope(self.layer.key_norm, keys, inputs.rotation, out=all_keys[num_context:])
        queries = self.ops.norm_rope(self.layer.query_norm, queries, inputs.rotation)
        return tuple(part.detach().requires_grad_() for part in (queries, all_keys, all_values))

    def _mlp_backward(self, grad: StreamGradient, saved: _SavedMlp) -> StreamGradient:
        layer = self.layer
        grad_output = saved.wrapping.leave_backward(grad.rows)
        grad_down_input = self.ops.linear_backward(layer.down, grad_output, saved.down_input)
        grad_gate_up = swiglu_backward(grad_down_input, saved.gate_up, self.fp8)
        del grad_output, grad_down_input
        grad_input = self.ops.linear_backward(layer.gate_up, grad_gate_up, saved.gate_up_input)
        grad_normed = saved.wrapping.enter_backward(grad_input)
        del grad_input
        return self.ops.norm_backward(layer.mlp_norm, grad_normed, saved.hidden, grad.residual, self.norms_quantise)

    def _attention_backward(
        self, grad: StreamGradient, saved: _SavedAttention, inputs: AttentionInputs
    ) -> StreamGradient:
        layer = self.layer
        grad_output = saved.wrapping.leave_backward(grad.rows)
        grad_attended = self.ops.linear_backward(layer.output, grad_output, saved.output_input)
        del grad_output
        grad_residual = grad.residual
        if self.keeps_drafts_only:
            grad_residual = keep_draft_slots_backward(grad_residual, self.spec)
            grad_attended = keep_draft_slots_backward(grad_attended, self.spec)
        grad_qkv = self._attend_backward(grad_attended, saved, inputs)
        del grad_attended

        if self.takes_distinct_rows:  # the embedding is frozen, so only this layer's own weights want a gradient
            grad_distinct = Rows(_expand_to_slots_backward(grad_qkv, self.spec.block_size))
            grad_normed = self.ops.linear_backward(layer.qkv, grad_distinct, saved.qkv_input)
            return self.ops.norm_backward(layer.attention_norm, grad_normed, saved.hidden, None, fp8=False)
        grad_input = self.ops.linear_backward(layer.qkv, quantise(grad_qkv, self.fp8), saved.qkv_input)
        grad_normed = saved.wrapping.enter_backward(grad_input)
        del grad_input
        return self.ops.norm_backward(
            layer.attention_norm, grad_normed, saved.hidden, grad_residual, self.norms_quantise
        )

    def _attend_backward(self, grad_attended: Tensor, saved: _SavedAttention, inputs: AttentionInputs) -> Tensor:
        """Go back through attention, RoPE and the heads' norms. Returns the gradient of `saved.qkv`."""
        layer = self.layer
        num_context = len(inputs.context.keys)
        grad_queries, grad_keys, grad_values = torch.autograd.grad(
            saved.attended, saved.leaves, grad_attended.view_as(saved.attended)
        )
        inputs.grad_context.keys.add_(grad_keys[:num_context])
        inputs.grad_context.values.add_(grad_values[:num_context])

        grad_qkv = torch.empty_like(saved.qkv)
        queries, keys, _ = split_heads(saved.qkv, self.spec)
        queries_out, keys_out, values_out = split_heads(grad_qkv, self.spec)
        self.ops.norm_rope_backward(layer.query_norm, grad_queries, queries, inputs.rotation, queries_out)
        self.ops.norm_rope_backward(layer.key_norm, grad_keys[num_context:], keys, inputs.rotation, keys_out)
        values_out.copy_(grad_values[num_context:])
        return grad_qkv

    def _wrapping(self, wrapper: SublayerWrapper | None) -> FusedWrapping:
        if wrapper is None:
            return FusedWrapping()
        return wrapper.fused(self.ops.gradients, self.spec.block_size, self.fp8)


def _expand_to_slots(distinct: Tensor, block_size: int) -> Tensor:
    """From a row for each anchor and a last one for the mask token [A + 1, width], to [A·B, width]."""
    blocks = distinct.new_empty(len(distinct) - 1, block_size, distinct.shape[1])
    blocks[:, 0] = distinct[:-1]
    blocks[:, 1:] = distinct[-1]
    return blocks.flatten(0, 1)


def _expand_to_slots_backward(grad_slots: Tensor, block_size: int) -> Tensor:
    """From [A·B, width] to [A + 1, width]."""
    blocks = grad_slots.unflatten(0, (-1, block_size))
    grad_mask = blocks[:, 1:].sum((0, 1))
    return torch.cat([blocks[:, 0], grad_mask[None]])
