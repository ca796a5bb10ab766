"""What a batch needs in memory, how much of it goes through the drafter at a time, and how many layers are recomputed.

Blocks do not see each other, so they can go forward and backward in several passes against one context. That bounds
the activations as recomputing does, but costs almost nothing until the passes get small. Recomputing comes last.

Sizes are counted in elements of the drafter's number format, so in an FP8 run a quantised element counts as half.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from draftline.drafter.spec import DrafterSpec
from draftline.kernels.head import LOGITS_PER_CHUNK
from draftline.kernels.rows import FP8_ALIGNMENT
from draftline.system.hardware import DTYPES
from draftline.target.fast.features import TOKENS_AT_A_TIME

_SLOTS_PER_PASS = (16384, 12288, 8192, 6144, 4096)  # beyond the first, matmuls get no faster
_FRAGMENTATION = 1.1  # what the allocator holds, over what is in use
_STREAM_COPIES = 8  # rows of the hidden size for each slot, outside the layers: the stream, the loss, their gradients
_CONTEXT_COPIES = 5  # the same for each token of the context: projected, normed, and their gradients
_CONTEXT_KEY_COPIES = 9  # rows of the key size for each token and layer: raw, rotated, copied, and fp32 gradients


class MemoryPlan(NamedTuple):
    """How a step trades time for memory."""

    slots_per_pass: int
    num_recomputed: int  # layers


class Passes(NamedTuple):
    """How a batch's blocks are divided."""

    num_passes: int
    blocks_per_pass: int


@dataclass(frozen=True)
class StepShape:
    """All that decides the size of a batch's tensors."""

    spec: DrafterSpec
    token_budget: int
    num_anchors: int
    precision: str
    needs_teacher: bool = False
    teacher_has_logits: bool = True  # false if only the architecture reads it, at a few tokens

    @property
    def has_teacher_logits(self) -> bool:
        return self.needs_teacher and self.teacher_has_logits

    @property
    def is_fp8(self) -> bool:
        return self.precision == "fp8"

    @property
    def element_size(self) -> int:
        return DTYPES[self.precision].itemsize

    @property
    def feature_width(self) -> int:
        """The columns of a batch's features: the taps, and the target's last layer if there is a teacher."""
        if self.needs_teacher:
            return self.spec.feature_size + self.spec.hidden_size
        return self.spec.feature_size

    @property
    def feature_bytes(self) -> int:
        return self.token_budget * self.feature_width * self.element_size

    def passes(self, memory_plan: MemoryPlan) -> Passes:
        """Divide the blocks evenly among as few passes as `memory_plan` allows."""
        max_blocks = max(1, memory_plan.slots_per_pass // self.spec.block_size)
        num_passes = math.ceil(self.num_anchors / max_blocks)
        multiple = FP8_ALIGNMENT if self.is_fp8 else 1
        return Passes(num_passes, math.ceil(self.num_anchors / (num_passes * multiple)) * multiple)

    def activation_bytes(self, memory_plan: MemoryPlan) -> int:
        """What a batch needs besides weights, gradients, optimizer state and features."""
        spec = self.spec
        num_layers = len(spec.patterns)
        num_blocks = self.passes(memory_plan).blocks_per_pass
        # A recomputed layer keeps the two halves of its input stream, and one such layer at a time has all the rest.
        num_saved_layers = min(num_layers, num_layers - memory_plan.num_recomputed + 1)
        per_slot = num_saved_layers * self._saved_per_slot_and_layer()
        per_slot += (2 * memory_plan.num_recomputed + _STREAM_COPIES) * spec.hidden_size
        per_token = _CONTEXT_COPIES * spec.hidden_size + _CONTEXT_KEY_COPIES * spec.key_size * num_layers
        elements = num_blocks * spec.block_size * per_slot + self._transient(num_blocks) + self.token_budget * per_token
        return int(_FRAGMENTATION * self.element_size * elements)

    def _saved_per_slot_and_layer(self) -> int:
        """The elements that a layer keeps for its backward pass."""
        spec = self.spec
        elements = 4 * spec.hidden_size  # the stream before each sublayer, plain and normed
        elements += 3 * spec.query_size  # the queries before and after RoPE, and attention's output
        elements += 4 * spec.key_size  # keys and values, as projected and as attended to
        elements += 3 * spec.intermediate_size  # gate, up and the activation
        if self.is_fp8:  # the inputs of three matmuls shrink, and attention's output gains a quantised copy
            elements += (spec.query_size - 2 * spec.hidden_size - spec.intermediate_size) // 2
        return elements + spec.architecture.extra_activations(spec)

    def _transient(self, num_blocks: int) -> float:
        """The elements of the largest short-lived peak: an MLP's backward pass, a chunk's logits or its loss."""
        spec = self.spec
        mlp = num_blocks * spec.block_size * 3 * spec.intermediate_size
        num_logits = num_blocks * spec.num_drafts * spec.vocab_size
        logits_per_chunk = num_logits // math.ceil(num_logits / LOGITS_PER_CHUNK["cuda"])
        logit_copies = 1.0
        if self.has_teacher_logits:
            logit_copies += 1
            if spec.architecture.needs.chunks and spec.architecture.num_candidates:
                logit_copies += 1  # for the candidates' log-probabilities
        if self.is_fp8:
            mlp += 3 * spec.intermediate_size * spec.hidden_size  # a weight gradient, before it is added to its sum
            logit_copies += 0.5  # the logits' gradient cannot take their place
        loss_terms = logits_per_chunk // spec.vocab_size * spec.architecture.loss_activations(spec)
        return max(mlp, logits_per_chunk * logit_copies, loss_terms)

    def target_activation_bytes(self, longest_document: int) -> int:
        """What one of the target's layers needs, going by the widths that the drafter has copied from it."""
        num_tokens = min(self.token_budget, max(TOKENS_AT_A_TIME, longest_document))
        per_token = 4 * self.spec.intermediate_size + 10 * self.spec.hidden_size
        return num_tokens * self.element_size * per_token

    def choose_memory_plan(self, free: float | None, recompute: bool | None) -> MemoryPlan:
        """Choose the fastest plan that fits into `free` bytes, or else the smallest.

        `free` is None where memory sets no limit. `recompute` is the value of --gradient-checkpointing.
        """
        num_layers = len(self.spec.patterns)
        num_slots = self.num_anchors * self.spec.block_size
        num_recomputed = num_layers if recompute else 0
        plans = [MemoryPlan(min(size, num_slots), num_recomputed) for size in _SLOTS_PER_PASS]
        if recompute is None:
            smallest_pass = plans[-1].slots_per_pass
            # Recomputing a single layer saves nothing.
            plans += [MemoryPlan(smallest_pass, count) for count in range(2, num_layers + 1)]
        for plan in plans:
            if free is None or self.activation_bytes(plan) < free:
                return plan
        return plans[-1]
