"""The drafter's forward and backward passes written out over fused kernels. `plain` is the same by autograd.

Weight gradients are added straight into fp32 sums. Three pieces of work that cannot change the result are left out:
the first layer projects the mask token once, not once for each slot; slot 0 leaves after the last attention, since
nothing reads it; and the context, which all passes share, goes backward once, with their gradients summed.
DFlash2's convolutions mix neighbouring slots, which rules out the first two.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.arch.dflash2 import Convolution
from draftline.drafter.blocks import Pass, slot_positions
from draftline.drafter.fused_wrapping import Convolved, Wrapping
from draftline.drafter.model import Drafter, KeysValues, Layer, split_heads
from draftline.drafter.objective import Objective, Outcome
from draftline.kernels.block_attention import Attend
from draftline.kernels.linear import add_matmul, linear_backward, matmul
from draftline.kernels.norm import add_norm, norm_backward
from draftline.kernels.rope import Rotation, norm_rope, norm_rope_backward
from draftline.kernels.rows import Rows, quantise
from draftline.kernels.swiglu import swiglu, swiglu_backward


class _Stream(NamedTuple):
    """The residual stream, with the last sublayer's output not yet added: the next norm does that."""

    hidden: Tensor
    update: Tensor | None


@dataclass
class _Site:
    """One layer at work on one pass."""

    layer: Layer
    shares_mask: bool  # its input has one row for each anchor, and one for the mask token
    drops_anchors: bool
    rotation: Rotation
    attend: Attend
    context: KeysValues
    context_gradient: KeysValues  # fp32


class _Kept(NamedTuple):
    """What a layer's backward pass needs of its forward pass."""

    hidden: Tensor
    normed: Rows
    qkv: Tensor
    attention_inputs: tuple[Tensor, ...]
    mixed: Tensor  # with its autograd history, since any attention kernel may have made it
    mixed_rows: Rows
    middle: Tensor
    mlp_normed: Rows
    gate_up: Tensor
    activated: Rows
    wrappings: tuple[Wrapping, Wrapping]


class FusedDrafter:
    def __init__(
        self,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        mask: Tensor,
        objective: Objective,
        num_recomputed: int,
    ) -> None:
        """FP8 is used if the objective uses it. The first `num_recomputed` layers keep their input only."""
        self.drafter, self.spec, self.mask, self.objective = drafter, drafter.spec, mask, objective
        self.fp8, self.dtype, self.num_recomputed = objective.fp8, mask.dtype, num_recomputed
        self.gradients = gradients
        self.is_bare = not self.spec.dflash2
        self.norms_quantise = self.fp8 and self.is_bare  # whatever comes just before a product quantises for it
        # The first layer's few distinct rows are not worth quantising, and one of them carries nearly all the gradient.
        unquantised = drafter.layers[0].qkv if self.is_bare else None
        self.matrices = {
            module: quantise(module.weight.detach(), self.fp8 and module is not unquantised)
            for layer in drafter.layers
            for module in (layer.qkv, layer.output, layer.gate_up, layer.down)
        }

    def weights_changed(self) -> None:
        for module, matrix in self.matrices.items():
            quantise(module.weight.detach(), matrix.scales is not None, out=matrix)

    @torch.no_grad()
    def run(self, features: Tensor, positions: Tensor, passes: Iterable[Pass], backward: bool) -> list[Outcome]:
        features, last = features[:, : self.spec.feature_size], features[:, self.spec.feature_size :]
        drafter, eps, skipped = self.drafter, self.spec.norm_eps, self.spec.qkv_sizes[0]
        rotation, projected = drafter.rotation(positions), matmul(Rows(features), Rows(drafter.fc.weight), self.dtype)
        rows = self._norm(drafter.hidden_norm, _Stream(projected, None), fp8=False)[1]
        raw = [
            matmul(rows, Rows(layer.qkv.weight[skipped:]), self.dtype).unflatten(1, (2, -1, self.spec.head_dim))
            for layer in drafter.layers
        ]
        context = [
            KeysValues(norm_rope(pair[:, 0], layer.key_norm.weight, eps, rotation), pair[:, 1])
            for layer, pair in zip(drafter.layers, raw, strict=True)
        ]
        sums = [KeysValues(*both) for both in features.new_zeros(len(raw), 2, *raw[0][:, 0].shape, dtype=torch.float32)]

        outcomes = [self._one_pass(one, context, sums, last, backward) for one in passes]
        if not backward:
            return outcomes

        grad_rows = torch.zeros_like(projected, dtype=torch.float32)
        for layer, pair, total in zip(drafter.layers, raw, sums, strict=True):
            grad_pair = torch.empty_like(pair)
            self._rope_backward(layer.key_norm, total.keys, pair[:, 0], rotation, grad_pair[:, 0])
            grad_pair[:, 1] = total.values
            add_matmul(self.gradients[layer.qkv.weight][skipped:], grad_pair.flatten(1).T, rows.values)
            add_matmul(grad_rows, grad_pair.flatten(1), layer.qkv.weight[skipped:])
        grad_projected = self._norm_backward(drafter.hidden_norm, grad_rows, projected, None, fp8=False)[0]
        add_matmul(self.gradients[drafter.fc.weight], grad_projected.T, features)
        return outcomes

    def _one_pass(
        self, one: Pass, context: list[KeysValues], sums: list[KeysValues], last: Tensor, backward: bool
    ) -> Outcome:
        drafter, (blocks, attends), final = self.drafter, one, len(context) - 1
        rotation = drafter.rotation(slot_positions(blocks.positions, self.spec.block_size).flatten())
        if self.is_bare:
            stream = _Stream(torch.cat([blocks.embedded, self.mask[None]]) * self.spec.embedding_scale, None)
        else:
            stream = _Stream(drafter.embed(blocks.embedded, self.mask, self.spec.block_size), None)
        trail: list[tuple[_Site, _Stream | _Kept]] = []
        for number, (layer, pattern) in enumerate(zip(drafter.layers, self.spec.patterns, strict=True)):
            skips = self.is_bare and number == 0, self.is_bare and number == final
            site = _Site(layer, *skips, rotation, attends[pattern], context[number], sums[number])
            before, (stream, kept) = stream, self._forward(site, stream)
            if backward:
                trail.append((site, before if number < self.num_recomputed else kept))
            del before, kept
        hidden, normed = self._norm(drafter.norm, stream, self.norms_quantise)
        normed = normed if self.is_bare else Rows(self._drop_anchors(normed.values))
        outcome, grad_normed = self.objective(normed, blocks, last, backward)
        if backward:
            grad_normed = grad_normed if self.is_bare else self._restore_anchors(grad_normed)
            gradient = self._norm_backward(drafter.norm, grad_normed, hidden, None, self.norms_quantise)
        while trail:
            site, saved = trail.pop()
            saved = saved if isinstance(saved, _Kept) else self._forward(site, saved)[1]
            gradient = self._backward(site, saved, *gradient)
        return outcome

    def _forward(self, site: _Site, stream: _Stream) -> tuple[_Stream, _Kept]:
        layer, eps, num_context = site.layer, self.spec.norm_eps, len(site.context.keys)
        around_attention, around_mlp = wrappings = self._wrapping(layer.attention_conv), self._wrapping(layer.mlp_conv)
        hidden, normed = self._norm(layer.attention_norm, stream, self.norms_quantise and not site.shares_mask)
        normed = around_attention.enter(normed)
        residual, qkv = hidden, self._linear(layer.qkv, normed)
        if site.shares_mask:
            residual, qkv = self._spread(residual), self._spread(qkv)
        queries, keys, values = split_heads(qkv, self.spec)
        all_keys, all_values = qkv.new_empty(2, num_context + len(qkv), *keys.shape[1:])
        all_keys[:num_context], all_values[:num_context], all_values[num_context:] = *site.context, values
        norm_rope(keys, layer.key_norm.weight, eps, site.rotation, all_keys[num_context:])
        queries = norm_rope(queries, layer.query_norm.weight, eps, site.rotation)
        inputs = tuple(part.detach().requires_grad_() for part in (queries, all_keys, all_values))
        with torch.enable_grad():
            mixed = site.attend(*inputs)
        joined = mixed.detach().flatten(1).contiguous()
        if site.drops_anchors:
            residual, joined = self._drop_anchors(residual), self._drop_anchors(joined)
        mixed_rows = quantise(joined, self.fp8)
        stream = _Stream(residual, around_attention.leave(self._linear(layer.output, mixed_rows)))
        middle, mlp_normed = self._norm(layer.mlp_norm, stream, self.norms_quantise)
        del stream
        mlp_normed = around_mlp.enter(mlp_normed)
        gate_up = self._linear(layer.gate_up, mlp_normed)
        activated = swiglu(gate_up, self.fp8)
        kept = _Kept(hidden, normed, qkv, inputs, mixed, mixed_rows, middle, mlp_normed, gate_up, activated, wrappings)
        return _Stream(middle, around_mlp.leave(self._linear(layer.down, activated))), kept

    def _backward(self, site: _Site, kept: _Kept, passing: Tensor, rows: Rows) -> tuple[Tensor, Rows]:
        """From the gradient of the layer's output, in both its forms, to that of its input."""
        layer, num_context, (around_attention, around_mlp) = site.layer, len(site.context.keys), kept.wrappings
        rows = around_mlp.leave_backward(rows)
        rows = swiglu_backward(self._linear_backward(layer.down, rows, kept.activated), kept.gate_up, self.fp8)
        gradient = around_mlp.enter_backward(self._linear_backward(layer.gate_up, rows, kept.mlp_normed))
        passing, rows = self._norm_backward(layer.mlp_norm, gradient, kept.middle, passing, self.norms_quantise)
        gradient = self._linear_backward(layer.output, around_attention.leave_backward(rows), kept.mixed_rows)
        if site.drops_anchors:
            passing, gradient = self._restore_anchors(passing), self._restore_anchors(gradient)
        grad_queries, grad_keys, grad_values = torch.autograd.grad(
            kept.mixed, kept.attention_inputs, gradient.view_as(kept.mixed)
        )
        site.context_gradient.keys.add_(grad_keys[:num_context])
        site.context_gradient.values.add_(grad_values[:num_context])
        grad_qkv = torch.empty_like(kept.qkv)
        heads, outs = split_heads(kept.qkv, self.spec), split_heads(grad_qkv, self.spec)
        self._rope_backward(layer.query_norm, grad_queries, heads[0], site.rotation, outs[0])
        self._rope_backward(layer.key_norm, grad_keys[num_context:], heads[1], site.rotation, outs[1])
        outs[2].copy_(grad_values[num_context:])
        if site.shares_mask:  # the embedding is frozen, so only this layer's own weights want a gradient
            gradient = self._linear_backward(layer.qkv, Rows(self._collect(grad_qkv)), kept.normed)
            return self._norm_backward(layer.attention_norm, gradient, kept.hidden, None, fp8=False)
        gradient = self._linear_backward(layer.qkv, quantise(grad_qkv, self.fp8), kept.normed)
        gradient = around_attention.enter_backward(gradient)
        return self._norm_backward(layer.attention_norm, gradient, kept.hidden, passing, self.norms_quantise)

    def _wrapping(self, module: Convolution | None) -> Wrapping:
        return Convolved(module, self.gradients, self.spec.block_size, self.fp8) if module else Wrapping()

    def _spread(self, distinct: Tensor) -> Tensor:
        """From a row for each anchor and one for the mask token, to a row for each slot."""
        blocks = distinct.new_empty(len(distinct) - 1, self.spec.block_size, distinct.shape[1])
        blocks[:, 0], blocks[:, 1:] = distinct[:-1], distinct[-1]
        return blocks.flatten(0, 1)

    def _collect(self, gradient: Tensor) -> Tensor:
        blocks = gradient.unflatten(0, (-1, self.spec.block_size))
        return torch.cat([blocks[:, 0], blocks[:, 1:].sum((0, 1))[None]])

    def _drop_anchors(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, self.spec.block_size))[:, 1:].contiguous().flatten(0, 1)

    def _restore_anchors(self, gradient: Tensor) -> Tensor:
        return F.pad(gradient.unflatten(0, (-1, self.spec.block_size - 1)), (0, 0, 1, 0)).flatten(0, 1)

    def _linear(self, module: nn.Linear, rows: Rows) -> Tensor:
        return matmul(rows, self.matrices[module], self.dtype)

    def _linear_backward(self, module: nn.Linear, gradient: Rows, inputs: Rows) -> Tensor:
        return linear_backward(gradient, inputs, self.matrices[module], self.gradients[module.weight], self.dtype)

    def _norm(self, module: nn.RMSNorm, stream: _Stream, fp8: bool) -> tuple[Tensor, Rows]:
        return add_norm(*stream, module.weight, self.spec.norm_eps, fp8)

    def _norm_backward(
        self, module: nn.RMSNorm, gradient: Tensor, hidden: Tensor, passing: Tensor | None, fp8: bool
    ) -> tuple[Tensor, Rows]:
        weight = module.weight
        return norm_backward(gradient, hidden, weight, self.spec.norm_eps, self.gradients[weight], passing, fp8)

    def _rope_backward(
        self, module: nn.RMSNorm, gradient: Tensor, heads: Tensor, rotation: Rotation, out: Tensor
    ) -> None:
        weight = module.weight
        norm_rope_backward(gradient, heads, weight, self.spec.norm_eps, rotation, self.gradients[weight], out)
