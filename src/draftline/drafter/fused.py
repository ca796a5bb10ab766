"""The drafter's forward and backward passes written out over fused kernels. `plain` is the same by autograd.

Weight gradients are added straight into fp32 sums. Three pieces of work that cannot change the result are left out:
the first layer projects the mask token once, not once for each slot; slot 0 leaves after the last attention, since
nothing reads it; and the context, which all passes share, goes backward once, with their gradients summed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.blocks import Pass, slot_positions
from draftline.drafter.model import Drafter, KeysValues, Layer, split_heads
from draftline.drafter.objective import Objective, Outcome
from draftline.kernels.block_attention import Attend
from draftline.kernels.linear import add_product, linear_backward, product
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
    is_first: bool
    is_last: bool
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


class FusedDrafter:
    def __init__(
        self, drafter: Drafter, gradients: Mapping[str, Tensor], mask: Tensor, objective: Objective, num_recomputed: int
    ) -> None:
        """FP8 is used if the objective uses it. The first `num_recomputed` layers keep their input only."""
        self.drafter, self.spec, self.mask, self.objective = drafter, drafter.spec, mask, objective
        self.fp8, self.dtype, self.num_recomputed = objective.fp8, mask.dtype, num_recomputed
        modules = dict(drafter.named_modules())
        self.gradients = {modules[name.removesuffix(".weight")]: total for name, total in gradients.items()}
        # The first layer's few distinct rows are not worth quantising, and one of them carries nearly all the gradient.
        self.matrices = {
            module: quantise(module.weight.detach(), self.fp8 and module is not drafter.layers[0].qkv)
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
        rotation, projected = drafter.rotation(positions), product(Rows(features), Rows(drafter.fc.weight), self.dtype)
        rows = self._norm(drafter.hidden_norm, _Stream(projected, None), fp8=False)[1]
        raw = [
            product(rows, Rows(layer.qkv.weight[skipped:]), self.dtype).unflatten(1, (2, -1, self.spec.head_dim))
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

        of_rows = torch.zeros_like(projected, dtype=torch.float32)
        for layer, pair, total in zip(drafter.layers, raw, sums, strict=True):
            of_pair = torch.empty_like(pair)
            self._rope_backward(layer.key_norm, total.keys, pair[:, 0], rotation, of_pair[:, 0])
            of_pair[:, 1] = total.values
            add_product(self.gradients[layer.qkv][skipped:], of_pair.flatten(1).T, rows.values)
            add_product(of_rows, of_pair.flatten(1), layer.qkv.weight[skipped:])
        of_projected = self._norm_backward(drafter.hidden_norm, of_rows, projected, None, fp8=False)[0]
        add_product(self.gradients[drafter.fc], of_projected.T, features)
        return outcomes

    def _one_pass(
        self, one: Pass, context: list[KeysValues], sums: list[KeysValues], last: Tensor, backward: bool
    ) -> Outcome:
        drafter, (blocks, attends), final = self.drafter, one, len(context) - 1
        rotation = drafter.rotation(slot_positions(blocks.positions, self.spec.block_size).flatten())
        stream = _Stream(torch.cat([blocks.embedded, self.mask[None]]) * self.spec.embedding_scale, None)
        trail: list[tuple[_Site, _Stream | _Kept]] = []
        for number, (layer, sight) in enumerate(zip(drafter.layers, self.spec.sights, strict=True)):
            site = _Site(layer, number == 0, number == final, rotation, attends[sight], context[number], sums[number])
            before, (stream, kept) = stream, self._forward(site, stream)
            if backward:
                trail.append((site, before if number < self.num_recomputed else kept))
            del before, kept
        hidden, normed = self._norm(drafter.norm, stream, self.fp8)
        outcome, of_normed, _ = self.objective(normed, blocks, last, backward)
        if backward:
            gradient = self._norm_backward(drafter.norm, of_normed, hidden, None, self.fp8)
        while trail:
            site, saved = trail.pop()
            saved = saved if isinstance(saved, _Kept) else self._forward(site, saved)[1]
            gradient = self._backward(site, saved, *gradient)
        return outcome

    def _forward(self, site: _Site, stream: _Stream) -> tuple[_Stream, _Kept]:
        layer, eps, num_context = site.layer, self.spec.norm_eps, len(site.context.keys)
        hidden, normed = self._norm(layer.attention_norm, stream, self.fp8 and not site.is_first)
        residual, qkv = hidden, self._linear(layer.qkv, normed)
        if site.is_first:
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
        if site.is_last:
            residual, joined = self._drop_anchors(residual), self._drop_anchors(joined)
        mixed_rows = quantise(joined, self.fp8)
        middle, mlp_normed = self._norm(
            layer.mlp_norm, _Stream(residual, self._linear(layer.output, mixed_rows)), self.fp8
        )
        gate_up = self._linear(layer.gate_up, mlp_normed)
        activated = swiglu(gate_up, self.fp8)
        kept = _Kept(hidden, normed, qkv, inputs, mixed, mixed_rows, middle, mlp_normed, gate_up, activated)
        return _Stream(middle, self._linear(layer.down, activated)), kept

    def _backward(self, site: _Site, kept: _Kept, passing: Tensor, rows: Rows) -> tuple[Tensor, Rows]:
        """From the gradient of the layer's output, in both its forms, to that of its input."""
        layer, num_context = site.layer, len(site.context.keys)
        rows = swiglu_backward(self._linear_backward(layer.down, rows, kept.activated), kept.gate_up, self.fp8)
        gradient = self._linear_backward(layer.gate_up, rows, kept.mlp_normed)
        passing, rows = self._norm_backward(layer.mlp_norm, gradient, kept.middle, passing, self.fp8)
        gradient = self._linear_backward(layer.output, rows, kept.mixed_rows)
        if site.is_last:
            passing, gradient = self._restore_anchors(passing), self._restore_anchors(gradient)
        of_queries, of_keys, of_values = torch.autograd.grad(
            kept.mixed, kept.attention_inputs, gradient.view_as(kept.mixed)
        )
        site.context_gradient.keys.add_(of_keys[:num_context])
        site.context_gradient.values.add_(of_values[:num_context])
        of_qkv = torch.empty_like(kept.qkv)
        heads, outs = split_heads(kept.qkv, self.spec), split_heads(of_qkv, self.spec)
        self._rope_backward(layer.query_norm, of_queries, heads[0], site.rotation, outs[0])
        self._rope_backward(layer.key_norm, of_keys[num_context:], heads[1], site.rotation, outs[1])
        outs[2].copy_(of_values[num_context:])
        if site.is_first:  # the embedding is frozen, so only this layer's own weights want a gradient
            gradient = self._linear_backward(layer.qkv, Rows(self._collect(of_qkv)), kept.normed)
            return self._norm_backward(layer.attention_norm, gradient, kept.hidden, None, fp8=False)
        gradient = self._linear_backward(layer.qkv, quantise(of_qkv, self.fp8), kept.normed)
        return self._norm_backward(layer.attention_norm, gradient, kept.hidden, passing, self.fp8)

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
        return product(rows, self.matrices[module], self.dtype)

    def _linear_backward(self, module: nn.Linear, gradient: Rows, inputs: Rows) -> Tensor:
        return linear_backward(gradient, inputs, self.matrices[module], self.gradients[module], self.dtype)

    def _norm(self, module: nn.RMSNorm, stream: _Stream, fp8: bool) -> tuple[Tensor, Rows]:
        return add_norm(*stream, module.weight, self.spec.norm_eps, fp8)

    def _norm_backward(
        self, module: nn.RMSNorm, gradient: Tensor, hidden: Tensor, passing: Tensor | None, fp8: bool
    ) -> tuple[Tensor, Rows]:
        return norm_backward(gradient, hidden, module.weight, self.spec.norm_eps, self.gradients[module], passing, fp8)

    def _rope_backward(
        self, module: nn.RMSNorm, gradient: Tensor, heads: Tensor, rotation: Rotation, out: Tensor
    ) -> None:
        norm_rope_backward(gradient, heads, module.weight, self.spec.norm_eps, rotation, self.gradients[module], out)
