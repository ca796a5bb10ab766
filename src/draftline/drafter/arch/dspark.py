"""DSpark: a low-rank bigram bias on the logits, so that each draft depends on the one before it.

From left to right, with h_j the backbone's output for draft j and `previous` the token before it,

    logits_j = head · h_j + W2 · W1[previous]
    confidence_j = proj([h_j, W1[previous]])

Every loss is on those biased logits, given the true previous token. The confidence is a logit by which engines may
leave unlikely drafts unverified. It learns by binary cross-entropy whether the greedy draft is right, and sends no
gradient further back, so it costs no acceptance length. H hidden size, V vocab size.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.arch.dflash import DFlash, weigh_head_result
from draftline.drafter.arch.layouts import GgufLayout, SpeculatorsLayout
from draftline.drafter.arch.output_modules import add_gradients, initial_codebook, previous_tokens, scaled_width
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
from draftline.errors import InputError
from draftline.kernels.head import LogitsGradient, LowRankBias

if TYPE_CHECKING:
    from draftline.drafter.spec import DrafterSpec

_MARKOV = "markov_head"
_CONFIDENCE = "confidence_head"
_GGUF_NAMES = {
    f"{_MARKOV}.markov_w1": "markov_w1",
    f"{_MARKOV}.markov_w2": "markov_w2",
    f"{_CONFIDENCE}.proj": "conf_proj",
}

# For the forecast.
_LOGIT_ACCESSES = 4  # the bias reads and writes each, and both of its gradients read that of each
_TABLE_ACCESSES = 12  # of every element of the two tables' dense gradients, in each pass
_LAUNCHES = 50  # in each pass


class MarkovHead(nn.Module):
    """The two factors of the bigram bias, [V, rank] each."""

    def __init__(self, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, vocab_size, bias=False)

    def forward(self, previous: Tensor) -> Tensor:
        """What to add to the logits [rows, V] of the tokens that follow `previous` [rows]."""
        return self.markov_w2(self.markov_w1(previous))


class ConfidenceHead(nn.Module):
    """Predicts whether a draft will be accepted."""

    def __init__(self, hidden_size: int, rank: int) -> None:
        super().__init__()
        self.proj = nn.Linear(hidden_size + rank, 1)

    def forward(self, hidden: Tensor, embedded_previous: Tensor) -> Tensor:
        """The logit [rows] of that probability, given `hidden` [rows, H] and W1[previous] [rows, rank]."""
        return self.proj(torch.cat([hidden, embedded_previous], 1))[:, 0]


@dataclass(frozen=True)
class DSpark(DFlash):
    """The fields are named as in a drafter's config."""

    markov_rank: int = 256
    sample_from_anchor: bool = True  # the anchor's own slot predicts too, so that B slots give B drafts
    enable_confidence_head: bool = True

    name: ClassVar[str] = "dspark"
    title: ClassVar[str] = "DSpark"
    class_name: ClassVar[str] = "Qwen3DSparkModel"  # vLLM takes "DSparkDraftModel" for a DeepSeek drafter
    speculators_defaults: ClassVar[Mapping[str, Any]] = {"markov_rank": 256, "sample_from_anchor": True}
    gguf_marker: ClassVar[str | None] = "markov_w1.weight"
    needs: ClassVar[Needs] = Needs(chunks=True)
    lookup_tables: ClassVar[tuple[str, ...]] = ("markov_w1.weight", "markov_w2.weight", f"{_CONFIDENCE}.proj.weight")

    @property
    def first_draft_slot(self) -> int:
        if self.sample_from_anchor:
            return 0
        return 1

    @classmethod
    def for_backbone(cls, spec: DrafterSpec) -> Architecture:
        return cls(scaled_width(spec.hidden_size, cls.markov_rank))

    @classmethod
    def starting_from(cls, spec: DrafterSpec) -> Architecture | None:
        """A plain drafter keeps its slots: with `sample_from_anchor`, each would have to predict one token further."""
        if isinstance(spec.architecture, DSpark):
            return spec.architecture
        if spec.architecture == DFlash():
            return cls(scaled_width(spec.hidden_size, cls.markov_rank), sample_from_anchor=False)
        return None

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Architecture:
        has_confidence_head = values.get("enable_confidence_head", True)
        sample_from_anchor = values.get("sample_from_anchor", not values.get("dspark_bonus_anchor"))
        computed = {"markov_head_type": "vanilla", "dspark_bonus_anchor": not sample_from_anchor}
        if has_confidence_head:
            computed["confidence_head_with_markov"] = True
        for key, value in computed.items():
            if values.get(key) not in (None, value):
                raise InputError(
                    f"This DSpark drafter uses {key} = {values[key]}, which draftline does not compute. "
                    f"Give one with {key} = {value}."
                )
        return cls(values["markov_rank"], sample_from_anchor, has_confidence_head)

    def extend_config(self, config: dict[str, Any]) -> None:
        config.update(self._config_keys())
        config["dspark_bonus_anchor"] = not self.sample_from_anchor  # the only one of the two that vLLM 0.26 reads

    def _config_keys(self) -> dict[str, Any]:
        return asdict(self) | {"markov_head_type": "vanilla", "confidence_head_with_markov": True}

    @classmethod
    def from_gguf(cls, keys: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Architecture:
        rank = shapes["markov_w1.weight"][1]
        return cls(rank, keys.get("dflash.sample_from_anchor", True), "conf_proj.weight" in shapes)

    def gguf_layout(self, spec: DrafterSpec) -> GgufLayout:
        keys = {
            "dflash.sample_from_anchor": self.sample_from_anchor,
            "dflash.has_confidence_head": self.enable_confidence_head,
        }
        return GgufLayout(keys, _GGUF_NAMES)

    def speculators_layout(self) -> SpeculatorsLayout:
        return SpeculatorsLayout("DSparkDraftModel", self._config_keys())

    def make_output_modules(self, spec: DrafterSpec) -> dict[str, nn.Module]:
        modules: dict[str, nn.Module] = {_MARKOV: MarkovHead(spec.vocab_size, self.markov_rank)}
        if self.enable_confidence_head:
            modules[_CONFIDENCE] = ConfidenceHead(spec.hidden_size, self.markov_rank)
        return modules

    @staticmethod
    def initial_weight(name: str, shape: torch.Size, head: Tensor) -> Tensor | None:
        """The bias starts at zero, so that a plain drafter can be the initial checkpoint."""
        if name == f"{_MARKOV}.markov_w2.weight":
            return initial_codebook(head, rank=shape[1])
        if name.startswith((f"{_MARKOV}.", f"{_CONFIDENCE}.")):
            return torch.zeros(shape)
        return None

    def loss(self, inputs: LossInputs) -> DraftLosses:
        """The loss on the biased logits plus the confidence head's, with the same slot weights."""
        markov = inputs.modules[_MARKOV]
        assert isinstance(markov, MarkovHead)
        with torch.set_grad_enabled(inputs.with_gradient):
            embedded = markov.markov_w1(previous_tokens(inputs.blocks))
        bias = LowRankBias(embedded.detach(), markov.markov_w2.weight.detach())
        labels = inputs.blocks.labels.flatten()
        result, grad_logits = inputs.head.with_bias(
            inputs.head_input, labels, inputs.teacher, bias, inputs.with_gradient
        )
        drafts = weigh_head_result(inputs, result)
        if inputs.with_gradient:
            _markov_backward(inputs, markov, embedded, grad_logits, drafts.weights.values.flatten())
        del grad_logits
        if not self.enable_confidence_head:
            return drafts
        return drafts._replace(losses=drafts.losses + _confidence_loss(inputs, bias.inputs, drafts))

    def choose_drafts(self, inputs: DraftInputs) -> Drafts:
        """Choose from left to right, each slot over the whole vocabulary."""
        markov = inputs.modules[_MARKOV]
        logits = inputs.logits.clone()
        path = [inputs.anchor_token]
        for index in range(len(logits)):
            row = logits[index : index + 1]
            row += markov(torch.tensor(path[-1:], device=row.device))
            path += inputs.choose(row)
        return Drafts(path[1:], logits)

    def extra_cost(self, spec: DrafterSpec, work: BatchWork) -> ExtraCost:
        table_elements = work.num_passes * spec.vocab_size * self.markov_rank
        return ExtraCost(
            flops=6 * work.num_logits * self.markov_rank,
            elements=_LOGIT_ACCESSES * work.num_logits + _TABLE_ACCESSES * table_elements,
            num_launches=work.num_passes * _LAUNCHES,
        )


def _markov_backward(
    inputs: LossInputs, markov: MarkovHead, embedded: Tensor, grad_logits: LogitsGradient, weights: Tensor
) -> None:
    """Add to the gradients of both tables. `embedded` [rows, rank] is W1[previous], with its autograd history."""
    w1 = markov.markov_w1.weight
    w2 = markov.markov_w2.weight
    bias = LowRankBias(embedded.detach(), w2.detach())
    grad_embedded = bias.backward(grad_logits, weights, inputs.gradients[w2])
    add_gradients([inputs.gradients[w1]], torch.autograd.grad(embedded, w1, grad_embedded))


def _confidence_loss(inputs: LossInputs, embedded_previous: Tensor, drafts: DraftLosses) -> Tensor:
    """Return each draft's binary cross-entropy [rows], and add to the gradients of the confidence head."""
    head = inputs.modules[_CONFIDENCE]
    with torch.set_grad_enabled(inputs.with_gradient):
        logits = head(inputs.hidden.values.detach(), embedded_previous).float()
        losses = F.binary_cross_entropy_with_logits(logits, drafts.correct.float(), reduction="none")
    if inputs.with_gradient:
        parameters = list(head.parameters())
        parts = torch.autograd.grad(losses, parameters, drafts.weights.values.flatten())
        add_gradients([inputs.gradients[parameter] for parameter in parameters], parts)
    return losses.detach()
