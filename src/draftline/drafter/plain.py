"""The drafter's gradients by autograd over its plain modules: the reference for `fused`."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from draftline.drafter.blocks import Pass, slot_positions
from draftline.drafter.model import Drafter, Layer
from draftline.kernels.head_loss import HeadLoss
from draftline.kernels.rows import Rows


class PlainDrafter:
    def __init__(
        self, drafter: Drafter, gradients: Mapping[str, Tensor], mask: Tensor, head: HeadLoss, num_recomputed: int
    ) -> None:
        """Recomputes all layers, or none."""
        self.drafter, self.gradients, self.mask, self.head = drafter, gradients, mask, head
        recompute = partial(checkpoint, Layer.forward, use_reentrant=False, preserve_rng_state=False)
        self.run_layer = recompute if num_recomputed else Layer.forward

    def weights_changed(self) -> None:
        pass

    @torch.enable_grad()
    def add_gradients(self, features: Tensor, positions: Tensor, passes: Iterable[Pass]) -> list[Tensor]:
        drafter, block_size, figures = self.drafter, self.drafter.spec.block_size, []
        parameters = [drafter.get_parameter(name) for name in self.gradients]
        for blocks, attends in passes:
            hidden = drafter.embed(blocks.embedded, self.mask, block_size)
            context = drafter.context(features, positions)
            hidden = drafter(hidden, slot_positions(blocks.positions, block_size), context, attends, self.run_layer)
            hidden = hidden.unflatten(0, (-1, block_size))[:, 1:].flatten(0, 1)
            result = self.head(Rows(hidden.detach()), blocks.labels.flatten(), blocks.weights.flatten())
            gradients = torch.autograd.grad(hidden, parameters, result.gradient)
            for total, gradient in zip(self.gradients.values(), gradients, strict=True):
                total += gradient
            figures.append(result.figures)
        return figures
