"""The drafter's gradients by autograd over its plain modules: the reference for `fused`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftline.drafter.blocks import Pass, keep_draft_slots, slot_positions
from draftline.drafter.model import Drafter, Layer
from draftline.drafter.objective import Objective, Outcome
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
            outcome, grad_hidden = self.objective(Rows(hidden), blocks, last_layer, backward)
            if backward:
                parts = torch.autograd.grad(hidden, list(self.gradients), grad_hidden)
                for total, part in zip(self.gradients.values(), parts, strict=True):
                    total += part
            outcomes.append(outcome)
        return outcomes
