"""AdamW on fp32 master weights, sharded over the drafter ranks by whole parameters.

Weights and gradients each live in one flat buffer, ordered by owner. A step is then one reduction to each owner and
one broadcast from it, and with a single rank the same code runs with neither.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from draftline.drafter.model import Drafter
from draftline.drafter.start import start_values
from draftline.kernels.adamw import Update, adamw, sum_squares
from draftline.train.team import Team

STATE = ("master", "mean", "square")  # of each parameter: fp32 weights and Adam's two moments
_ALIGNMENT = 128  # elements; matrix kernels want aligned operands
_CLIP_NORM = 1.0
_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = 0.01


def assign_owners(sizes: dict[str, int], num_owners: int) -> list[list[str]]:
    """The largest first, each to whoever has least."""
    shares: list[list[str]] = [[] for _ in range(num_owners)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        min(shares, key=lambda share: sum(sizes[owned] for owned in share)).append(name)
    return shares


class Optimizer:
    def __init__(self, drafter: Drafter, team: Team) -> None:
        """Moves the drafter's parameters into the flat buffer. They are unset until `start` or `load`."""
        self.team, self.num_updates = team, 0
        self._parameters = dict(drafter.named_parameters())
        sizes = {name: -(-value.numel() // _ALIGNMENT) * _ALIGNMENT for name, value in self._parameters.items()}
        shares = assign_owners(sizes, team.size)
        offsets, edges = {}, [0]
        for share in shares:
            edges.append(edges[-1])
            for name in sorted(share, key=lambda name: -self._parameters[name].ndim):  # only matrices decay
                offsets[name] = edges[-1]
                edges[-1] += sizes[name]
        self._shards = [slice(start, end) for start, end in pairwise(edges)]
        self._weights = drafter.fc.weight.new_zeros(edges[-1])
        self._gradients = torch.zeros_like(self._weights, dtype=torch.float32)

        def view(flat: Tensor, name: str, start: int = 0) -> Tensor:
            like = self._parameters[name]
            return flat[offsets[name] - start :][: like.numel()].view(like.shape)

        for name, parameter in self._parameters.items():
            parameter.data = view(self._weights, name)
        self.gradients = {name: view(self._gradients, name) for name in self._parameters}
        self._own = self._shards[team.index]
        # In fp32 `float` copies nothing, so the weights are their own masters.
        master = self._weights[self._own].float()
        self._flats = master, torch.zeros_like(master), torch.zeros_like(master)
        self._matrices_end = sum(sizes[name] for name in shares[team.index] if self._parameters[name].ndim == 2)
        self.state = {
            name: {kind: view(flat, name, self._own.start) for kind, flat in zip(STATE, self._flats, strict=True)}
            for name in shares[team.index]
        }

    def start(self, head: Tensor, seed: int) -> None:
        values = start_values({name: self._parameters[name].shape for name in self.state}, head, seed)
        self.load(lambda name, kind: values[name] if kind == "master" else None, num_updates=0)

    def load(self, read: Callable[[str, str], Tensor | None], num_updates: int) -> None:
        """Set this rank's share from `read(parameter, kind)`, where None leaves zeros, and pass the weights round."""
        self.num_updates = num_updates
        for name, tensors in self.state.items():
            for kind, tensor in tensors.items():
                if (value := read(name, kind)) is not None:
                    tensor.copy_(value)
        self._weights[self._own] = self._flats[0]
        self._publish()

    def reduce(self) -> Tensor:
        """Sum the ranks' gradients at their owners. Returns the squared norm of this rank's share."""
        for owner, shard in enumerate(self._shards):
            self.team.sum_to(owner, self._gradients[shard])
        return sum_squares(self._gradients[self._own])

    def update(self, rate: float, weight: float, norm: float) -> None:
        """After `reduce`; also clears the gradients. `weight` is the step's total, and `norm` the mean gradient's."""
        self.num_updates += 1
        scale = 1 / (weight * max(1.0, norm / _CLIP_NORM))
        flats = *self._flats, self._gradients[self._own], self._weights[self._own]
        for part, decay in ((slice(self._matrices_end), _WEIGHT_DECAY), (slice(self._matrices_end, None), 0.0)):
            master, mean, square, gradient, weights = (flat[part] for flat in flats)
            adamw(master, mean, square, gradient, weights, Update(rate, decay, *_BETAS, self.num_updates, scale))
        for shard in self._shards:
            if shard != self._own:
                self._gradients[shard].zero_()
        self._publish()

    def clear_gradients(self) -> None:
        self._gradients.zero_()

    def _publish(self) -> None:
        for owner, shard in enumerate(self._shards):
            self.team.broadcast(owner, self._weights[shard])
