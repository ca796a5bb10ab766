"""The seconds and bytes that each role needs on a card, counted from shapes.

Time is the sum of three terms: matrix products at the card's sustained rate, the other kernels' traffic at its
bandwidth, and a fixed price for each launch. The constants come from profiles on an H100.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from draftline.drafter.model import Drafter
from draftline.drafter.parameters import treatment_of
from draftline.forecast.memory import MemoryPlan, StepShape
from draftline.kernels.muon import ELEMENTS_PER_STACK
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import DTYPES
from draftline.target.features import takes_fast_path
from draftline.target.hf.model import decoder_layers
from draftline.target.source import Source
from draftline.target.weights import skeleton

_SECONDS_PER_LAUNCH = 4e-6  # within a CUDA graph
_SECONDS_PER_CALL = 15e-6  # from Python
_ATTENTION_SHARE = 0.4  # of the products' rate
_TILE = 128  # attention pays for about this many keys more than it sees, and a product for as much more depth
_UNFUSED = 3  # times the traffic, where PyTorch's own operations run in place of our kernels


def _seconds(card: DeviceSpec, flops: Counter[str], depth: int, traffic: float, num_launches: float) -> float:
    """`flops` by number format, in products that are about `depth` deep."""
    matmuls = sum(count / card.tflops[precision] for precision, count in flops.items()) / 1e12
    launch = _SECONDS_PER_LAUNCH if card.is_gpu else _SECONDS_PER_CALL
    return matmuls * (1 + card.is_gpu * _TILE / depth) + traffic / card.bandwidth + num_launches * launch


def _wide(precision: str) -> str:
    """The format of all that FP8 leaves alone."""
    return "bf16" if precision == "fp8" else precision


class _Census(NamedTuple):
    num_weights: int
    largest: int
    in_muon: int
    muon_flops: int


@dataclass(frozen=True)
class DrafterCost:
    shape: StepShape
    optimizer: str
    card: DeviceSpec

    @cached_property
    def census(self) -> _Census:
        weights = dict(Drafter(self.shape.spec, torch.device("meta"), torch.float32).named_parameters())
        matrices = [
            sorted(part.shape)
            for name, weight in weights.items()
            if treatment_of(name, weight, self.optimizer) == "muon"
            for part in weight.chunk(2 if "gate_up" in name else 1)
        ]
        sizes = [weight.numel() for weight in weights.values()]
        flops = sum(5 * (4 * short * short * long + 2 * short**3) for short, long in matrices)
        return _Census(sum(sizes), max(sizes), sum(map(math.prod, matrices)), flops)

    def batch_seconds(self, memory_plan: MemoryPlan, num_anchors: float, context: float) -> float:
        """Forward and backward for a batch that has `num_anchors`, with `context` tokens before each on average."""
        shape, spec, is_fp8 = self.shape, self.shape.spec, self.shape.precision == "fp8"
        hidden, wide, (queries, keys, _) = spec.hidden_size, spec.intermediate_size, spec.qkv_sizes
        most_passes, pass_size = shape.passes(memory_plan)
        num_passes = min(most_passes, math.ceil(num_anchors / pass_size))
        num_slots, num_layers = num_passes * pass_size * spec.block_size, len(spec.patterns)
        layer_runs = num_layers + memory_plan.num_recomputed / 3
        layer_weights = hidden * (2 * queries + 2 * keys + 3 * wide)
        logits = num_passes * pass_size * (spec.block_size - 1) * spec.vocab_size
        seen = sum(min(context, pattern.window or context) + _TILE for pattern in spec.patterns)

        flops = Counter({shape.precision: int(6 * num_slots * layer_runs * layer_weights)})
        flops[shape.precision] += (4 + 2 * shape.needs_teacher) * logits * hidden
        flops[_wide(shape.precision)] += int(
            shape.token_budget * hidden * (4 * spec.feature_size + 12 * num_layers * keys)
            + 14 * num_slots * queries * seen / _ATTENTION_SHARE
        )
        rows = num_slots * layer_runs * (16 * hidden + 8 * wide + 8 * (queries + keys))
        elements = (rows + (3 + 3 * shape.needs_teacher) * logits) * (1 if self.card.is_gpu else _UNFUSED)
        elements += num_passes * shape.token_budget * num_layers * 20 * keys
        num_launches = num_passes * (layer_runs * 45 + 80) + 12 * num_layers
        if sizes := spec.dflash2:
            num_taps = 4 * sizes.conv_kernel_size * hidden // sizes.conv_group_size
            flops[_wide(shape.precision)] += int(6 * num_slots * hidden * (layer_runs * num_taps + sizes.selector_rank))
            elements += num_slots * layer_runs * 40 * hidden + 2 * logits
            elements += 16 * sizes.selector_rank * (num_slots * sizes.selector_top_k + num_passes * spec.vocab_size)
            num_launches += num_passes * (layer_runs * 26 + 100)
        traffic = elements * shape.element_size
        if is_fp8:  # the backward products' operands are transposed, and their results added by another kernel
            traffic += num_layers * (num_slots * 8 * (2 * hidden + wide + queries) + 12 * num_passes * layer_weights)
            num_launches += 30 * num_passes * num_layers
        return _seconds(self.card, flops, hidden, traffic, num_launches)

    def update_seconds(self, num_drafters: int) -> float:
        """On the rank with the largest share, and without the exchange of gradients and weights."""
        census, share = self.census, self._largest_share(num_drafters)
        flops = Counter({_wide(self.shape.precision): int(share * census.muon_flops)})
        traffic = share * (38 * census.num_weights + 60 * census.in_muon)
        seconds = _seconds(self.card, flops, self.shape.spec.hidden_size, traffic, 200 if census.in_muon else 10)
        if self.shape.precision == "fp8":  # every rank quantises all the matrices again, outside any graph
            seconds += max(
                3 * census.num_weights / self.card.bandwidth, 12 * len(self.shape.spec.patterns) * _SECONDS_PER_CALL
            )
        return seconds

    @property
    def exchanged_bytes(self) -> int:
        """That pass each link in a step: all gradients to their owners, and all weights back."""
        return self.census.num_weights * (4 + self.shape.element_size)

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.census.num_weights - 4 * self.census.in_muon

    def resident_bytes(self, num_drafters: int) -> int:
        """Weights, gradients, optimizer state, the head and one batch's features."""
        shape, census, share = self.shape, self.census, self._largest_share(num_drafters)
        state = share * (self.checkpoint_bytes - 4 * census.num_weights * (shape.precision == "fp32"))
        muon = 10 * min(ELEMENTS_PER_STACK, share * census.in_muon)
        head = shape.spec.vocab_size * shape.spec.hidden_size * shape.element_size
        quantised = census.num_weights * (shape.precision == "fp8")
        return int(self.exchanged_bytes + quantised + state + muon + head + shape.feature_bytes)

    def _largest_share(self, num_drafters: int) -> float:
        return max(1 / num_drafters, self.census.largest / self.census.num_weights)


class TargetCost:
    def __init__(self, source: Source, last_tap: int, precision: str, card: DeviceSpec) -> None:
        self.text, self.precision, self.card = source.text, precision, card
        self.has_fast_path, self.num_layers = takes_fast_path(source), last_tap + 1
        model, element_size = skeleton(source), DTYPES[precision].itemsize
        weights = dict(decoder_layers(model)[: self.num_layers].named_parameters())
        in_layers = sum(weight.numel() for weight in weights.values())
        in_experts = sum(weight.numel() for name, weight in weights.items() if ".experts." in name)
        num_experts = getattr(self.text, "num_experts", None) or getattr(self.text, "num_local_experts", None) or 1
        idle_share = max(0.0, 1 - (getattr(self.text, "num_experts_per_tok", None) or 1) / num_experts)
        self.num_active = in_layers - int(idle_share * in_experts)
        self.num_weights = sum(weight.numel() for weight in model.parameters())
        # A quantised checkpoint on the general path stays as it is stored, in about half a byte for each weight.
        is_packed = source.quantisation not in (None, "fp8")
        per_weight = 0.5 if is_packed else 1 if precision == "fp8" else element_size
        self.resident_bytes = int(per_weight * in_layers) + model.get_input_embeddings().weight.numel() * element_size
        self.stored_bytes = int(self.num_weights * (0.5 if is_packed else 1 if source.quantisation else 2))

    def batch_seconds(self, num_tokens: int, context: float) -> float:
        text, hidden = self.text, self.text.hidden_size
        kinds = (getattr(text, "layer_types", None) or ["full_attention"] * self.num_layers)[: self.num_layers]
        num_recurrent = kinds.count("linear_attention")
        heads = getattr(text, "num_attention_heads", 1)
        queries = heads * (getattr(text, "head_dim", None) or hidden // heads)
        values = getattr(text, "linear_num_value_heads", 0) * getattr(text, "linear_value_head_dim", 0)

        flops = Counter({self.precision: 2 * num_tokens * self.num_active})
        attention = 4 * num_tokens * queries * (context + _TILE) * (self.num_layers - num_recurrent)
        flops[_wide(self.precision)] += int(attention / _ATTENTION_SHARE)
        elements = num_tokens * (20 * hidden * self.num_layers + 30 * values * num_recurrent)
        is_fused = self.has_fast_path and self.card.is_gpu
        traffic = elements * DTYPES[self.precision].itemsize * (1 if is_fused else _UNFUSED)
        seconds = _seconds(self.card, flops, hidden, traffic, 12 * self.num_layers)
        return seconds if is_fused else max(seconds, 50 * self.num_layers * _SECONDS_PER_CALL)
