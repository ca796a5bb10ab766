"""The drafter's gradients by autograd over its plain modules: the reference for `fused`."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftline.drafter.blocks import Pass, slot_positions
from draftline.drafter.model import Drafter, Layer
from draftline.drafter.objective import Objective, Outcome
from draftline.kernels.rows import Rows


class EagerDrafter:
    def __init__(
        self,
        drafter: Drafter,
        gradients: Mapping[Tensor, Tensor],
        mask: Tensor,
        objective: Objective,
        num_recomputed: int,
    ) -> None:
        """Recomputes all layers, or none."""
        self.drafter, self.mask, self.objective = drafter, mask, objective
        self.gradients = {weight: total for weight, total in gradients.items() if weight not in objective.gradients}
        recompute = partial(checkpoint, Layer.forward, use_reentrant=False, preserve_rng_state=False)
        self.run_layer = recompute if num_recomputed else Layer.forward

    def weights_changed(self) -> None:
        pass

    @torch.enable_grad()  # also without a backward pass, or flex attention would compile again
    def run(self, features: Tensor, positions: Tensor, passes: Iterable[Pass], backward: bool) -> list[Outcome]:
        drafter, block_size, outcomes = self.drafter, self.drafter.spec.block_size, []
        features, last = features[:, : drafter.spec.feature_size], features[:, drafter.spec.feature_size :]
        for blocks, attends in passes:
            hidden = drafter.embed(blocks.embedded, self.mask, block_size)
            context = drafter.context(features, positions)
            hidden = drafter(hidden, slot_positions(blocks.positions, block_size), context, attends, self.run_layer)
            hidden = hidden.unflatten(0, (-1, block_size))[:, 1:].flatten(0, 1)
            outcome, gradient = self.objective(Rows(hidden), blocks, last, backward)
            if backward:
                parts = torch.autograd.grad(hidden, list(self.gradients), gradient)
                for total, part in zip(self.gradients.values(), parts, strict=True):
                    total += part
            outcomes.append(outcome)
        return outcomes
