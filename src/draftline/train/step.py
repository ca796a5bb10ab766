"""Forward and backward for one batch, on persistent buffers, and on a GPU as one CUDA graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftline.data.schedule import Batch, assemble
from draftline.drafter.blocks import Blocks, Pass, make_blocks, visible_spans
from draftline.drafter.eager import EagerDrafter
from draftline.drafter.fused import FusedDrafter
from draftline.drafter.model import Drafter
from draftline.drafter.objective import LossOptions, Objective
from draftline.drafter.spec import AttentionPattern
from draftline.forecast.memory import MemoryPlan, StepShape
from draftline.kernels.block_attention import Attend, FlexAttention, PerBlockAttention, flex_kernel
from draftline.kernels.compiling import LOCK, capture, compile_fixed, upload
from draftline.kernels.span_attention import SpanAttention
from draftline.system.hardware import free_memory, usable
from draftline.target.weights import SharedWeights


@dataclass(frozen=True)
class StepOptions:
    token_budget: int
    num_anchors: int
    longest_document: int
    attention: str
    loss: LossOptions = LossOptions()  # noqa: RUF009 (frozen)
    fp8: bool = False
    eager: bool = False
    gradient_checkpointing: bool | None = None
    is_colocated: bool = False  # a target in the same process needs room for its work
    memory_plan: MemoryPlan | None = None  # by default, from the free memory


class Step:
    """`run` adds a batch's gradients into `gradients`, and its sums into `totals`. Nothing is averaged here."""

    def __init__(
        self, drafter: Drafter, shared_weights: SharedWeights, gradients: Mapping[str, Tensor], options: StepOptions
    ) -> None:
        """`gradients` are fp32, by the names of the drafter's parameters, and are left at zero."""
        self.drafter, self.options, self.embedding = drafter, options, shared_weights.embedding
        spec, like = drafter.spec, drafter.fc.weight.detach()
        precision = "fp8" if options.fp8 else "fp32" if like.dtype == torch.float32 else "bf16"
        self.shape = StepShape(spec, options.token_budget, options.num_anchors, precision, options.loss.needs_teacher)
        self.features = like.new_zeros(options.token_budget, self.shape.feature_width)  # the caller fills this
        self.totals = like.new_zeros(4, dtype=torch.float32)  # as `Outcome.figures`
        self._positions = like.new_zeros(options.token_budget, dtype=torch.int64)
        by_parameter: dict[Tensor, Tensor] = {drafter.get_parameter(name): total for name, total in gradients.items()}
        with LOCK:
            objective = Objective(shared_weights, drafter, by_parameter, options.loss, options.fp8)
            mask = shared_weights.embedding[spec.mask_token].to(like.device)
            self.memory_plan = options.memory_plan or self._choose_memory_plan()
            kind = EagerDrafter if options.eager else FusedDrafter
            self._model = kind(drafter, by_parameter, mask, objective, self.memory_plan.num_recomputed)
            self._flex = compile_fixed(flex_kernel) if options.attention == "flex" else flex_kernel

            self._num_passes, self._pass_size = self.shape.passes(self.memory_plan)
            empty = self._make_blocks(assemble([], options.token_budget))
            self._blocks = Blocks(*(tensor.to(like.device) for tensor in empty))
            self._accepted = torch.zeros_like(self._blocks.anchors)
            # A graph for each number of passes, so that a batch short of anchors skips those that would only pad,
            # and one that only goes forward.
            keys = [*((count + 1, True) for count in range(self._num_passes)), (self._num_passes, False)]
            self.graphs = {}
            if like.is_cuda and not options.eager:
                self.graphs = dict(
                    zip(keys, capture([partial(self._compute, *key) for key in keys], like.device), strict=True)
                )
        for tensor in (self.totals, *gradients.values()):
            tensor.zero_()

    def weights_changed(self) -> None:
        """Call after each update: FP8 weights are quantised once for all the batches of a step."""
        self._model.weights_changed()

    def run(self, batch: Batch) -> None:
        """`features` must hold the batch's features. Returns without waiting for the device."""
        if len(batch.anchors):
            self._launch(batch, -(-len(batch.anchors) // self._pass_size), backward=True)

    def validate(self, batch: Batch) -> np.ndarray:
        """Like `run` with no gradients, for any number of anchors. Returns how many drafts are right at each."""
        accepted, size = [self._accepted[:0]], len(self._accepted)
        for start in range(0, len(batch.anchors), size):
            part = replace(batch, anchors=batch.anchors[start : start + size])
            self._launch(part, self._num_passes, backward=False)
            accepted.append(self._accepted[: len(part.anchors)].clone())
        return torch.cat(accepted).cpu().numpy()

    def _launch(self, batch: Batch, num_passes: int, backward: bool) -> None:
        upload(self._positions, torch.from_numpy(batch.positions))
        for buffer, value in zip(self._blocks, self._make_blocks(batch), strict=True):
            upload(buffer, value)
        if self.graphs:
            self.graphs[num_passes, backward].replay()
        else:
            with LOCK:
                self._compute(num_passes, backward)

    def _choose_memory_plan(self) -> MemoryPlan:
        options, free = self.options, free_memory(self.features.device)
        if free is not None:
            free -= options.is_colocated * self.shape.target_activation_bytes(options.longest_document)
            free = usable(free - options.fp8 * sum(parameter.numel() for parameter in self.drafter.parameters()))
        return self.shape.choose_memory_plan(free, options.gradient_checkpointing)

    def _make_blocks(self, batch: Batch) -> Blocks:
        return make_blocks(batch, self._num_passes * self._pass_size, self.drafter.spec.block_size, self.embedding)

    def _compute(self, num_passes: int, backward: bool) -> None:
        outcomes = self._model.run(self.features, self._positions, self._passes(num_passes), backward)
        for outcome, accepted in zip(outcomes, self._accepted.split(self._pass_size), strict=False):
            self.totals += outcome.figures
            accepted.copy_(outcome.accepted)

    def _passes(self, count: int) -> Iterator[Pass]:
        for start in range(0, count * self._pass_size, self._pass_size):
            blocks = Blocks(*(tensor[start : start + self._pass_size] for tensor in self._blocks))
            yield blocks, {pattern: self._attend(blocks, pattern) for pattern in set(self.drafter.spec.patterns)}

    def _attend(self, blocks: Blocks, pattern: AttentionPattern) -> Attend:
        options, block_size = self.options, self.drafter.spec.block_size
        spans = visible_spans(blocks.anchors, blocks.positions, block_size, options.token_budget, pattern)
        num_keys = options.token_budget + spans.own_end.numel()
        if options.attention == "triton":
            return SpanAttention(spans, num_keys)
        if options.attention == "flex":
            return FlexAttention(spans, num_keys, self._flex)
        return PerBlockAttention(spans, num_keys, min(options.longest_document, pattern.window or options.token_budget))
