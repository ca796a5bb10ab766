"""LiLiCorr (arXiv 2608.20530): a small network chooses among each slot's top-k tokens, given the choice before.

`correlator` has the network, whose scores replace the backbone's logits. The backbone has `convolution`'s wrappers.
With π the softmax of a slot's k scores given the true predecessor, y the label and z the target's logits, training
adds to the backbone's loss

    0.25 · -ln π(y) + 0.25 · Σ_v π(v) · max(0, z[y] - z[v])

for the slots that decoding can get right: those whose label and earlier tokens are all candidates. These terms have
the slot weights of the backbone's, where the paper takes a plain mean, which would depend on how a step is divided.
A blocks, N drafts in a block, H hidden size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.arch import convolution
from draftline.drafter.arch.correlator import Candidates, Correlator, CorrelatorSizes, attention_bias
from draftline.drafter.arch.dflash import DFlash, weigh_head_result
from draftline.drafter.arch.layouts import GgufLayout, Tensors
from draftline.drafter.arch.output_modules import add_gradients, scaled_width
from draftline.drafter.arch.protocol import (
    Architecture,
    BatchWork,
    DraftInputs,
    DraftLosses,
    Drafts,
    ExtraCost,
    LossInputs,
    Needs,
)
from draftline.drafter.arch.wrapping import SublayerWrapper
from draftline.kernels.head import BestLogProbs, HeadResult

if TYPE_CHECKING:
    from draftline.drafter.spec import DrafterSpec

_NAME = "lilicorr"  # of the network's module, and the prefix of its config keys
_CHOICE_WEIGHT = 0.25
_PENALTY_WEIGHT = 0.25
_PUBLISHED = CorrelatorSizes()
_MIN_WIDTH_FOR_ALL_HEADS = 512
_TABLES = ("slot_embedding", "rank_embedding")
_GGUF_KEEPS_NAMES = (
    *_TABLES,
    "attention_bias",
    "token_proj",
    "pass_hidden_proj",
    "context_proj",
    "output_norm",
    "anchor_norm",
    "factor_input_proj",
    "out_head",
    "in_head",
    "anchor_out_head",
)
_GGUF_LAYER_NAMES = {
    "attn_norm": "attn_norm",
    "attn.out_proj": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

# For the forecast. Rows are counted for each candidate: those that are read or written, and those kept for backward.
_TOP_K_READS = 11  # of every logit; fitted to whole steps
_HIDDEN_ROWS_MOVED = 12  # of H: its embedding, and its row of the head
_HIDDEN_ROWS_KEPT = 3
_ROWS_MOVED = 80  # of the network's width, outside its layers
_ROWS_KEPT = 14
_LAYER_ROWS_MOVED = 160
_LAYER_ROWS_KEPT = 12
_SCORE_ACCESSES = 14  # of each attention score
_LAUNCHES = 260  # in each pass
_LAUNCHES_PER_LAYER = 90


@dataclass(frozen=True)
class LiLiCorr(DFlash):
    """The convolutions' sizes are named as in a drafter's config, and are None in a drafter that has none."""

    sizes: CorrelatorSizes = _PUBLISHED
    conv_kernel_size: int | None = 2
    conv_group_size: int | None = 16

    name: ClassVar[str] = _NAME
    title: ClassVar[str] = "LiLiCorr"
    class_name: ClassVar[str] = "LiLiCorrDraftModel"
    served_by: ClassVar[str] = "vLLM 0.35 (not 0.26), SGLang 1.0 and llama.cpp"
    gguf_marker: ClassVar[str | None] = f"{_NAME}.in_head.weight"
    needs: ClassVar[Needs] = Needs(chunks=True, teacher=True, embedding=True, context_rows=True, whole_blocks=True)
    lookup_tables: ClassVar[tuple[str, ...]] = ("relative_slot_bias", "feature_mlp.up_proj.weight")

    @property
    def num_candidates(self) -> int:
        return self.sizes.candidate_topk

    @classmethod
    def starting_from(cls, spec: DrafterSpec) -> Architecture | None:
        """Another LiLiCorr drafter keeps its sizes, and a plain one gets those that suit its width."""
        if isinstance(spec.architecture, LiLiCorr):
            return spec.architecture
        if spec.architecture == DFlash():
            return cls(_choose_sizes(spec), conv_group_size=math.gcd(cls.conv_group_size or 0, spec.hidden_size))
        return None

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Architecture:
        sizes = CorrelatorSizes(*(values[f"{_NAME}_{name}"] for name in CorrelatorSizes._fields))
        return cls(sizes, values.get("conv_kernel_size"), values.get("conv_group_size"))

    def extend_config(self, config: dict[str, Any]) -> None:
        for name, value in self.sizes._asdict().items():
            config["dflash_config"][f"{_NAME}_{name}"] = value
        config["dflash_config"].update(self._convolution_sizes())

    def _convolution_sizes(self) -> dict[str, int]:
        if self.conv_kernel_size is None or self.conv_group_size is None:
            return {}
        return {"conv_kernel_size": self.conv_kernel_size, "conv_group_size": self.conv_group_size}

    @classmethod
    def from_gguf(cls, keys: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Architecture:
        mlp_ratio = keys[f"{_NAME}.mlp_hidden_size"] / keys[f"{_NAME}.hidden_size"]
        values = {**keys, f"{_NAME}.mlp_ratio": mlp_ratio}
        sizes = CorrelatorSizes(*(values[f"{_NAME}.{name}"] for name in CorrelatorSizes._fields))
        return cls(sizes, keys.get("dflash.conv_kernel_size"), keys.get("dflash.conv_group_size"))

    def gguf_layout(self, spec: DrafterSpec) -> GgufLayout:
        sizes = self.sizes
        if not _fits_llama_cpp(sizes.candidate_topk, spec.hidden_size):
            return GgufLayout(refusal=f"{sizes.candidate_topk} candidates at a hidden size of {spec.hidden_size}")
        if sizes.num_layers > len(spec.patterns):
            return GgufLayout(refusal="more LiLiCorr layers than drafter layers")
        keys = {f"{_NAME}.{name}": value for name, value in sizes._asdict().items() if name != "mlp_ratio"}
        keys[f"{_NAME}.mlp_hidden_size"] = sizes.mlp_size
        for name, size in self._convolution_sizes().items():
            keys[f"dflash.{name}"] = size
        return GgufLayout(
            keys,
            names=_gguf_names(len(spec.patterns), sizes.num_layers),
            float32=(f"{_NAME}.",),
            pack=partial(_pack_gguf, num_candidates=sizes.candidate_topk),
            unpack=partial(_unpack_gguf, num_candidates=sizes.candidate_topk),
        )

    def make_wrapper(self, spec: DrafterSpec) -> SublayerWrapper | None:
        if self.conv_kernel_size is None or self.conv_group_size is None:
            return None
        return convolution.Convolution(spec.hidden_size, self.conv_kernel_size, self.conv_group_size)

    def make_output_modules(self, spec: DrafterSpec) -> dict[str, nn.Module]:
        return {_NAME: Correlator(self.sizes, spec.hidden_size, spec.block_size, spec.norm_eps)}

    @staticmethod
    def initial_weight(name: str, shape: torch.Size, head: Tensor) -> Tensor | None:
        if name.startswith(f"{_NAME}.") and name.endswith(("bias", *_TABLES)):
            return torch.zeros(shape)
        return convolution.initial_weight(name, shape)

    def loss(self, inputs: LossInputs) -> DraftLosses:
        """The backbone's loss plus the network's. The network decides what is correct."""
        labels = inputs.blocks.labels.flatten()
        result, log_probs = inputs.head.with_log_probs(inputs.head_input, labels, inputs.teacher, inputs.with_gradient)
        backbone = weigh_head_result(inputs, result)
        candidates = _training_candidates(inputs, result, log_probs)
        penalties = _penalties(inputs, log_probs).view_as(candidates.log_probs)
        with torch.set_grad_enabled(inputs.with_gradient):
            choice_losses, correct = _choice_loss(inputs, candidates, result, penalties)
        drafts = backbone._replace(losses=backbone.losses + choice_losses.flatten(), correct=correct.flatten())
        if not inputs.with_gradient:
            return drafts

        leaves = [candidates.log_probs, candidates.hidden, candidates.context_rows, *inputs.gradients]
        parts = torch.autograd.grad(choice_losses, leaves, backbone.weights.values)
        grad_log_probs, grad_hidden, grad_context_rows, *grad_parameters = parts
        add_gradients(inputs.gradients.values(), grad_parameters)
        drafts.grad_hidden.add_(log_probs.backward(grad_log_probs.flatten(0, 1))).add_(grad_hidden.flatten(0, 1))
        return drafts._replace(grad_context_rows=grad_context_rows)

    def choose_drafts(self, inputs: DraftInputs) -> Drafts:
        """Choose from left to right, each slot among its top-k tokens."""
        correlator = inputs.modules[_NAME]
        assert isinstance(correlator, Correlator) and inputs.context_row is not None
        log_probs, tokens = inputs.logits.float().log_softmax(1).topk(self.num_candidates)
        has_context = tokens.new_ones(1, dtype=torch.bool)
        embedded = inputs.embedding[tokens]
        factors = correlator(
            Candidates(embedded[None], log_probs[None], inputs.hidden[None], inputs.context_row, has_context)
        )
        all_outgoing = correlator.outgoing(factors.states[0])

        scores = torch.full_like(inputs.logits, -torch.inf, dtype=torch.float32)
        outgoing = factors.start[0]
        path: list[int] = []
        for slot, slot_tokens in enumerate(tokens.tolist()):
            scores[slot, tokens[slot]] = correlator.scores(outgoing, factors.incoming[0, slot])
            path += inputs.choose(scores[slot : slot + 1])
            outgoing = all_outgoing[slot, slot_tokens.index(path[-1])]
        return Drafts(path, scores)

    def extra_cost(self, spec: DrafterSpec, work: BatchWork) -> ExtraCost:
        sizes = self.sizes
        width = sizes.hidden_size
        num_keys = spec.num_drafts * sizes.candidate_topk
        num_rows = work.num_slots // spec.block_size * num_keys
        layer_multiplies = width * (4 * width + 2 * sizes.mlp_size + 2 * num_keys)
        multiplies = width * (spec.hidden_size + 3 * width + sizes.factor_dim) + sizes.num_layers * layer_multiplies
        layer_elements = _LAYER_ROWS_MOVED * width + _SCORE_ACCESSES * sizes.num_heads * num_keys
        elements = _HIDDEN_ROWS_MOVED * spec.hidden_size + _ROWS_MOVED * width + sizes.num_layers * layer_elements

        convolutions = ExtraCost()
        if self.conv_kernel_size and self.conv_group_size:
            convolutions = convolution.cost(spec.hidden_size, self.conv_kernel_size, self.conv_group_size, work)
        num_launches = work.num_passes * (_LAUNCHES + sizes.num_layers * _LAUNCHES_PER_LAYER)
        return ExtraCost(
            flops=convolutions.flops + 6 * num_rows * multiplies,
            elements=convolutions.elements + _TOP_K_READS * work.num_logits + num_rows * elements,
            num_launches=convolutions.num_launches + num_launches,
        )

    def extra_activations(self, spec: DrafterSpec) -> int:
        if not self._convolution_sizes():
            return 0
        return convolution.ROWS_KEPT * spec.hidden_size

    def loss_activations(self, spec: DrafterSpec) -> int:
        sizes = self.sizes
        per_layer = _LAYER_ROWS_KEPT * sizes.hidden_size + sizes.num_heads * spec.num_drafts * sizes.candidate_topk
        outside_layers = _HIDDEN_ROWS_KEPT * spec.hidden_size + _ROWS_KEPT * sizes.hidden_size
        return sizes.candidate_topk * (outside_layers + sizes.num_layers * per_layer)


def _fits_llama_cpp(num_candidates: int, hidden_size: int) -> bool:
    """llama.cpp returns a slot's k candidates and their k x k scores in one row of the hidden size."""
    return num_candidates * (num_candidates + 1) <= hidden_size


def _choose_sizes(spec: DrafterSpec) -> CorrelatorSizes:
    """The published sizes, scaled down for a narrow or shallow drafter, and within what every engine accepts."""
    width = scaled_width(spec.hidden_size, _PUBLISHED.hidden_size)
    num_heads = _PUBLISHED.num_heads
    if width < _MIN_WIDTH_FOR_ALL_HEADS:
        num_heads //= 2
    num_candidates = _PUBLISHED.candidate_topk
    while not _fits_llama_cpp(num_candidates, spec.hidden_size):
        num_candidates //= 2
    num_layers = min(_PUBLISHED.num_layers, len(spec.patterns))
    return CorrelatorSizes(num_candidates, width, num_layers, num_heads, factor_dim=width)


def _training_candidates(inputs: LossInputs, result: HeadResult, log_probs: BestLogProbs) -> Candidates:
    """The network's inputs. Those that come from the backbone are leaves for autograd."""
    assert inputs.embedding is not None and inputs.context_rows is not None
    shape = inputs.blocks.labels.shape
    return Candidates(
        embedded=F.embedding(result.best_tokens, inputs.embedding).unflatten(0, shape),
        log_probs=log_probs.values.unflatten(0, shape).detach().requires_grad_(),
        hidden=inputs.hidden.values.unflatten(0, shape).detach().requires_grad_(),
        context_rows=inputs.context_rows.detach().requires_grad_(),
        has_context=inputs.blocks.positions > 0,
    )


def _penalties(inputs: LossInputs, log_probs: BestLogProbs) -> Tensor:
    """[A·N, k]: by how much the target's logit of each candidate falls short of the label's."""
    assert inputs.teacher is not None
    label_logits = inputs.head.teacher_logits_at(inputs.teacher, log_probs.label_rows[:, None])
    candidate_logits = inputs.head.teacher_logits_at(inputs.teacher, log_probs.best_rows)
    return (label_logits - candidate_logits).clamp(min=0)


def _choice_loss(
    inputs: LossInputs, candidates: Candidates, result: HeadResult, penalties: Tensor
) -> tuple[Tensor, Tensor]:
    """For each draft [A, N], the network's loss terms, and whether it chooses the label after the true predecessor."""
    correlator = inputs.modules[_NAME]
    assert isinstance(correlator, Correlator)
    recorded = inputs.blocks.labels  # the predecessors, also where the labels are the teacher's
    tokens = result.best_tokens.unflatten(0, recorded.shape)
    is_label = tokens == result.labels.view_as(recorded)[:, :, None]
    is_predecessor = tokens[:, :-1] == recorded[:, :-1, None]
    has_predecessor = F.pad(is_predecessor.any(2), (1, 0), value=True)
    is_reachable = ((~has_predecessor).cumsum(1) == 0) & is_label.any(2)

    factors = correlator(candidates)
    predecessors = (factors.states[:, :-1] * is_predecessor[..., None]).sum(2)
    outgoing = torch.cat([factors.start[:, None], correlator.outgoing(predecessors)], 1)
    scores = correlator.scores(outgoing, factors.incoming)

    log_choice_probs = scores.log_softmax(2)
    cross_entropy = -(log_choice_probs * is_label).sum(2)
    expected_penalty = (log_choice_probs.exp() * penalties).sum(2)
    losses = (_CHOICE_WEIGHT * cross_entropy + _PENALTY_WEIGHT * expected_penalty) * is_reachable
    chooses_label = is_label.gather(2, scores.argmax(2, keepdim=True))[:, :, 0]
    return losses, chooses_label & has_predecessor


def _gguf_names(num_drafter_layers: int, num_layers: int) -> dict[str, str]:
    """llama.cpp stores the network's layers as blocks after the backbone's, and its feature MLP as one more."""
    names = dict(convolution.GGUF_NAMES)
    for name in _GGUF_KEEPS_NAMES:
        names[f"{_NAME}.{name}"] = f"{_NAME}.{name}"
    for index in range(num_layers):
        layer = f"{_NAME}.layers.{index}"
        names[f"{layer}.attn.in_proj_weight"] = f"{layer}.attn.in_proj.weight"
        names[f"{layer}.attn.in_proj_bias"] = f"{layer}.attn.in_proj.bias"
        for ours, theirs in _GGUF_LAYER_NAMES.items():
            names[f"{layer}.{ours}"] = f"blk.{num_drafter_layers + index}.{theirs}"
    block = f"blk.{num_drafter_layers + num_layers}"
    names[f"{_NAME}.feature_norm"] = f"{block}.ffn_norm"
    names[f"{_NAME}.feature_mlp.up_proj"] = f"{block}.ffn_up"
    names[f"{_NAME}.feature_mlp.down_proj"] = f"{block}.ffn_down"
    return names


def _pack_gguf(tensors: Tensors, num_candidates: int) -> Tensors:
    """llama.cpp wants the two embeddings as matrices, and the attention bias in full."""
    packed = dict(tensors)
    for table in _TABLES:
        packed[f"{_NAME}.{table}.weight"] = packed.pop(f"{_NAME}.{table}").flatten(0, 3)
    relative = packed.pop(f"{_NAME}.relative_slot_bias")
    same = packed.pop(f"{_NAME}.same_slot_bias")
    packed[f"{_NAME}.attention_bias.bias"] = attention_bias(relative, same, num_candidates)
    return packed


def _unpack_gguf(tensors: Tensors, num_candidates: int) -> Tensors:
    """Undo `_pack_gguf`. The same-slot bias stays part of the relative one, whose two ends no pair of slots reads."""
    unpacked = dict(tensors)
    unpacked[f"{_NAME}.slot_embedding"] = unpacked.pop(f"{_NAME}.slot_embedding.weight")[None, None, :, None]
    unpacked[f"{_NAME}.rank_embedding"] = unpacked.pop(f"{_NAME}.rank_embedding.weight")[None, None, None]
    by_slot = unpacked.pop(f"{_NAME}.attention_bias.bias")[:, ::num_candidates, ::num_candidates]
    to_later_slots = by_slot[:, 0, 1:].flip(1)
    from_each_slot = by_slot[:, :, 0]
    unpacked[f"{_NAME}.relative_slot_bias"] = F.pad(torch.cat([to_later_slots, from_each_slot], 1), (1, 1))
    unpacked[f"{_NAME}.same_slot_bias"] = by_slot.new_zeros(len(by_slot))
    return unpacked
