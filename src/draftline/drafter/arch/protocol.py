"""What an architecture decides, and the records that it is given and returns.

A blocks, B block size, N drafts in a block, H hidden size, V vocab size. Every architecture shares the backbone in
`drafter/model.py`. It may wrap the backbone's sublayers, and may add modules that read the backbone's output.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from draftline.drafter.arch.layouts import GgufLayout, SpeculatorsLayout
from draftline.drafter.arch.wrapping import SublayerWrapper
from draftline.kernels.head import Head, HeadResult
from draftline.kernels.rows import Rows

if TYPE_CHECKING:  # a spec holds its architecture
    from draftline.drafter.blocks import Blocks
    from draftline.drafter.spec import DrafterSpec


class SlotWeights(NamedTuple):
    """How much each draft of a pass counts."""

    values: Tensor  # [A, N] fp32
    has_label: Tensor  # [A, N] bool: the target's greedy token is known there, which it is not after an answer's end


class Needs(NamedTuple):
    """What an architecture asks of training and decoding, beyond the backbone's output. Each has a cost."""

    chunks: bool = False  # `loss` is called for as many whole blocks at a time as one chunk of logits holds
    teacher: bool = False  # `LossInputs.teacher`, whatever --loss and --labels are
    embedding: bool = False  # the target's embedding table, on the drafter's device
    context_rows: bool = False  # for each block, the context's row just before its anchor
    whole_blocks: bool = False  # its weights are made for one block size, and fewer drafts are the first of those


class LossInputs(NamedTuple):
    """One pass of blocks, or one chunk of it, as it leaves the backbone, with the means to score it."""

    blocks: Blocks
    hidden: Rows  # [A·N, H] after the final norm; never quantised if there are output modules
    head_input: Rows  # the same rows, in the head's number format
    teacher: Rows | None  # [A·N, H] the target's own input to its head, if the loss or the labels need it
    head: Head  # the target's, fused with the loss that the user chose
    weigh: Callable[[HeadResult], SlotWeights]  # from what the head has computed for these drafts
    modules: Mapping[str, nn.Module]  # those of `make_output_modules`
    gradients: Mapping[Tensor, Tensor]  # the fp32 sums of those modules' gradients, by parameter
    with_gradient: bool
    embedding: Tensor | None  # [V, H], if it is among the `Needs`
    context_rows: Tensor | None  # [A, H] after `hidden_norm`, likewise; meaningless for an anchor at position 0


class DraftLosses(NamedTuple):
    """The loss of a pass, which is Σ weights · losses."""

    losses: Tensor  # [A·N]
    weights: SlotWeights
    correct: Tensor  # [A·N] whether greedy decoding drafts the label, given the labels before it
    grad_hidden: Tensor  # [A·N, H] fp32, of the weighted sum; [A·N, 0] without gradients
    grad_context_rows: Tensor | None = None  # [A, H], if they were read and gradients are wanted


class DraftInputs(NamedTuple):
    """One block in decoding, as it leaves the backbone."""

    anchor_token: int
    hidden: Tensor  # [N, H] after the final norm
    logits: Tensor  # [N, V]
    modules: Mapping[str, nn.Module]  # those of `make_output_modules`
    choose: Callable[[Tensor], list[int]]  # a token for each row of logits [rows, V], greedy or sampled
    embedding: Tensor  # [V, H], the target's
    context_row: Tensor | None  # [1, H] after `hidden_norm`, if it is among the `Needs`


class Drafts(NamedTuple):
    """The tokens proposed for one block."""

    tokens: list[int]
    logits: Tensor  # [N, V] that each token was chosen from, which verification by sampling needs


class BatchWork(NamedTuple):
    """How much the backbone does for one batch, forward and backward."""

    num_passes: int
    num_slots: int  # in all passes
    num_logits: int
    layer_runs: float  # the number of layers, and a third more for each that is recomputed


class ExtraCost(NamedTuple):
    """What an architecture adds to the time of one batch."""

    flops: float = 0  # in matmuls, which are never in FP8
    elements: float = 0  # read or written by other kernels
    num_launches: float = 0


class Architecture(Protocol):
    """A variant of the drafter. An instance is immutable, holds the variant's sizes, and has no weights."""

    name: ClassVar[str]  # for --architecture, and speculators' model type
    title: ClassVar[str]  # for people
    class_name: ClassVar[str]  # under "architectures" in a z-lab config
    speculators_defaults: ClassVar[Mapping[str, Any]]  # that library's values for keys that its configs may omit
    gguf_marker: ClassVar[str | None]  # a tensor that only this variant has in a GGUF file; None for the plain one
    served_by: ClassVar[str]  # for people: the engines, each with the oldest version that is known to serve it
    needs: ClassVar[Needs]

    # Name endings of the 2-D parameters that are tables or very thin. They get AdamW without decay, as vectors do.
    lookup_tables: ClassVar[tuple[str, ...]]

    @property
    def first_draft_slot(self) -> int:
        """Earlier slots predict nothing. The k-th from this one on (k = 1, 2, ...) predicts the token at anchor + k."""

    @property
    def num_candidates(self) -> int:
        """How many of each slot's top logits `loss` needs from the head."""

    @classmethod
    def for_backbone(cls, spec: DrafterSpec) -> Architecture:
        """The sizes of a new drafter, which has the plain backbone `spec` and random weights."""

    @classmethod
    def starting_from(cls, spec: DrafterSpec) -> Architecture | None:
        """The sizes with which to train on from the initial checkpoint `spec`, or None if it cannot be taken over."""

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Architecture:
        """Read the sizes from a z-lab config whose `dflash_config` has been merged into its top level."""

    def extend_config(self, config: dict[str, Any]) -> None:
        """Add the architecture's own keys to the backbone's z-lab config."""

    @classmethod
    def from_gguf(cls, keys: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> Architecture:
        """Read the sizes from the keys of a GGUF file that has `gguf_marker`, and from its tensors' shapes."""

    def gguf_layout(self, spec: DrafterSpec) -> GgufLayout:
        """What the architecture adds to the backbone's GGUF file. An export refuses a tensor that it does not name."""

    def speculators_layout(self) -> SpeculatorsLayout | None:
        """What the architecture adds to a speculators config, or None if that library has no such model type."""

    def make_wrapper(self, spec: DrafterSpec) -> SublayerWrapper | None:
        """A new module to go around one attention or MLP sublayer, if the architecture has such."""

    def make_output_modules(self, spec: DrafterSpec) -> dict[str, nn.Module]:
        """New modules that read the backbone's output, by the names that they are stored under."""

    @staticmethod
    def initial_weight(name: str, shape: torch.Size, head: Tensor) -> Tensor | None:
        """The fp32 initial value of an own parameter, given the target's head [V, H]. None leaves the usual one."""

    def loss(self, inputs: LossInputs) -> DraftLosses:
        """Run the head and any further loss terms, and add to the gradients of the output modules.

        This is captured in a CUDA graph: its shapes must be static, and it must not wait for the device.
        """

    def choose_drafts(self, inputs: DraftInputs) -> Drafts:
        """Turn one block's output into tokens, as the engines do."""

    def extra_cost(self, spec: DrafterSpec, work: BatchWork) -> ExtraCost:
        """The work that the wrappers and the output modules add to a batch."""

    def extra_activations(self, spec: DrafterSpec) -> int:
        """The elements that the wrappers keep for the backward pass, for each slot and layer."""

    def loss_activations(self, spec: DrafterSpec) -> int:
        """The elements that `loss` holds at its peak for each draft that it is given, apart from logits."""
