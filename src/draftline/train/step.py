"""Forward and backward for one batch, on persistent buffers, and on a GPU as one CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftline.data.plan import Batch, assemble
from draftline.drafter.blocks import Blocks, make_blocks, slot_positions, visible_spans
from draftline.drafter.model import Drafter, KeysValues, Layer
from draftline.drafter.spec import Sight
from draftline.kernels.block_attention import Attend, FlexAttention, PerBlockAttention, flex_kernel
from draftline.kernels.compiling import LOCK, capture, compile_fixed
from draftline.kernels.head_loss import HeadLoss
from draftline.target.weights import Borrowed


@dataclass(frozen=True)
class StepOptions:
    token_budget: int
    num_anchors: int
    longest_document: int
    attention: str
    eager: bool = False
    gradient_checkpointing: bool = False
    # Blocks do not see each other, so they can go forward and backward a part at a time against one context. That
    # bounds the activations as recomputing them would, at almost no cost.
    slots_per_pass: int = 16384


class Step:
    """`run` adds a batch's gradients into `gradients`, and its sums into `totals`. Nothing is averaged here."""

    def __init__(self, drafter: Drafter, borrowed: Borrowed, gradients: Sequence[Tensor], options: StepOptions) -> None:
        """`gradients` are fp32, in the order of the drafter's parameters, and are left at zero."""
        self.drafter, self.embedding, self.options = drafter, borrowed.embedding, options
        self.parameters, self.gradients = list(drafter.parameters()), list(gradients)
        spec, device = drafter.spec, borrowed.head.device
        self.num_passes = -(-options.num_anchors // max(1, options.slots_per_pass // spec.block_size))
        self.num_blocks = -(-options.num_anchors // self.num_passes) * self.num_passes

        self.features = borrowed.head.new_zeros(options.token_budget, spec.feature_size)  # the caller fills this
        self.totals = torch.zeros(4, device=device)  # weighted loss, weight, correct slots, slots
        self._positions = torch.zeros(options.token_budget, dtype=torch.int64, device=device)
        empty = make_blocks(assemble([], options.token_budget), self.num_blocks, spec.block_size)
        self._blocks = Blocks(*(tensor.to(device) for tensor in empty))

        is_fast = device.type == "cuda" and not options.eager
        with LOCK:
            self._head_loss = HeadLoss(borrowed.head, compiled=is_fast)
            # One layer is compiled, and serves them all. Flex attention has no usable form but the compiled one.
            compiles_layer = is_fast and options.attention == "flex"
            self._flex = compile_fixed(flex_kernel) if options.attention == "flex" and not is_fast else flex_kernel
            self._run_layer: Callable[..., Tensor] = compile_fixed(Layer.forward) if compiles_layer else Layer.forward
            if options.gradient_checkpointing:
                self._run_layer = partial(checkpoint, self._run_layer, use_reentrant=False, preserve_rng_state=False)
            self.graph = capture(self._compute, device) if is_fast else None
        for tensor in (self.totals, *self.gradients):
            tensor.zero_()

    def run(self, batch: Batch) -> None:
        """`features` must hold the batch's features. Returns without waiting for the device."""
        blocks = make_blocks(batch, self.num_blocks, self.drafter.spec.block_size)
        inputs = (torch.from_numpy(batch.positions), *blocks)
        for buffer, value in zip((self._positions, *self._blocks), inputs, strict=True):
            buffer.copy_(value.pin_memory() if buffer.is_cuda else value, non_blocking=True)
        if self.graph:
            self.graph.replay()
        else:
            with LOCK:
                self._compute()

    @torch.enable_grad()
    def _compute(self) -> None:
        context = self.drafter.context(self.features, self._positions)
        cut = [KeysValues(*(part.detach().requires_grad_() for part in pair)) for pair in context]
        leaves = [part for pair in cut for part in pair]
        sums = [torch.zeros_like(leaf, dtype=torch.float32) for leaf in leaves]
        for fields in zip(*(tensor.chunk(self.num_passes) for tensor in self._blocks), strict=True):
            hidden, gradient = self._forward(Blocks(*fields), cut)
            _accumulate([hidden], [gradient], [*self.parameters, *leaves], [*self.gradients, *sums])
        outputs = [part for pair in context for part in pair]
        _accumulate(outputs, [total.to(self.features.dtype) for total in sums], self.parameters, self.gradients)

    def _forward(self, blocks: Blocks, context: list[KeysValues]) -> tuple[Tensor, Tensor]:
        """The rows that the head reads, and the loss's gradient with respect to them."""
        spec = self.drafter.spec
        attends = {sight: self._attend(blocks, sight) for sight in set(spec.sights)}
        # With a gradient wanted for its input too, the first layer is the same compiled function as the others.
        hidden = self.drafter.embed(blocks.tokens, self.embedding, spec.block_size).requires_grad_()
        positions = slot_positions(blocks.positions, spec.block_size)
        hidden = self.drafter(hidden, positions, context, attends, self._run_layer)
        hidden = hidden.unflatten(0, (-1, spec.block_size))[:, 1:].flatten(0, 1)
        weights = blocks.weights.flatten()
        loss, gradient, correct = self._head_loss(hidden, blocks.labels.flatten(), weights)
        self.totals += torch.stack([loss, weights.sum(), (correct & (weights > 0)).sum(), (weights > 0).sum()])
        return hidden, gradient

    def _attend(self, blocks: Blocks, sight: Sight) -> Attend:
        options = self.options
        spans = visible_spans(
            blocks.anchors, blocks.positions, self.drafter.spec.block_size, options.token_budget, sight
        )
        num_keys = options.token_budget + spans.own_end.numel()
        if options.attention == "flex":
            return FlexAttention(spans, num_keys, self._flex)
        return PerBlockAttention(spans, num_keys, min(options.longest_document, sight.window or options.token_budget))


def _accumulate(outputs: list[Tensor], seeds: list[Tensor], inputs: Sequence[Tensor], sums: Sequence[Tensor]) -> None:
    for total, gradient in zip(sums, torch.autograd.grad(outputs, inputs, seeds, allow_unused=True), strict=True):
        if gradient is not None:
            total += gradient
