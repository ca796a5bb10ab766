"""What training minimises: a weighted sum of the drafts' losses, to which the architecture may add terms.

A blocks, N drafts in a block, T token budget, H hidden size. `kernels/softmax.py` has the formulas of the losses.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.drafter.arch.protocol import Architecture, DraftLosses, LossInputs, SlotWeights
from draftline.drafter.blocks import Blocks, teacher_indices
from draftline.drafter.model import Drafter
from draftline.kernels.backend import cdiv
from draftline.kernels.head import Head, HeadResult
from draftline.kernels.rows import FP8_ALIGNMENT, Rows, quantise
from draftline.target.weights import SharedWeights


@dataclass(frozen=True)
class LossOptions:
    """The values of --loss, --slot-weights, --labels and --answers."""

    loss: str = "ce"
    slot_weights: str = "decay"
    labels: str = "recorded"
    answers: str = "own"
    architecture_needs_teacher: bool = False

    @property
    def is_foreign(self) -> bool:
        return self.answers == "foreign"

    @property
    def needs_teacher_logits(self) -> bool:
        """Whether the target's logits are computed over the whole vocabulary."""
        return self.loss != "ce" or self.labels != "recorded" or self.is_foreign

    @property
    def needs_teacher(self) -> bool:
        """Whether the features must end with the target's last layer."""
        return self.needs_teacher_logits or self.architecture_needs_teacher

    def for_architecture(self, architecture: Architecture | type[Architecture]) -> "LossOptions":
        """These options with what `architecture` needs of the target."""
        return replace(self, architecture_needs_teacher=architecture.needs.teacher)


class Outcome(NamedTuple):
    """The results of one pass."""

    figures: Tensor  # [4] fp32 sums: weighted loss, weight, correct drafts, drafts that have a label
    accepted: Tensor  # [A]: how many of a block's drafts are right before the first wrong one


class LossGradients(NamedTuple):
    """The gradients of what the loss has read from the backbone."""

    hidden: Tensor  # [A·N, H]
    context_rows: Tensor | None  # [A, H], if the architecture reads them


def dpace_weights(label_probs: Tensor, has_label: Tensor) -> Tensor:
    """D-PACE's weights [A, N]: a draft counts as much as the expected acceptance length that passes through it.

    With q_i the probability of label i, smoothed so that an early miss does not silence the later drafts,

        w_j = Σ_{m >= j} Π_{i <= m} (0.5 + 0.5 q_i)
    """
    survival = (0.5 + 0.5 * label_probs).cumprod(1) * has_label
    return survival.flip(1).cumsum(1).flip(1)


def discount_foreign(weights: SlotWeights, recorded: Tensor, result: HeadResult) -> SlotWeights:
    """Adapt the weights to answers that the target did not write, whose tokens are `recorded` [A, N].

    The teacher of draft j has read the recorded tokens before it, but the drafter must predict what the target would
    write by itself. So a draft counts by the target's probability p of writing those tokens (arXiv 2609.38795):

        w_j = w_j · Π_{i < j} p(recorded_i)

    Where the recorded text has left the target's greedy path, nothing says what greedy decoding would accept. Those
    drafts lose their label, so that they never count as right, and an acceptance length is a lower bound.
    """
    gate = _product_of_earlier(result.recorded_prob.view_as(recorded))
    is_greedy = result.labels.view_as(recorded) == recorded
    is_on_path = _product_of_earlier(is_greedy.float()) > 0
    return SlotWeights(weights.values * gate, weights.has_label & is_on_path)


def _product_of_earlier(factors: Tensor) -> Tensor:
    """[A, N]: for each draft, the product of the `factors` [A, N] of the drafts before it."""
    return F.pad(factors[:, :-1], (1, 0), value=1.0).cumprod(1)


class Objective:
    """Takes the backbone's output for a pass to its loss, and back to that output's gradient."""

    def __init__(
        self,
        shared_weights: SharedWeights,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        options: LossOptions,
        fp8: bool,
    ) -> None:
        """Of `gradients`, which are by parameter, it adds to those of the drafter's output modules."""
        device = drafter.fc.weight.device
        self.architecture = drafter.spec.architecture
        self.options = options.for_architecture(self.architecture)
        self.fp8 = fp8
        self.modules = drafter.output_modules
        own_parameters: set[Tensor] = set()
        for module in self.modules.values():
            own_parameters.update(module.parameters())
        self.gradients = {weight: total for weight, total in gradients.items() if weight in own_parameters}
        self.final_norm: Callable[[Tensor], Tensor] = shared_weights.final_norm.to(device)
        head = shared_weights.head.to(device)
        self.embedding = None
        if self.architecture.needs.embedding:
            is_tied = shared_weights.embedding is shared_weights.head
            self.embedding = head if is_tied else shared_weights.embedding.to(device)
        self.head = Head(
            head,
            fp8=fp8,
            loss=options.loss,
            teacher_labels=options.labels == "argmax",
            num_best=min(self.architecture.num_candidates, drafter.spec.vocab_size),
            logit_transform=shared_weights.logit_transform if self.options.needs_teacher else None,
            rates_recorded=options.is_foreign,
        )

    @property
    def takes_quantised(self) -> bool:
        """Whether the backbone's output may come in FP8, which holds if only the head reads it."""
        return self.fp8 and not self.modules

    @torch.no_grad()
    def __call__(
        self, hidden: Rows, blocks: Blocks, last_layer: Tensor, with_gradient: bool, context_rows: Tensor | None = None
    ) -> tuple[Outcome, LossGradients]:
        """Return the pass's outcome and its gradients.

        `hidden` [A·N, H] is the backbone's output for the drafts, and `last_layer` [T, H] that of the target's last
        layer, if the options need a teacher. `context_rows` [A, H] are for an architecture that needs them.
        """
        teacher = self._teacher(blocks, last_layer)
        head_input = hidden
        if hidden.scales is None:
            head_input = quantise(hidden.values, self.fp8)
        inputs = LossInputs(
            blocks=blocks,
            hidden=hidden,
            head_input=head_input,
            teacher=teacher,
            head=self.head,
            weigh=partial(self._weigh, blocks),
            modules=self.modules,
            gradients=self.gradients,
            with_gradient=with_gradient,
            embedding=self.embedding,
            context_rows=context_rows,
        )
        if self.architecture.needs.chunks:
            result = _join([self.architecture.loss(chunk) for chunk in self._split(inputs)])
        else:
            result = self.architecture.loss(inputs)

        weights, has_label = result.weights
        correct = result.correct.view_as(has_label) & has_label
        weighted_losses = result.losses.view_as(weights) * weights
        figures = torch.stack([weighted_losses, weights, correct, has_label]).sum((1, 2))
        accepted = correct.cumprod(1).sum(1)
        gradients = LossGradients(result.grad_hidden.to(self.head.dtype), result.grad_context_rows)
        return Outcome(figures, accepted), gradients

    def _split(self, inputs: LossInputs) -> list[LossInputs]:
        """Divide a pass into nearly equal chunks of whole blocks, whose logits fit in memory together."""
        num_blocks, num_drafts = inputs.blocks.labels.shape
        num_chunks = cdiv(num_blocks, max(1, self.head.rows_per_chunk // num_drafts))
        multiple = FP8_ALIGNMENT if self.fp8 else 1
        chunk_size = cdiv(num_blocks, num_chunks * multiple) * multiple
        chunks = []
        for start in range(0, num_blocks, chunk_size):
            block_range = slice(start, start + chunk_size)
            rows = slice(block_range.start * num_drafts, block_range.stop * num_drafts)
            blocks = inputs.blocks.part(block_range)
            chunk = inputs._replace(
                blocks=blocks,
                hidden=inputs.hidden.part(rows),
                head_input=inputs.head_input.part(rows),
                weigh=partial(self._weigh, blocks),
            )
            if inputs.teacher is not None:
                chunk = chunk._replace(teacher=inputs.teacher.part(rows))
            if inputs.context_rows is not None:
                chunk = chunk._replace(context_rows=inputs.context_rows[block_range])
            chunks.append(chunk)
        return chunks

    def _teacher(self, blocks: Blocks, last_layer: Tensor) -> Rows | None:
        """The rows [A·N, H] from which the target's head predicts each label, if they are needed."""
        if not self.options.needs_teacher:
            return None
        indices = teacher_indices(blocks)
        normed = self.final_norm(last_layer)
        in_batch = indices.flatten().clamp(max=len(last_layer) - 1)  # drafts past its end have no weight
        rows = normed[in_batch]
        del normed
        return quantise(rows, self.fp8)

    def _weigh(self, blocks: Blocks, result: HeadResult) -> SlotWeights:
        has_label = blocks.weights > 0
        values = blocks.weights
        if self.options.slot_weights == "dpace":
            values = dpace_weights(result.label_prob.view_as(has_label), has_label)
        weights = SlotWeights(values, has_label)
        if self.options.is_foreign:
            return discount_foreign(weights, blocks.labels, result)
        return weights


def _join(chunks: list[DraftLosses]) -> DraftLosses:
    """Concatenate the results of a pass's chunks."""
    if len(chunks) == 1:
        return chunks[0]
    losses, weights, correct, grad_hidden, grad_context_rows = zip(*chunks, strict=True)
    values, has_label = zip(*weights, strict=True)
    joined_weights = SlotWeights(torch.cat(values), torch.cat(has_label))
    joined = DraftLosses(torch.cat(losses), joined_weights, torch.cat(correct), torch.cat(grad_hidden))
    if grad_context_rows[0] is None:
        return joined
    return joined._replace(grad_context_rows=torch.cat(grad_context_rows))
