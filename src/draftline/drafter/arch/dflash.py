"""Plain DFlash: the backbone alone, and the base class of the other architectures.

Slot 0 holds the anchor and predicts nothing. Slot j >= 1 predicts the token at anchor + j through the target's head,
independently of what the other slots choose. `protocol.Architecture` documents each member.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from draftline.drafter.arch.layouts import GgufLayout, SpeculatorsLayout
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
from draftline.kernels.head import HeadResult

if TYPE_CHECKING:
    from draftline.drafter.spec import DrafterSpec


@dataclass(frozen=True)
class DFlash:
    """The architecture of the DFlash paper, which every engine serves."""

    name: ClassVar[str] = "dflash"
    title: ClassVar[str] = "DFlash"
    class_name: ClassVar[str] = "DFlashDraftModel"
    speculators_defaults: ClassVar[Mapping[str, Any]] = {}
    gguf_marker: ClassVar[str | None] = None
    served_by: ClassVar[str] = "vLLM 0.26, SGLang 1.0 and llama.cpp"
    needs: ClassVar[Needs] = Needs()
    lookup_tables: ClassVar[tuple[str, ...]] = ()

    @property
    def first_draft_slot(self) -> int:
        return 1

    @property
    def num_candidates(self) -> int:
        return 0

    @classmethod
    def for_backbone(cls, spec: DrafterSpec) -> Architecture:
        """By default, the same as on top of a trained plain drafter."""
        architecture = cls.starting_from(spec)
        assert architecture is not None
        return architecture

    @classmethod
    def starting_from(cls, spec: DrafterSpec) -> Architecture | None:
        """Only a plain drafter will do: the backbone of any other has learnt to rely on its additions."""
        if spec.architecture == DFlash():
            return cls()
        return None

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Architecture:
        return cls()

    def extend_config(self, config: dict[str, Any]) -> None:
        pass

    @classmethod
    def from_gguf(cls, keys: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Architecture:
        return cls()

    def gguf_layout(self, spec: DrafterSpec) -> GgufLayout:
        return GgufLayout()

    def speculators_layout(self) -> SpeculatorsLayout | None:
        """A subclass has no layout until it states one: an engine would serve its backbone alone."""
        if self == DFlash():
            return SpeculatorsLayout(self.class_name)
        return None

    def make_wrapper(self, spec: DrafterSpec) -> SublayerWrapper | None:
        return None

    def make_output_modules(self, spec: DrafterSpec) -> dict[str, nn.Module]:
        return {}

    @staticmethod
    def initial_weight(name: str, shape: torch.Size, head: Tensor) -> Tensor | None:
        return None

    def loss(self, inputs: LossInputs) -> DraftLosses:
        losses, _ = head_loss(inputs)
        return losses

    def choose_drafts(self, inputs: DraftInputs) -> Drafts:
        return Drafts(inputs.choose(inputs.logits), inputs.logits)

    def extra_cost(self, spec: DrafterSpec, work: BatchWork) -> ExtraCost:
        return ExtraCost()

    def extra_activations(self, spec: DrafterSpec) -> int:
        return 0

    def loss_activations(self, spec: DrafterSpec) -> int:
        return 0


def head_loss(inputs: LossInputs) -> tuple[DraftLosses, HeadResult]:
    """The loss on the backbone's own logits, and the head's whole result, for further terms to build on."""
    result = inputs.head(inputs.head_input, inputs.blocks.labels.flatten(), inputs.teacher, inputs.with_gradient)
    return weigh_head_result(inputs, result), result


def weigh_head_result(inputs: LossInputs, result: HeadResult) -> DraftLosses:
    """Apply the slot weights to what the head has computed for each draft."""
    weights = inputs.weigh(result)
    grad_hidden = result.gradient * weights.values.view(-1, 1)
    return DraftLosses(result.loss, weights, result.correct, grad_hidden)
