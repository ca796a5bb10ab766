"""The drafter's gradients by autograd over its plain modules: the reference for `fused`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftline.drafter.blocks import Pass, keep_draft_slots, last_context_indices, slot_positions
from draftline.drafter.model import Drafter, Layer
from draftline.drafter.objective import LossGradients, Objective, Outcome
from draftline.kernels.rows import Rows


class EagerDrafter:
    """Has the interface of `FusedDrafter`, but recomputes either all layers or none."""

    def __init__(
        self,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        mask: Tensor,
        objective: Objective,
        num_recomputed: int,
    ) -> None:
        self.drafter = drafter
        self.mask = mask
        self.objective = objective
        self.gradients = {weight: total for weight, total in gradients.items() if weight not in objective.gradients}
        self.run_layer: Callable[..., Tensor] = Layer.forward
        if num_recomputed:
            self.run_layer = partial(checkpoint, Layer.forward, use_reentrant=False, preserve_rng_state=False)

    def weights_changed(self) -> None:
        """Do nothing, since no copy of the weights is kept."""

    @torch.enable_grad()  # also without a backward pass, or flex attention would compile again
    def run(self, features: Tensor, positions: Tensor, passes: Iterable[Pass], backward: bool) -> list[Outcome]:
        """As `FusedDrafter.run`."""
        drafter = self.drafter
        spec = drafter.spec
        tapped = features[:, : spec.feature_size]
        last_layer = features[:, spec.feature_size :]
        outcomes = []
        for blocks, attends in passes:
            hidden = drafter.embed(blocks.embedded, self.mask, spec.block_size)
            context = drafter.context(tapped, positions)
            block_positions = slot_positions(blocks.positions, spec.block_size)
            hidden = drafter(hidden, block_positions, context, attends, self.run_layer)
            hidden = keep_draft_slots(hidden, spec)
            context_rows = None
            if spec.architecture.needs.context_rows:
                context_rows = drafter.context_rows(tapped[last_context_indices(blocks)])
            outcome, grad = self.objective(Rows(hidden), blocks, last_layer, backward, context_rows)
            if backward:
                self._backward(hidden, context_rows, grad)
            outcomes.append(outcome)
        return outcomes

    def _backward(self, hidden: Tensor, context_rows: Tensor | None, grad: LossGradients) -> None:
        outputs = [hidden]
        grad_outputs = [grad.hidden]
        if context_rows is not None and grad.context_rows is not None:
            outputs.append(context_rows)
            grad_outputs.append(grad.context_rows)
        parts = torch.autograd.grad(outputs, list(self.gradients), grad_outputs)
        for total, part in zip(self.gradients.values(), parts, strict=True):
            total += part
