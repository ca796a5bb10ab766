"""Forward and backward for one batch, on persistent buffers, and on a GPU as one CUDA graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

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
    """The sizes of a step's buffers, and how it computes."""

    token_budget: int
    num_anchors: int
    longest_document: int
    attention: str  # "triton", "flex" or "sdpa"
    loss: LossOptions = LossOptions()  # noqa: RUF009 (frozen)
    fp8: bool = False
    eager: bool = False
    gradient_checkpointing: bool | None = None  # None: only if memory is short
    is_colocated: bool = False  # a target in the same process needs room for its work
    memory_plan: MemoryPlan | None = None  # by default, from the free memory


class _GraphKey(NamedTuple):
    num_passes: int
    backward: bool


class Step:
    """Runs batches through the drafter.

    The caller fills `features` [token budget, feature width]. `run` then adds the batch's gradients into `gradients`,
    and its sums into `totals` [4], laid out as `Outcome.figures`. Nothing is averaged here.
    """

    def __init__(
        self, drafter: Drafter, shared_weights: SharedWeights, gradients: Mapping[str, Tensor], options: StepOptions
    ) -> None:
        """`gradients` are fp32, by the names of the drafter's parameters, and are left at zero."""
        self.drafter = drafter
        self.options = options
        self.embedding = shared_weights.embedding
        spec = drafter.spec
        weight = drafter.fc.weight.detach()
        precision = _precision(weight.dtype, options.fp8)
        loss = options.loss.for_architecture(spec.architecture)
        self.shape = StepShape(
            spec, options.token_budget, options.num_anchors, precision, loss.needs_teacher, loss.needs_teacher_logits
        )
        self.features = weight.new_zeros(options.token_budget, self.shape.feature_width)
        self.totals = weight.new_zeros(4, dtype=torch.float32)
        self._positions = weight.new_zeros(options.token_budget, dtype=torch.int64)
        by_parameter: dict[Tensor, Tensor] = {drafter.get_parameter(name): total for name, total in gradients.items()}
        with LOCK:
            objective = Objective(shared_weights, drafter, by_parameter, options.loss, options.fp8)
            mask = shared_weights.embedding[spec.mask_token].to(weight.device)
            self.memory_plan = options.memory_plan or self._choose_memory_plan()
            implementation = EagerDrafter if options.eager else FusedDrafter
            self._model = implementation(drafter, by_parameter, mask, objective, self.memory_plan.num_recomputed)
            self._flex = flex_kernel
            if options.attention == "flex":
                self._flex = compile_fixed(flex_kernel)

            self._num_passes, self._pass_size = self.shape.passes(self.memory_plan)
            padding = self._make_blocks(assemble([], options.token_budget))
            self._blocks = Blocks(*(tensor.to(weight.device) for tensor in padding))
            self._accepted = torch.zeros_like(self._blocks.anchors)
            self.graphs: dict[_GraphKey, torch.cuda.CUDAGraph] = {}
            if weight.is_cuda and not options.eager:
                self.graphs = self._capture_graphs()
        for tensor in (self.totals, *gradients.values()):
            tensor.zero_()

    def weights_changed(self) -> None:
        """Call after each update: FP8 weights are quantised once for all the batches of a step."""
        self._model.weights_changed()

    def run(self, batch: Batch) -> None:
        """Go forward and backward over `batch`. Returns without waiting for the device."""
        if len(batch.anchors):
            self._launch(batch, math.ceil(len(batch.anchors) / self._pass_size), backward=True)

    def validate(self, batch: Batch) -> np.ndarray:
        """Go forward only, over any number of anchors. Returns how many drafts are right at each: [anchors]."""
        capacity = len(self._accepted)
        accepted = [self._accepted[:0]]  # so that a batch without anchors gives an empty array
        for start in range(0, len(batch.anchors), capacity):
            part = replace(batch, anchors=batch.anchors[start : start + capacity])
            self._launch(part, self._num_passes, backward=False)
            accepted.append(self._accepted[: len(part.anchors)].clone())
        return torch.cat(accepted).cpu().numpy()

    def _capture_graphs(self) -> dict[_GraphKey, torch.cuda.CUDAGraph]:
        """Capture a training graph for each number of passes, and one graph that only goes forward.

        A batch that is short of anchors can then skip the passes that would only pad.
        """
        keys = [_GraphKey(num_passes, backward=True) for num_passes in range(1, self._num_passes + 1)]
        keys.append(_GraphKey(self._num_passes, backward=False))
        functions = [partial(self._compute, key.num_passes, key.backward) for key in keys]
        return dict(zip(keys, capture(functions, self.features.device), strict=True))

    def _launch(self, batch: Batch, num_passes: int, backward: bool) -> None:
        """Copy the batch into the persistent buffers, and start the work on them."""
        upload(self._positions, torch.from_numpy(batch.positions))
        for buffer, value in zip(self._blocks, self._make_blocks(batch), strict=True):
            upload(buffer, value)
        if self.graphs:
            self.graphs[_GraphKey(num_passes, backward)].replay()
        else:
            with LOCK:
                self._compute(num_passes, backward)

    def _choose_memory_plan(self) -> MemoryPlan:
        options = self.options
        free = free_memory(self.features.device)
        if free is not None:
            if options.is_colocated:
                free -= self.shape.target_activation_bytes(options.longest_document)
            if options.fp8:  # the quantised copies, of a byte for each weight, are not made yet
                free -= sum(parameter.numel() for parameter in self.drafter.parameters())
            free = usable(free)
        return self.shape.choose_memory_plan(free, options.gradient_checkpointing)

    def _make_blocks(self, batch: Batch) -> Blocks:
        return make_blocks(batch, self._num_passes * self._pass_size, self.drafter.spec.num_drafts, self.embedding)

    def _compute(self, num_passes: int, backward: bool) -> None:
        """The work that a graph captures. It reads and writes only the persistent buffers."""
        outcomes = self._model.run(self.features, self._positions, self._passes(num_passes), backward)
        for outcome, accepted in zip(outcomes, self._accepted.split(self._pass_size), strict=False):
            self.totals += outcome.figures
            accepted.copy_(outcome.accepted)

    def _passes(self, num_passes: int) -> Iterator[Pass]:
        """Yield the passes one by one, so that their attention masks are not all held at once."""
        for start in range(0, num_passes * self._pass_size, self._pass_size):
            blocks = self._blocks.part(slice(start, start + self._pass_size))
            patterns = set(self.drafter.spec.patterns)
            yield Pass(blocks, {pattern: self._attend(blocks, pattern) for pattern in patterns})

    def _attend(self, blocks: Blocks, pattern: AttentionPattern) -> Attend:
        """The attention function of the layers that have `pattern`, for one pass."""
        options = self.options
        block_size = self.drafter.spec.block_size
        spans = visible_spans(blocks.anchors, blocks.positions, block_size, options.token_budget, pattern)
        num_keys = options.token_budget + len(blocks.anchors) * block_size
        if options.attention == "triton":
            return SpanAttention(spans, num_keys)
        if options.attention == "flex":
            return FlexAttention(spans, num_keys, self._flex)
        max_context = min(options.longest_document, pattern.window or options.token_budget)
        return PerBlockAttention(spans, num_keys, max_context)


def _precision(dtype: torch.dtype, fp8: bool) -> str:
    if fp8:
        return "fp8"
    if dtype == torch.float32:
        return "fp32"
    return "bf16"
