"""What a batch needs in memory, how much of it goes through the drafter at a time, and how many layers are recomputed.

Blocks do not see each other, so they can go forward and backward in several passes against one context. That bounds
the activations as recomputing does, but costs almost nothing until the passes get small. Recomputing comes last.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from draftline.drafter.spec import DrafterSpec
from draftline.kernels.head import LOGITS_PER_CHUNK
from draftline.kernels.rows import FP8_ALIGNMENT
from draftline.system.hardware import DTYPES
from draftline.target.fast.features import TOKENS_AT_A_TIME

_SLOTS_PER_PASS = (16384, 8192, 4096)  # beyond the first, products get no faster
_FRAGMENTS = 1.1


class MemoryPlan(NamedTuple):
    slots_per_pass: int
    num_recomputed: int


@dataclass(frozen=True)
class StepShape:
    """All that decides the size of a batch's tensors."""

    spec: DrafterSpec
    token_budget: int
    num_anchors: int
    precision: str
    needs_teacher: bool = False

    @property
    def element_size(self) -> int:
        return DTYPES[self.precision].itemsize

    @property
    def feature_width(self) -> int:
        return self.spec.feature_size + self.needs_teacher * self.spec.hidden_size

    @property
    def feature_bytes(self) -> int:
        return self.token_budget * self.feature_width * self.element_size

    def passes(self, memory_plan: MemoryPlan) -> tuple[int, int]:
        """How many there are, and the blocks in each."""
        count = math.ceil(self.num_anchors / max(1, memory_plan.slots_per_pass // self.spec.block_size))
        multiple = FP8_ALIGNMENT if self.precision == "fp8" else 1
        return count, math.ceil(self.num_anchors / (count * multiple)) * multiple

    def activation_bytes(self, memory_plan: MemoryPlan) -> int:
        """What a batch needs besides weights, gradients, optimizer state and features."""
        spec, is_fp8, num_blocks = self.spec, self.precision == "fp8", self.passes(memory_plan)[1]
        hidden, wide, (queries, keys, _) = spec.hidden_size, spec.intermediate_size, spec.qkv_sizes
        num_layers, num_slots = len(spec.patterns), num_blocks * spec.block_size
        per_layer = 4 * hidden + 3 * queries + 4 * keys + 3 * wide
        per_layer += is_fp8 * (queries - 2 * hidden - wide) // 2
        per_layer += 5 * hidden * bool(spec.dflash2)  # the inputs and taps of four convolutions
        num_held = min(num_layers, num_layers - memory_plan.num_recomputed + 1)
        per_slot = num_held * per_layer + (2 * memory_plan.num_recomputed + 8) * hidden
        logits = (num_slots - num_blocks) * spec.vocab_size
        logits //= math.ceil(logits / LOGITS_PER_CHUNK["cuda"])
        passing = max(num_slots * 3 * wide + is_fp8 * 3 * wide * hidden, logits * (1 + self.needs_teacher + is_fp8 / 2))
        per_token = 5 * hidden + 9 * keys * num_layers
        return int(_FRAGMENTS * self.element_size * (num_slots * per_slot + passing + self.token_budget * per_token))

    def target_activation_bytes(self, longest_document: int) -> int:
        """For one of the target's layers, whose widths the drafter has copied."""
        num_tokens = min(self.token_budget, max(TOKENS_AT_A_TIME, longest_document))
        return num_tokens * self.element_size * (4 * self.spec.intermediate_size + 10 * self.spec.hidden_size)

    def choose_memory_plan(self, free: float | None, recompute: bool | None) -> MemoryPlan:
        """The fastest choice that fits into `free` bytes, or else the smallest. `recompute` is the user's word."""
        num_layers, num_slots = len(self.spec.patterns), self.num_anchors * self.spec.block_size
        choices = [MemoryPlan(min(size, num_slots), num_layers if recompute else 0) for size in _SLOTS_PER_PASS]
        if recompute is None:
            choices += [MemoryPlan(choices[-1].slots_per_pass, count) for count in range(2, num_layers + 1)]
        return next((one for one in choices if free is None or self.activation_bytes(one) < free), choices[-1])
