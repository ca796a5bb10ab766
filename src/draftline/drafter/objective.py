"""What training minimises: a loss for each slot, the slots' weights, and the selector's loss if there is one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftline.drafter.arch.dflash2 import Selector
from draftline.drafter.blocks import Blocks
from draftline.drafter.model import Drafter
from draftline.kernels.head import Head, HeadResult
from draftline.kernels.linear import accumulate
from draftline.kernels.rows import Rows, quantise
from draftline.target.weights import SharedWeights


@dataclass(frozen=True)
class LossOptions:
    loss: str = "ce"
    slot_weights: str = "decay"
    labels: str = "recorded"

    @property
    def needs_teacher(self) -> bool:
        """Whether the features must end with the target's last layer."""
        return self.loss != "ce" or self.labels != "recorded"


class Outcome(NamedTuple):
    """Of one pass over A blocks."""

    figures: Tensor  # [4] fp32: weighted loss, weight, correct slots, slots
    accepted: Tensor  # [A]: how many of a block's drafts are right before the first wrong one


def dpace_weights(label_probs: Tensor, counts: Tensor) -> Tensor:
    """[A, B-1]: a slot matters as much as the accepted length that passes through it, with softened chances."""
    reach = (0.5 + 0.5 * label_probs).cumprod(1) * counts
    return reach.flip(1).cumsum(1).flip(1)


class Objective:
    def __init__(
        self,
        shared_weights: SharedWeights,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        options: LossOptions,
        fp8: bool,
    ) -> None:
        """Of `gradients`, which are by parameter, it adds to those of the drafter's selector."""
        selector, device = drafter.candidate_selector, drafter.fc.weight.device
        self.options, self.selector, self.fp8 = options, selector, fp8
        own = set(selector.parameters()) if selector else set()
        self.gradients = {weight: total for weight, total in gradients.items() if weight in own}
        self.final_norm: Callable[[Tensor], Tensor] = shared_weights.final_norm.to(device)
        self.head = Head(
            shared_weights.head.to(device),
            fp8=fp8,
            loss=options.loss,
            teacher_labels=options.labels == "argmax",
            num_best=selector.top_k if selector else 0,
            logit_transform=shared_weights.logit_transform if options.needs_teacher else None,
        )

    @torch.no_grad()
    def __call__(self, hidden: Rows, blocks: Blocks, last: Tensor, with_gradient: bool) -> tuple[Outcome, Tensor]:
        """From the drafter's output for slots 1 and up, and the output of the target's last layer [T, hidden].

        Returns the outcome and the gradient of `hidden`. For a selector, `hidden` must not be quantised yet.
        """
        teacher = None
        if self.options.needs_teacher:  # the target predicts a slot's token at the position before it
            places = blocks.anchors[:, None] + torch.arange(blocks.labels.shape[1], device=last.device)
            teacher = quantise(self.final_norm(last)[places.flatten().clamp(max=len(last) - 1)], self.fp8)
        rows = quantise(hidden.values, self.fp8) if self.selector else hidden
        result = self.head(rows, blocks.labels.flatten(), teacher, with_gradient)
        counts, weights = blocks.weights > 0, blocks.weights
        if self.options.slot_weights == "dpace":
            weights = dpace_weights(result.label_prob.view_as(weights), counts)
        losses, correct, gradient = result.loss, result.correct, result.gradient * weights.view(-1, 1)
        if self.selector:
            with torch.set_grad_enabled(with_gradient):
                leaf = hidden.values.detach().requires_grad_()
                own_losses, correct = self._select(self.selector, leaf, blocks, result)
            losses = losses + own_losses
            if with_gradient:
                parts = torch.autograd.grad(own_losses, [leaf, *self.gradients], weights.flatten())
                for total, part in zip([gradient, *self.gradients.values()], parts, strict=True):
                    accumulate(total, part.contiguous())
        correct = correct.view_as(counts) & counts
        figures = torch.stack([losses.view_as(weights) * weights, weights, correct, counts]).sum((1, 2))
        return Outcome(figures, correct.cumprod(1).sum(1)), gradient.to(self.head.dtype)

    @staticmethod
    def _select(selector: Selector, hidden: Tensor, blocks: Blocks, result: HeadResult) -> tuple[Tensor, Tensor]:
        """Cross-entropy among the best words, given the true predecessor, and whether the selector chose the label.

        A slot whose label is not among them has no loss here: no choice could be right, in training or in serving.
        """
        previous = torch.cat([blocks.tokens[:, None], blocks.labels[:, :-1]], 1).flatten()
        scores = result.best_logits.float() + selector(hidden, previous, result.best_tokens)
        is_label = result.best_tokens == result.labels[:, None]
        losses = -(F.log_softmax(scores, 1) * is_label).sum(1)
        return losses, is_label.gather(1, scores.argmax(1, keepdim=True))[:, 0]
