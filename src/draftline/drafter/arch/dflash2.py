"""DFlash2: convolutions around every sublayer, and a selector that reranks each slot's top-k tokens.

From left to right, with h_j the backbone's output at slot j and `previous` the token before it, candidate v scores

    logit[v] + Σ_r P[previous, r] · (W h_j)[r] · S[v, r]

P and S are the predecessor and successor codebooks, and W is the hidden projection. Training adds the cross-entropy
of those k scores, given the true predecessor, to the backbone's loss. H hidden size, V vocab size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from draftline.drafter.arch import convolution
from draftline.drafter.arch.dflash import DFlash, head_loss
from draftline.drafter.arch.layouts import GgufLayout, SpeculatorsLayout
from draftline.drafter.arch.output_modules import add_gradients, initial_codebook, previous_tokens
from draftline.drafter.arch.protocol import (
    Architecture,
    BatchWork,
    DraftInputs,
    DraftLosses,
    Drafts,
    ExtraCost,
    LossInputs,
)
from draftline.drafter.arch.wrapping import SublayerWrapper
from draftline.kernels.head import HeadResult

if TYPE_CHECKING:
    from draftline.drafter.spec import DrafterSpec

_SELECTOR = "candidate_selector"
_GGUF_NAMES = {
    **convolution.GGUF_NAMES,
    f"{_SELECTOR}.predecessor_codebook": "selector_predecessor.weight",
    f"{_SELECTOR}.successor_codebook": "selector_successor.weight",
    f"{_SELECTOR}.hidden_projection": "selector_hidden",
}

# For the forecast.
_TOP_K_READS = 11  # of every logit; fitted to whole steps
_CODEBOOK_ACCESSES = 16  # of each candidate's row, and of every row of the dense gradients in each pass
_SELECTOR_LAUNCHES = 100  # in each pass


class Selector(nn.Module):
    """Scores how well each candidate follows the token before it."""

    def __init__(self, hidden_size: int, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.successor_codebook = nn.Parameter(torch.empty(vocab_size, rank))
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the logits of `candidates` [rows, k], given `hidden` [rows, H] and `previous` [rows]."""
        query = F.embedding(previous, self.predecessor_codebook) * self.hidden_projection(hidden)
        successors = F.embedding(candidates, self.successor_codebook)
        return (successors * query[:, None]).sum(2, dtype=torch.float32)


@dataclass(frozen=True)
class DFlash2(DFlash):
    """The fields are named as in a drafter's config."""

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    name: ClassVar[str] = "dflash2"
    title: ClassVar[str] = "DFlash2"
    class_name: ClassVar[str] = "DFlash2DraftModel"
    speculators_defaults: ClassVar[Mapping[str, Any]] = {
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
        "sliding_window_non_causal": True,
    }
    served_by: ClassVar[str] = "vLLM 0.35 (not 0.26), SGLang 1.0 and llama.cpp"
    gguf_marker: ClassVar[str | None] = "selector_hidden.weight"
    lookup_tables: ClassVar[tuple[str, ...]] = ("predecessor_codebook", "successor_codebook")

    @property
    def num_candidates(self) -> int:
        return self.selector_top_k

    @classmethod
    def starting_from(cls, spec: DrafterSpec) -> Architecture | None:
        """Another DFlash2 drafter keeps its sizes, and a plain one gets the usual ones."""
        if isinstance(spec.architecture, DFlash2):
            return spec.architecture
        if spec.architecture == DFlash():
            return cls(conv_group_size=math.gcd(cls.conv_group_size, spec.hidden_size))
        return None

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Architecture:
        return cls(**{size.name: values[size.name] for size in fields(cls)})

    def extend_config(self, config: dict[str, Any]) -> None:
        config["dflash_config"].update(asdict(self))

    @classmethod
    def from_gguf(cls, keys: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Architecture:
        return cls(**{size.name: keys[f"dflash.{size.name}"] for size in fields(cls)})

    def gguf_layout(self, spec: DrafterSpec) -> GgufLayout:
        """llama.cpp returns a slot's k candidates and their k x k scores in one row of the hidden size."""
        row_size = self.selector_top_k * (self.selector_top_k + 1)
        if spec.hidden_size < row_size:
            return GgufLayout(refusal=f"selector_top_k = {self.selector_top_k} at a hidden size below {row_size}")
        keys = {f"dflash.{name}": size for name, size in asdict(self).items()}
        return GgufLayout(keys, _GGUF_NAMES)

    def speculators_layout(self) -> SpeculatorsLayout:
        return SpeculatorsLayout(self.class_name, asdict(self))

    def make_wrapper(self, spec: DrafterSpec) -> SublayerWrapper:
        return convolution.Convolution(spec.hidden_size, self.conv_kernel_size, self.conv_group_size)

    def make_output_modules(self, spec: DrafterSpec) -> dict[str, nn.Module]:
        return {_SELECTOR: Selector(spec.hidden_size, spec.vocab_size, self.selector_rank)}

    @staticmethod
    def initial_weight(name: str, shape: torch.Size, head: Tensor) -> Tensor | None:
        """The additions start by changing nothing, so that a plain drafter can be the initial checkpoint."""
        if name == f"{_SELECTOR}.hidden_projection.weight":
            return torch.zeros(shape)
        if name.endswith(DFlash2.lookup_tables):
            return initial_codebook(head, rank=shape[1])
        return convolution.initial_weight(name, shape)

    def loss(self, inputs: LossInputs) -> DraftLosses:
        """The backbone's loss plus the selector's, with the same slot weights. The selector decides what is correct."""
        backbone, result = head_loss(inputs)
        with torch.set_grad_enabled(inputs.with_gradient):
            hidden = inputs.hidden.values.detach().requires_grad_()
            selector_losses, correct = _selector_loss(inputs, hidden, result)
        losses = backbone.losses + selector_losses
        if inputs.with_gradient:
            leaves = [hidden, *inputs.gradients]
            totals = [backbone.grad_hidden, *inputs.gradients.values()]
            parts = torch.autograd.grad(selector_losses, leaves, backbone.weights.values.flatten())
            add_gradients(totals, parts)
        return backbone._replace(losses=losses, correct=correct)

    def choose_drafts(self, inputs: DraftInputs) -> Drafts:
        """Choose from left to right, each slot among its top-k tokens."""
        selector = inputs.modules[_SELECTOR]
        vocab_size = inputs.logits.shape[1]
        top_logits, candidates = inputs.logits.topk(min(self.selector_top_k, vocab_size))
        scores = torch.full_like(inputs.logits, -torch.inf, dtype=torch.float32)
        path = [inputs.anchor_token]
        for index in range(len(inputs.hidden)):
            row = slice(index, index + 1)
            previous = candidates.new_tensor(path[-1:])
            reranked = top_logits[row] + selector(inputs.hidden[row], previous, candidates[row])
            scores[row].scatter_(1, candidates[row], reranked)
            path += inputs.choose(scores[row])
        return Drafts(path[1:], scores)

    def extra_cost(self, spec: DrafterSpec, work: BatchWork) -> ExtraCost:
        convolutions = convolution.cost(spec.hidden_size, self.conv_kernel_size, self.conv_group_size, work)
        codebook_rows = work.num_slots * self.selector_top_k + work.num_passes * spec.vocab_size
        selector_elements = _TOP_K_READS * work.num_logits + _CODEBOOK_ACCESSES * self.selector_rank * codebook_rows
        return ExtraCost(
            flops=convolutions.flops + 6 * work.num_slots * spec.hidden_size * self.selector_rank,
            elements=convolutions.elements + selector_elements,
            num_launches=convolutions.num_launches + work.num_passes * _SELECTOR_LAUNCHES,
        )

    def extra_activations(self, spec: DrafterSpec) -> int:
        return convolution.ROWS_KEPT * spec.hidden_size


def _selector_loss(inputs: LossInputs, hidden: Tensor, result: HeadResult) -> tuple[Tensor, Tensor]:
    """For each row, the cross-entropy among its candidates, and whether the selector chose the label.

    A slot whose label is no candidate has no loss here: no choice could be right, in training or in serving.
    Of candidates that tie, the first is chosen, whichever is the label.
    """
    previous = previous_tokens(inputs.blocks)
    scores = result.best_logits.float() + inputs.modules[_SELECTOR](hidden, previous, result.best_tokens)
    is_label = result.best_tokens == result.labels[:, None]
    losses = -(F.log_softmax(scores, 1) * is_label).sum(1)
    chosen = scores.argmax(1, keepdim=True)
    return losses, is_label.gather(1, chosen)[:, 0]
