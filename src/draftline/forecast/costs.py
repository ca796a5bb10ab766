"""The seconds and bytes that each role needs on a device, counted from shapes.

    seconds = matmul FLOPs / sustained rate + other kernels' traffic / bandwidth + launches · price of a launch

A matmul takes 2 FLOPs for each weight and row, and as many again for each of its two gradients. The constants for
traffic and launches come from profiles on Hopper GPUs.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from draftline.drafter.arch.protocol import BatchWork
from draftline.drafter.model import Drafter
from draftline.drafter.parameters import Treatment, choose_treatments, count_muon_matrices
from draftline.forecast.experts import routing_seconds
from draftline.forecast.memory import MemoryPlan, StepShape
from draftline.kernels.muon import ELEMENTS_PER_STACK
from draftline.system.gpus import DeviceSpec
from draftline.system.hardware import DTYPES
from draftline.target.audit import is_dequantised_on_loading
from draftline.target.features import takes_fast_path
from draftline.target.sizes import stored_sizes
from draftline.target.skeleton import decoder_layers, find_decoder, skeleton
from draftline.target.source import Source

_SECONDS_PER_LAUNCH = 4e-6  # within a CUDA graph
_SECONDS_PER_CALL = 15e-6  # from Python
_ATTENTION_EFFICIENCY = 0.4  # its share of the matmuls' rate
_TARGET_ATTENTION_EFFICIENCY = 0.65  # which is higher, with long causal runs of keys and no backward pass
_TILE = 128  # attention pays for about this many keys more than it sees, and a matmul for as much more depth
_UNFUSED_TRAFFIC = 3  # times as much, where PyTorch's own operations run in place of our kernels
_FP32_BYTES = 4

# FLOPs for each weight and row.
_FORWARD = 2
_FORWARD_AND_ONE_GRADIENT = 4  # where either the weight or the input is frozen
_FORWARD_AND_BACKWARD = 6
# FLOPs for each query channel and key: two matmuls forward, and five more backward.
_ATTENTION_FORWARD = 4
_ATTENTION_FORWARD_AND_BACKWARD = 14

# A drafter's batch. "Accesses" are the reads and writes of an element by kernels other than matmuls.
_HIDDEN_ACCESSES = 16  # for each slot and layer, as are the next two
_MLP_ACCESSES = 8
_QUERY_KEY_ACCESSES = 8
_LOGIT_ACCESSES = 3  # and as many again for a teacher's
_CONTEXT_KEY_ACCESSES = 20  # for each token, layer and pass
_LAUNCHES_PER_LAYER = 45  # in each pass
_LAUNCHES_PER_PASS = 80  # for the masks, the head and the loss
_CONTEXT_LAUNCHES_PER_LAYER = 12
_FP8_TRANSPOSE_BYTES = 8  # for each element of a matmul's input
_FP8_ACCUMULATE_BYTES = 12  # for each weight, in each pass
_FP8_LAUNCHES_PER_LAYER = 30  # in each pass

# A drafter's update.
_SYMMETRIC_MATMUL_GPUS = ("h100", "h200", "b200")  # which compute one triangle of a symmetric result
_UPDATE_BYTES = 38  # traffic for each weight
_MUON_UPDATE_BYTES = 10  # further traffic for each weight under Muon
_MUON_WORKSPACE_BYTES = 10  # memory for each element of the stack being orthogonalised
_ADAMW_LAUNCHES = 10
_MUON_LAUNCHES = 110
_QUANTISE_BYTES = 3  # for each weight: read in bf16, written in FP8
_QUANTISE_CALLS_PER_LAYER = 12

# A target's batch, for each layer.
_TARGET_HIDDEN_ACCESSES = 20
_TARGET_RECURRENT_ACCESSES = 20  # of the values of a Gated DeltaNet layer
_TARGET_LAUNCHES = 12
_TARGET_UNFUSED_CALLS = 50


def _seconds(device: DeviceSpec, flops: Counter[str], depth: int, traffic: float, num_launches: float) -> float:
    """The time for `flops` by number format, in matmuls that are about `depth` deep, and `traffic` in bytes."""
    matmul_seconds = sum(count / device.tflops[precision] for precision, count in flops.items()) / 1e12
    seconds_per_launch = _SECONDS_PER_CALL
    if device.is_gpu:
        matmul_seconds *= 1 + _TILE / depth
        seconds_per_launch = _SECONDS_PER_LAUNCH
    return matmul_seconds + traffic / device.bandwidth + num_launches * seconds_per_launch


def _unquantised(precision: str) -> str:
    """The number format of all that FP8 leaves alone."""
    return "bf16" if precision == "fp8" else precision


class WeightCounts(NamedTuple):
    """How many weights a drafter has, and what Muon does with them."""

    num_weights: int
    largest_parameter: int
    num_muon_weights: int
    muon_flops: int  # in one update


@dataclass(frozen=True)
class DrafterCost:
    """The cost of training a drafter on one device."""

    shape: StepShape
    optimizer: str
    device: DeviceSpec

    @cached_property
    def census(self) -> WeightCounts:
        """Count the weights of a drafter that has no storage."""
        drafter = Drafter(self.shape.spec, torch.device("meta"), torch.float32)
        treatments = choose_treatments(drafter, self.optimizer)
        num_muon_weights = 0
        muon_flops = 0
        num_triangles = 2
        if any(name in self.device.name.lower() for name in _SYMMETRIC_MATMUL_GPUS):
            num_triangles = 1
        for name, parameter in drafter.named_parameters():
            if treatments[name] != Treatment.MUON:
                continue
            num_muon_weights += parameter.numel()
            for matrix in parameter.chunk(count_muon_matrices(name)):
                short, long = sorted(matrix.shape)
                # The matrix is multiplied twice. Its two Gram matrices, and 14 matmuls of that size, are symmetric.
                muon_flops += 4 * short * short * long + num_triangles * (2 * short * short * long + 14 * short**3)
        sizes = [parameter.numel() for parameter in drafter.parameters()]
        return WeightCounts(sum(sizes), max(sizes), num_muon_weights, muon_flops)

    def batch_seconds(self, memory_plan: MemoryPlan, num_anchors: float, context: float) -> float:
        """Forward and backward for a batch that has `num_anchors`, with `context` tokens before each on average."""
        shape = self.shape
        spec = shape.spec
        num_layers = len(spec.patterns)
        work = self._work(memory_plan, num_anchors)
        extra = spec.architecture.extra_cost(spec, work)

        flops = self._backbone_flops(work, context)
        flops[_unquantised(shape.precision)] += int(extra.flops)
        traffic = (self._backbone_accesses(work) + extra.elements) * shape.element_size
        num_launches = work.num_passes * (work.layer_runs * _LAUNCHES_PER_LAYER + _LAUNCHES_PER_PASS)
        num_launches += _CONTEXT_LAUNCHES_PER_LAYER * num_layers + extra.num_launches
        if shape.is_fp8:  # the backward matmuls' operands are transposed, and their results added by another kernel
            matmul_inputs = 2 * spec.hidden_size + spec.intermediate_size + spec.query_size
            transposing = _FP8_TRANSPOSE_BYTES * work.num_slots * matmul_inputs
            accumulating = _FP8_ACCUMULATE_BYTES * work.num_passes * self._weights_per_layer
            traffic += num_layers * (transposing + accumulating)
            num_launches += _FP8_LAUNCHES_PER_LAYER * work.num_passes * num_layers
        return _seconds(self.device, flops, spec.hidden_size, traffic, num_launches)

    def update_seconds(self, num_drafters: int) -> float:
        """The optimizer's time on the rank with the largest shard, without the exchange of gradients and weights."""
        counts = self.census
        spec = self.shape.spec
        share = self._largest_share(num_drafters)
        flops = Counter({_unquantised(self.shape.precision): int(share * counts.muon_flops)})
        traffic = share * (_UPDATE_BYTES * counts.num_weights + _MUON_UPDATE_BYTES * counts.num_muon_weights)
        num_launches = _MUON_LAUNCHES if counts.num_muon_weights else _ADAMW_LAUNCHES
        seconds = _seconds(self.device, flops, spec.hidden_size, traffic, num_launches)
        if self.shape.is_fp8:  # every rank quantises all the matrices again, outside any graph
            device_seconds = _QUANTISE_BYTES * counts.num_weights / self.device.bandwidth
            host_seconds = _QUANTISE_CALLS_PER_LAYER * len(spec.patterns) * _SECONDS_PER_CALL
            seconds += max(device_seconds, host_seconds)
        return seconds

    @property
    def exchanged_bytes(self) -> int:
        """The bytes that pass each link in a step: all gradients to their owners, and all weights back."""
        return self.census.num_weights * (_FP32_BYTES + self.shape.element_size)

    @property
    def checkpoint_bytes(self) -> int:
        """The optimizer's state: a master weight and two moments, of which Muon has only one."""
        return _FP32_BYTES * (3 * self.census.num_weights - self.census.num_muon_weights)

    def resident_bytes(self, num_drafters: int) -> int:
        """What a rank always holds: weights, gradients, optimizer state, the head and one batch's features."""
        shape = self.shape
        counts = self.census
        share = self._largest_share(num_drafters)
        weights_and_gradients = self.exchanged_bytes
        if shape.is_fp8:
            weights_and_gradients += counts.num_weights  # the quantised copies
        state = self.checkpoint_bytes
        if shape.precision == "fp32":
            state -= _FP32_BYTES * counts.num_weights  # the weights are their own masters
        muon_workspace = _MUON_WORKSPACE_BYTES * min(ELEMENTS_PER_STACK, share * counts.num_muon_weights)
        head = shape.spec.vocab_size * shape.spec.hidden_size * shape.element_size
        if shape.spec.architecture.needs.embedding:
            head *= 2  # the embedding is as large
        return int(weights_and_gradients + share * state + muon_workspace + head + shape.feature_bytes)

    @property
    def _weights_per_layer(self) -> int:
        spec = self.shape.spec
        return spec.hidden_size * (2 * spec.query_size + 2 * spec.key_size + 3 * spec.intermediate_size)

    def _work(self, memory_plan: MemoryPlan, num_anchors: float) -> BatchWork:
        """Count a batch's work. A pass is paid in full, or skipped if it would only pad."""
        spec = self.shape.spec
        max_passes, blocks_per_pass = self.shape.passes(memory_plan)
        num_passes = min(max_passes, math.ceil(num_anchors / blocks_per_pass))
        num_blocks = num_passes * blocks_per_pass
        return BatchWork(
            num_passes=num_passes,
            num_slots=num_blocks * spec.block_size,
            num_logits=num_blocks * spec.num_drafts * spec.vocab_size,
            layer_runs=len(spec.patterns) + memory_plan.num_recomputed / 3,
        )

    def _backbone_flops(self, work: BatchWork, context: float) -> Counter[str]:
        """By number format. Only the layers' and the head's matmuls run in FP8."""
        shape = self.shape
        spec = shape.spec
        layers = _FORWARD_AND_BACKWARD * work.num_slots * work.layer_runs * self._weights_per_layer
        head = _FORWARD_AND_ONE_GRADIENT * work.num_logits * spec.hidden_size
        if shape.has_teacher_logits:
            head += _FORWARD * work.num_logits * spec.hidden_size

        context_fc = _FORWARD_AND_ONE_GRADIENT * spec.feature_size
        context_keys_values = _FORWARD_AND_BACKWARD * len(spec.patterns) * 2 * spec.key_size
        context_flops = shape.token_budget * spec.hidden_size * (context_fc + context_keys_values)
        keys_seen = sum(min(context, pattern.window or context) + _TILE for pattern in spec.patterns)
        attention = _ATTENTION_FORWARD_AND_BACKWARD * work.num_slots * spec.query_size * keys_seen

        flops = Counter({shape.precision: int(layers) + head})
        flops[_unquantised(shape.precision)] += int(context_flops + attention / _ATTENTION_EFFICIENCY)
        return flops

    def _backbone_accesses(self, work: BatchWork) -> float:
        """The elements that kernels other than matmuls read or write."""
        shape = self.shape
        spec = shape.spec
        per_slot_and_layer = (
            _HIDDEN_ACCESSES * spec.hidden_size
            + _MLP_ACCESSES * spec.intermediate_size
            + _QUERY_KEY_ACCESSES * (spec.query_size + spec.key_size)
        )
        logits = _LOGIT_ACCESSES * work.num_logits
        if shape.has_teacher_logits:
            logits *= 2
        accesses = work.num_slots * work.layer_runs * per_slot_and_layer + logits
        if not self.device.is_gpu:
            accesses *= _UNFUSED_TRAFFIC
        context_keys = shape.token_budget * len(spec.patterns) * spec.key_size
        return accesses + work.num_passes * _CONTEXT_KEY_ACCESSES * context_keys

    def _largest_share(self, num_drafters: int) -> float:
        """The share of the weights that the busiest rank owns. Parameters are never split."""
        return max(1 / num_drafters, self.census.largest_parameter / self.census.num_weights)


class TargetCost:
    """The cost of computing features on one device, which runs the target's layers up to `last_tap`."""

    def __init__(self, source: Source, last_tap: int, precision: str, device: DeviceSpec) -> None:
        self.text = source.text
        self.precision = precision
        self.device = device
        self.has_fast_path = takes_fast_path(source)
        self.num_layers = last_tap + 1

        model = skeleton(source)
        parameters = dict(decoder_layers(model)[: self.num_layers].named_parameters())
        layer_weights = sum(parameter.numel() for parameter in parameters.values())
        expert_weights = sum(parameter.numel() for name, parameter in parameters.items() if ".experts." in name)
        self.num_active = layer_weights - int(_idle_expert_share(self.text) * expert_weights)
        self.num_weights = sum(parameter.numel() for parameter in model.parameters())

        sizes = stored_sizes(source, model)
        self.stored_bytes = int(sum(sizes.values()))
        if source.quantisation and not is_dequantised_on_loading(source):
            layer_bytes = int(sum(sizes[parameter] for parameter in parameters.values()))
        elif precision == "fp8":
            layer_bytes = layer_weights
        else:
            layer_bytes = layer_weights * DTYPES[precision].itemsize
        # Gemma 4 has a second table, with a row for each token and layer.
        tables = [module.weight for module in find_decoder(model).children() if isinstance(module, torch.nn.Embedding)]
        embedding_weights = sum(table.numel() for table in {*tables, model.get_input_embeddings().weight})
        self.resident_bytes = layer_bytes + embedding_weights * DTYPES[precision].itemsize

    def batch_seconds(self, num_tokens: int, context: float) -> float:
        """The features of `num_tokens`, with `context` tokens before each on average."""
        text = self.text
        layer_types = getattr(text, "layer_types", None) or []
        num_recurrent = layer_types[: self.num_layers].count("linear_attention")
        num_heads = getattr(text, "num_attention_heads", 1)
        query_size = num_heads * (getattr(text, "head_dim", None) or text.hidden_size // num_heads)
        value_size = getattr(text, "linear_num_value_heads", 0) * getattr(text, "linear_value_head_dim", 0)

        flops = Counter({self.precision: _FORWARD * num_tokens * self.num_active})
        attention = _ATTENTION_FORWARD * num_tokens * query_size * (context + _TILE) * (self.num_layers - num_recurrent)
        flops[_unquantised(self.precision)] += int(attention / _TARGET_ATTENTION_EFFICIENCY)
        accesses_per_token = _TARGET_HIDDEN_ACCESSES * text.hidden_size * self.num_layers
        accesses_per_token += _TARGET_RECURRENT_ACCESSES * value_size * num_recurrent
        traffic = num_tokens * accesses_per_token * DTYPES[self.precision].itemsize
        num_launches = _TARGET_LAUNCHES * self.num_layers
        if self.has_fast_path and self.device.is_gpu:
            routing = routing_seconds(text, self.num_layers, self.precision, self.device, num_tokens)
            return _seconds(self.device, flops, text.hidden_size, traffic, num_launches) + routing
        device_seconds = _seconds(self.device, flops, text.hidden_size, _UNFUSED_TRAFFIC * traffic, num_launches)
        host_seconds = _TARGET_UNFUSED_CALLS * self.num_layers * _SECONDS_PER_CALL
        return max(device_seconds, host_seconds)


def _idle_expert_share(text: Any) -> float:
    """The share of a layer's experts that a token does not use."""
    num_experts = _first_count(text, "num_experts", "num_local_experts", "n_routed_experts")
    num_used = _first_count(text, "num_experts_per_tok", "top_k_experts")
    return max(0.0, 1 - num_used / num_experts)


def _first_count(text: Any, *names: str) -> int:
    """The first of these settings that a config has, or 1. Each family has its own names."""
    for name in names:
        if count := getattr(text, name, None):
            return count
    return 1
