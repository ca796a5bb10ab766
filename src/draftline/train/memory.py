"""How much of a batch goes through the drafter at a time, and how many layers are recomputed.

Blocks do not see each other, so they can go forward and backward in several passes against one context. That bounds
the activations as recomputing does, but costs almost nothing until the passes get small. Recomputing comes last.
"""

from typing import NamedTuple

from draftline.drafter.spec import DrafterSpec
from draftline.kernels.head import LOGITS_PER_CHUNK

_SLOTS_PER_PASS = (16384, 8192, 4096)  # beyond the first, products get no faster


class Economy(NamedTuple):
    slots_per_pass: int
    num_recomputed: int


def activation_bytes(spec: DrafterSpec, token_budget: int, economy: Economy, element_size: int) -> int:
    """An upper estimate of what a batch needs besides weights, gradients, optimizer state and features."""
    num_layers, (queries, keys, _) = len(spec.sights), spec.qkv_sizes
    per_layer = 4 * spec.hidden_size + 4 * queries + 4 * keys + 3 * spec.intermediate_size
    per_layer += (spec.intermediate_size + 12 * spec.hidden_size) if spec.dflash2 else 0  # autograd keeps more
    num_held = min(num_layers, num_layers - economy.num_recomputed + 1)
    per_slot = num_held * per_layer + (2 * economy.num_recomputed + 8) * spec.hidden_size
    passing = max(
        economy.slots_per_pass * 4 * spec.intermediate_size + 3 * spec.intermediate_size * spec.hidden_size,
        min(economy.slots_per_pass * spec.vocab_size, LOGITS_PER_CHUNK["cuda"]) * 5 // 2,
    )
    per_token = 5 * spec.hidden_size + 9 * keys * num_layers
    return element_size * (economy.slots_per_pass * per_slot + passing + token_budget * per_token)


def target_activation_bytes(spec: DrafterSpec, num_tokens: int, element_size: int) -> int:
    """For one of the target's layers, whose widths the drafter has copied."""
    return num_tokens * element_size * (4 * spec.intermediate_size + 10 * spec.hidden_size)


def choose_economy(
    spec: DrafterSpec, token_budget: int, num_slots: int, element_size: int, free: int | None, recompute: bool | None
) -> Economy:
    """The fastest choice that fits into `free` bytes, or the smallest if none does. `recompute` is the user's word."""
    num_layers = len(spec.sights)
    choices = [Economy(min(size, num_slots), num_layers if recompute else 0) for size in _SLOTS_PER_PASS]
    if recompute is None:
        choices += [Economy(choices[-1].slots_per_pass, count) for count in range(2, num_layers + 1)]
    fitting = (one for one in choices if free is None or activation_bytes(spec, token_budget, one, element_size) < free)
    return next(fitting, choices[-1])
