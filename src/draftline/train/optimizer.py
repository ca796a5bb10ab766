"""AdamW or Muon on fp32 master weights, sharded over the drafter ranks by whole parameters.

Weights and gradients each live in one flat buffer, ordered by owner. A step is then one reduction to each owner and
one broadcast from it, and with a single rank the same code runs with neither. Within an owner's share come AdamW's
vectors, its matrices, then Muon's matrices by shape, so that equal shapes are one stack without any copying.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, pairwise

import torch
from torch import Tensor

from draftline.distributed.group import RankGroup
from draftline.drafter.model import Drafter
from draftline.drafter.parameters import treatment_of
from draftline.kernels.adamw import Update, adamw, sum_squares
from draftline.kernels.compiling import capture, upload
from draftline.kernels.muon import ELEMENTS_PER_STACK, orthogonalise

_ALIGNMENT = 128  # elements; matrix kernels want aligned operands
_CLIP_NORM = 1.0
_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = {"undecayed": 0.0, "decayed": 0.01, "muon": 0.1}
_MOMENTUM = 0.95
_MUON_RMS = 0.2  # that of a typical AdamW update, so that one learning rate serves both


def assign_owners(sizes: dict[str, int], num_owners: int) -> list[list[str]]:
    """The largest first, each to whoever has least."""
    shares: list[list[str]] = [[] for _ in range(num_owners)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        min(shares, key=lambda share: sum(sizes[owned] for owned in share)).append(name)
    return shares


class Optimizer:
    def __init__(self, drafter: Drafter, rank_group: RankGroup, kind: str = "adamw") -> None:
        """Moves the drafter's parameters into the flat buffer. They are unset until `start` or `load`."""
        self.rank_group, self.num_updates = rank_group, 0
        self._parameters = parameters = dict(drafter.named_parameters())
        self._sizes = {name: -(-value.numel() // _ALIGNMENT) * _ALIGNMENT for name, value in parameters.items()}
        treatments = {name: treatment_of(name, value, kind) for name, value in parameters.items()}

        def group(name: str) -> tuple[int, str]:
            role = re.sub(r"^layers\.\d+", "", name) if treatments[name] == "muon" else ""
            return list(_WEIGHT_DECAY).index(treatments[name]), role

        shares = [sorted(share, key=group) for share in assign_owners(self._sizes, rank_group.size)]
        self._offsets, edges = {}, [0]
        for share in shares:
            edges.append(edges[-1])
            for name in share:
                self._offsets[name] = edges[-1]
                edges[-1] += self._sizes[name]
        self._shards = [slice(start, end) for start, end in pairwise(edges)]
        self._weights = drafter.fc.weight.new_zeros(edges[-1])
        self._gradients = torch.zeros_like(self._weights, dtype=torch.float32)
        for name, parameter in parameters.items():
            parameter.data = self._view(self._weights, name, 0)
        self.gradients = {name: self._view(self._gradients, name, 0) for name in parameters}

        self._own, own = self._shards[rank_group.index], shares[rank_group.index]
        self._groups = [(treatments[names[0]], names) for names in (list(names) for _, names in groupby(own, group))]
        master = self._weights[self._own].float()  # in fp32 this copies nothing: the weights are their own masters
        square = master.new_zeros(sum(self._sizes[name] for name in own if treatments[name] != "muon"))
        self._flats = {"master": master, "mean": torch.zeros_like(master), "square": square}
        self.state = {
            name: {
                part: self._view(flat, name, self._own.start)
                for part, flat in self._flats.items()
                if part != "square" or treatments[name] != "muon"
            }
            for name in own
        }
        # Muon is a hundred small launches, which for a small drafter take longer than the work. All is zero so far.
        self._muon_factors, self._run_muon = master.new_zeros(3), self._muon
        if master.is_cuda and any(treatments[name] == "muon" for name in own):
            self._run_muon = capture([self._muon], master.device)[0].replay

    def _view(self, flat: Tensor, name: str, start: int) -> Tensor:
        like = self._parameters[name]
        return flat[self._offsets[name] - start :][: like.numel()].view(like.shape)

    def own_shapes(self) -> dict[str, torch.Size]:
        return {name: self._parameters[name].shape for name in self.state}

    def start(self, values: Mapping[str, Tensor]) -> None:
        """`values` holds at least this rank's parameters."""
        self.load(lambda name, part: values[name] if part == "master" else None, num_updates=0)

    def load(self, read: Callable[[str, str], Tensor | None], num_updates: int) -> None:
        """Set this rank's share from `read(parameter, part)`, where None leaves zeros, and pass the weights round."""
        self.num_updates = num_updates
        for name, tensors in self.state.items():
            for part, tensor in tensors.items():
                if (value := read(name, part)) is not None:
                    tensor.copy_(value)
        self._weights[self._own] = self._flats["master"]
        self._publish()

    def reduce(self) -> Tensor:
        """Sum the ranks' gradients at their owners. Returns the squared norm of this rank's share."""
        for owner, shard in enumerate(self._shards):
            self.rank_group.sum_to(owner, self._gradients[shard])
        return sum_squares(self._gradients[self._own])

    def update(self, rate: float, weight: float, norm: float) -> None:
        """After `reduce`; also clears the gradients. `weight` is the step's total, and `norm` the mean gradient's."""
        self.num_updates += 1
        scale = 1 / (weight * max(1.0, norm / _CLIP_NORM))
        for treatment, _, (master, mean, square, gradient, weights) in self._stretches():
            if treatment != "muon":
                update = Update(rate, _WEIGHT_DECAY[treatment], *_BETAS, self.num_updates, scale)
                adamw(master, mean, square, gradient, weights, update)
        upload(self._muon_factors, torch.tensor([scale, 1 - rate * _WEIGHT_DECAY["muon"], -rate * _MUON_RMS]))
        self._run_muon()
        for shard in self._shards:
            if shard != self._own:
                self._gradients[shard].zero_()
        self._publish()

    def _stretches(self) -> Iterator[tuple[str, str, list[Tensor]]]:
        """For each group: its treatment, one of its names, and its part of the state, the gradients and the weights."""
        flats, start = (*self._flats.values(), self._gradients[self._own], self._weights[self._own]), 0
        for treatment, names in self._groups:
            end = start + sum(self._sizes[name] for name in names)
            yield treatment, names[0], [flat[start:end] for flat in flats]
            start = end

    def _muon(self) -> None:
        """A gate and its up projection count as two matrices."""
        scale, kept, step = self._muon_factors
        for treatment, name, (master, mean, _, gradient, weights) in self._stretches():
            if treatment != "muon":
                continue
            like, size = self._parameters[name], self._sizes[name]
            shape = (2, len(like) // 2, like.shape[1]) if "gate_up" in name else (1, *like.shape)
            torch.add(gradient.mul_(scale), mean, alpha=_MOMENTUM, out=mean)
            gradient.add_(mean, alpha=_MOMENTUM)  # Nesterov's look ahead
            stacks = [
                flat.view(-1, size)[:, : like.numel()].unflatten(1, shape) for flat in (master.mul_(kept), gradient)
            ]
            for masters, ahead in zip(
                *(stack.split(max(1, ELEMENTS_PER_STACK // size)) for stack in stacks), strict=True
            ):
                direction = orthogonalise(ahead.flatten(0, 1), weights.dtype).unflatten(0, ahead.shape[:2])
                masters.addcmul_(direction, step, value=max(shape[1:]) ** 0.5)
            weights.copy_(master)
            gradient.zero_()

    def clear_gradients(self) -> None:
        self._gradients.zero_()

    def _publish(self) -> None:
        for owner, shard in enumerate(self._shards):
            self.rank_group.broadcast(owner, self._weights[shard])
