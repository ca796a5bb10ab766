"""The drafter's forward and backward passes, written out over fused kernels. `eager` is the same by autograd.

    context forward                    once for the batch
    for each pass of blocks:
        layers forward                 `fused_layer`
        loss and its gradient          `objective`
        layers backward                which sum the gradients of the context's keys and values
    context backward                   once, from those sums

Weight gradients are added straight into fp32 sums. All of it is captured in a CUDA graph, so nothing here may wait
for the device, and a tensor that outlives its use raises the peak memory.
T token budget, A blocks in a pass, H hidden size, D head size.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.drafter.blocks import (
    Blocks,
    Pass,
    keep_draft_slots,
    keep_draft_slots_backward,
    last_context_indices,
    slot_positions,
)
from draftline.drafter.fused_layer import AttentionInputs, FusedLayer, SavedActivations
from draftline.drafter.fused_ops import FusedOps, Stream, StreamGradient
from draftline.drafter.model import Drafter, KeysValues
from draftline.drafter.objective import Objective, Outcome
from draftline.kernels.linear import add_matmul, matmul
from draftline.kernels.rope import Rotation
from draftline.kernels.rows import Rows


class _RowsGradient(NamedTuple):
    """The gradient of the context's rows that one pass's loss has read directly."""

    indices: Tensor  # [A] into the batch
    values: Tensor  # [A, H]


class _Context(NamedTuple):
    """A batch's context, with what its backward pass needs. Keys and values have an entry for each layer."""

    rotation: Rotation
    projected: Tensor  # [T, H] after `fc`
    rows: Rows  # [T, H] after `hidden_norm`, never quantised
    raw_keys_values: list[Tensor]  # [T, 2, key heads, D] before the keys' norm and RoPE
    keys_values: list[KeysValues]
    grad_keys_values: list[KeysValues]  # fp32, summed over the passes
    grad_loss_rows: list[_RowsGradient]  # which the passes append to


class _TapeEntry(NamedTuple):
    """A layer that has gone forward and has yet to go backward."""

    layer: FusedLayer
    inputs: AttentionInputs
    saved: SavedActivations | Stream  # only the layer's input, if it is to be recomputed


class FusedDrafter:
    """Computes a batch's loss, and adds its gradients to fp32 sums."""

    def __init__(
        self,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        mask: Tensor,
        objective: Objective,
        num_recomputed: int,
    ) -> None:
        """`gradients` are by parameter, and `mask` [H] is the mask token's embedding.

        FP8 is used if the objective uses it. The first `num_recomputed` layers keep their input only.
        """
        self.drafter = drafter
        self.spec = drafter.spec
        self.gradients = gradients
        self.mask = mask
        self.objective = objective
        self.num_recomputed = num_recomputed
        self.ops = FusedOps(gradients, self.spec.norm_eps, mask.dtype)
        self.layers = []
        for layer in drafter.layers:
            is_first = layer is drafter.layers[0]
            is_last = layer is drafter.layers[-1]
            self.layers.append(FusedLayer(layer, self.ops, objective.fp8, is_first, is_last))

    def weights_changed(self) -> None:
        """Bring the FP8 copies of the weights up to date."""
        self.ops.weights_changed()

    @torch.no_grad()
    def run(self, features: Tensor, positions: Tensor, passes: Iterable[Pass], backward: bool) -> list[Outcome]:
        """Run all passes of a batch whose tokens stand at `positions` [T], and return an outcome for each.

        `features` is [T, taps · H], followed by H columns of the target's last layer if the loss needs a teacher.
        """
        tapped = features[:, : self.spec.feature_size]
        last_layer = features[:, self.spec.feature_size :]
        context = self._context_forward(tapped, positions)
        outcomes = [self._run_pass(one_pass, context, last_layer, backward) for one_pass in passes]
        if backward:
            self._context_backward(context, tapped)
        return outcomes

    def _context_forward(self, features: Tensor, positions: Tensor) -> _Context:
        drafter = self.drafter
        rotation = drafter.rotation(positions)
        projected = matmul(Rows(features), Rows(drafter.fc.weight), self.ops.dtype)
        _, rows = self.ops.norm(drafter.hidden_norm, Stream(projected), fp8=False)

        raw_keys_values = []
        for layer in drafter.layers:
            raw = matmul(rows, Rows(layer.qkv.weight[self.spec.query_size :]), self.ops.dtype)
            raw_keys_values.append(raw.unflatten(1, (2, -1, self.spec.head_dim)))
        keys_values = []
        for layer, raw in zip(drafter.layers, raw_keys_values, strict=True):
            keys = self.ops.norm_rope(layer.key_norm, raw[:, 0], rotation)
            keys_values.append(KeysValues(keys, raw[:, 1]))

        sums = features.new_zeros(len(keys_values), 2, *keys_values[0].keys.shape, dtype=torch.float32)
        grad_keys_values = [KeysValues(*pair) for pair in sums]
        return _Context(rotation, projected, rows, raw_keys_values, keys_values, grad_keys_values, [])

    def _context_backward(self, context: _Context, features: Tensor) -> None:
        drafter = self.drafter
        key_value_rows = slice(self.spec.query_size, None)  # of a layer's qkv weight
        grad_rows = torch.zeros_like(context.projected, dtype=torch.float32)
        for indices, values in context.grad_loss_rows:  # only padding repeats an index, and it adds zeros
            grad_rows.index_add_(0, indices, values.float())
        for layer, raw, grad in zip(drafter.layers, context.raw_keys_values, context.grad_keys_values, strict=True):
            grad_raw = torch.empty_like(raw)
            self.ops.norm_rope_backward(layer.key_norm, grad.keys, raw[:, 0], context.rotation, grad_raw[:, 0])
            grad_raw[:, 1] = grad.values
            grad_weight = self.gradients[layer.qkv.weight][key_value_rows]
            add_matmul(grad_weight, grad_raw.flatten(1).T, context.rows.values)
            add_matmul(grad_rows, grad_raw.flatten(1), layer.qkv.weight[key_value_rows])
        grad_projected, _ = self.ops.norm_backward(drafter.hidden_norm, grad_rows, context.projected, None, fp8=False)
        add_matmul(self.gradients[drafter.fc.weight], grad_projected.T, features)

    def _run_pass(self, one_pass: Pass, context: _Context, last_layer: Tensor, backward: bool) -> Outcome:
        stream, tape = self._layers_forward(one_pass, context, backward)
        outcome, grad = self._loss(stream, one_pass.blocks, context, last_layer, backward)
        del stream
        if grad is None:
            return outcome
        while tape:
            layer, inputs, saved = tape.pop()  # which lets go of the activations of the layer after it
            if isinstance(saved, Stream):
                saved = layer.forward(saved, inputs)[1]
            grad = layer.backward(grad, saved, inputs)
        return outcome

    def _layers_forward(self, one_pass: Pass, context: _Context, backward: bool) -> tuple[Stream, list[_TapeEntry]]:
        """Return the stream after the last layer, and a tape, which is empty unless a backward pass follows."""
        blocks, attends = one_pass
        rotation = self.drafter.rotation(slot_positions(blocks.positions, self.spec.block_size).flatten())
        stream = Stream(self._embed(blocks))
        tape = []
        for index, layer in enumerate(self.layers):
            attend = attends[self.spec.patterns[index]]
            inputs = AttentionInputs(rotation, attend, context.keys_values[index], context.grad_keys_values[index])
            layer_input = stream
            stream, saved = layer.forward(layer_input, inputs)
            if backward and index < self.num_recomputed:
                tape.append(_TapeEntry(layer, inputs, layer_input))
            elif backward:
                tape.append(_TapeEntry(layer, inputs, saved))
            del layer_input, saved  # or they would live through the next layer
        return stream, tape

    def _embed(self, blocks: Blocks) -> Tensor:
        """The first layer's input: a row for each slot or, if it takes them, the distinct rows [A + 1, H]."""
        if self.layers[0].takes_distinct_rows:
            return torch.cat([blocks.embedded, self.mask[None]]) * self.spec.embedding_scale
        return self.drafter.embed(blocks.embedded, self.mask, self.spec.block_size)

    def _loss(
        self, stream: Stream, blocks: Blocks, context: _Context, last_layer: Tensor, backward: bool
    ) -> tuple[Outcome, StreamGradient | None]:
        """Go through the final norm and the objective and, with `backward`, back to the stream."""
        norm = self.drafter.norm
        last = self.layers[-1]
        has_idle_slots = self.spec.num_drafts < self.spec.block_size and not last.keeps_drafts_only
        hidden, normed = self.ops.norm(norm, stream, self.objective.takes_quantised and not has_idle_slots)
        if has_idle_slots:
            normed = Rows(keep_draft_slots(normed.values, self.spec))
        context_rows = None
        if self.spec.architecture.needs.context_rows:
            context_rows = context.rows.values.index_select(0, last_context_indices(blocks))
        outcome, (grad_normed, grad_context_rows) = self.objective(normed, blocks, last_layer, backward, context_rows)
        if not backward:
            return outcome, None
        if grad_context_rows is not None:
            context.grad_loss_rows.append(_RowsGradient(last_context_indices(blocks), grad_context_rows))
        if has_idle_slots:
            grad_normed = keep_draft_slots_backward(grad_normed, self.spec)
        return outcome, self.ops.norm_backward(norm, grad_normed, hidden, None, last.norms_quantise)
