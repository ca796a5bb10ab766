"""AdamW or Muon on fp32 master weights, sharded over the drafter ranks by whole parameters.

Weights and gradients each live in one flat buffer, ordered by owner. A step is then one reduction to each owner and
one broadcast from it, and with a single rank the same code runs with neither. Within an owner's shard come AdamW's
vectors, its matrices, then Muon's matrices by shape, so that equal shapes are one stack without any copying:

    | rank 0: undecayed, decayed, Muon (down, down, ..., qkv, qkv, ...) | rank 1: ... |

AdamW is Loshchilov and Hutter's. Muon (Jordan et al.) updates a matrix W with gradient G, at learning rate η, by

    M = μ M + G
    W = (1 - η λ) W - 0.2 η √max(rows, columns) · orthogonalise(G + μ M)

The factor before `orthogonalise` is from Liu et al., "Muon is Scalable for LLM Training". It gives the update the
root mean square of a typical AdamW update, so that one learning rate serves both.
"""

import math
import re
from collections.abc import Callable, Mapping
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.distributed.group import RankGroup
from draftline.drafter.model import Drafter
from draftline.drafter.parameters import Treatment, choose_treatments, count_muon_matrices
from draftline.kernels.adamw import Update, adamw, sum_squares
from draftline.kernels.compiling import capture, upload
from draftline.kernels.muon import ELEMENTS_PER_STACK
from draftline.kernels.muon_update import Stack, muon

_ALIGNMENT = 128  # elements; matmul kernels want aligned operands
_MAX_GRADIENT_NORM = 1.0
_ADAMW_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = {Treatment.UNDECAYED: 0.0, Treatment.DECAYED: 0.01, Treatment.MUON: 0.1}
_MUON_RMS = 0.2


class _Group(NamedTuple):
    """Neighbouring parameters of this rank that are updated together. The tensors are flat views of the buffers."""

    treatment: Treatment
    first_name: str  # under Muon, all of the group have this parameter's shape
    master: Tensor
    mean: Tensor  # AdamW's first moment, or Muon's momentum
    square: Tensor  # AdamW's second moment; empty under Muon
    gradient: Tensor
    weights: Tensor  # what the drafter computes with, in its own number format


def assign_owners(sizes: dict[str, int], num_owners: int) -> list[list[str]]:
    """Share out parameters by their `sizes`: the largest first, each to the owner that has the fewest elements."""
    shares: list[list[str]] = [[] for _ in range(num_owners)]
    loads = [0] * num_owners
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owner = loads.index(min(loads))
        shares[owner].append(name)
        loads[owner] += sizes[name]
    return shares


class Optimizer:
    """Owns the drafter's weights, their `gradients` and this rank's `state`, the last two by parameter name.

    A parameter's state has the parts "master", "mean" and, under AdamW, "square". Checkpoints store those names.
    """

    def __init__(self, drafter: Drafter, rank_group: RankGroup, kind: str, momentum: float) -> None:
        """Moves the drafter's parameters into the flat buffer. They are unset until `start` or `load`.

        `kind` is "muon" or "adamw", and `momentum` is Muon's μ.
        """
        self._momentum = momentum
        self.rank_group = rank_group
        self.num_updates = 0
        self._parameters = dict(drafter.named_parameters())
        self._treatments = choose_treatments(drafter, kind)
        self._sizes = {name: _aligned(parameter.numel()) for name, parameter in self._parameters.items()}
        shares = [sorted(share, key=self._group_key) for share in assign_owners(self._sizes, rank_group.size)]
        self._offsets, self._shards = self._lay_out(shares)

        self._weights = drafter.fc.weight.new_zeros(self._shards[-1].stop)
        self._gradients = torch.zeros_like(self._weights, dtype=torch.float32)
        for name, parameter in self._parameters.items():
            parameter.data = self._view(self._weights, name)
        self.gradients = {name: self._view(self._gradients, name) for name in self._parameters}

        own_names = shares[rank_group.index]
        self._own_shard = self._shards[rank_group.index]
        adamw_names = [name for name in own_names if self._treatments[name] != Treatment.MUON]
        # In fp32 this copies nothing: the weights are their own masters.
        self._master = self._weights[self._own_shard].float()
        self._square = self._master.new_zeros(sum(self._sizes[name] for name in adamw_names))
        self._mean = torch.zeros_like(self._master)
        self.state = {name: self._state_of(name) for name in own_names}
        groups = [self._make_group(list(names)) for _, names in groupby(own_names, self._group_key)]
        self._adamw_groups = [group for group in groups if group.treatment != Treatment.MUON]
        muon_groups = [group for group in groups if group.treatment == Treatment.MUON]
        self._muon_stacks = [stack for group in muon_groups for stack in self._stacks(group)]

        # Muon is a hundred small launches, which for a small drafter take longer than the work, so it is a CUDA graph
        # that reads its scalars from the device. The runs that capture it change nothing, since all is zero so far.
        self._muon_scalars = self._master.new_zeros(3)
        self._run_muon = self._muon
        if self._master.is_cuda and self._muon_stacks:
            self._run_muon = capture([self._muon], self._master.device)[0].replay

    def own_shapes(self) -> dict[str, torch.Size]:
        """The shapes of the parameters that this rank owns."""
        return {name: self._parameters[name].shape for name in self.state}

    def start(self, values: Mapping[str, Tensor]) -> None:
        """Begin a run from `values`, which holds at least this rank's parameters."""

        def read(name: str, part: str) -> Tensor | None:
            return values[name] if part == "master" else None

        self.load(read, num_updates=0)

    def load(self, read: Callable[[str, str], Tensor | None], num_updates: int) -> None:
        """Set this rank's state from `read(parameter, part)`, where None leaves zeros, and broadcast the weights."""
        self.num_updates = num_updates
        for name, parts in self.state.items():
            for part, tensor in parts.items():
                value = read(name, part)
                if value is not None:
                    tensor.copy_(value)
        self._weights[self._own_shard] = self._master
        self._broadcast_weights()

    def reduce(self) -> Tensor:
        """Sum the ranks' gradients at their owners. Returns the squared norm of this rank's shard."""
        for owner, shard in enumerate(self._shards):
            self.rank_group.sum_to(owner, self._gradients[shard])
        return sum_squares(self._gradients[self._own_shard])

    def update(self, rate: float, weight: float, norm: float) -> None:
        """After `reduce`, take one step at the learning rate `rate`, and clear the gradients.

        The gradients are sums. `weight` is the step's total loss weight, by which they are divided, and `norm` is the
        norm of that mean gradient, by which it is clipped.
        """
        self.num_updates += 1
        gradient_scale = 1 / (weight * max(1.0, norm / _MAX_GRADIENT_NORM))
        for group in self._adamw_groups:
            update = Update(rate, _WEIGHT_DECAY[group.treatment], *_ADAMW_BETAS, self.num_updates, gradient_scale)
            adamw(group.master, group.mean, group.square, group.gradient, group.weights, update)
        decay_factor = 1 - rate * _WEIGHT_DECAY[Treatment.MUON]
        upload(self._muon_scalars, torch.tensor([gradient_scale, decay_factor, -rate * _MUON_RMS]))
        self._run_muon()
        for shard in self._shards:
            if shard != self._own_shard:  # the updates have cleared that one
                self._gradients[shard].zero_()
        self._broadcast_weights()

    def clear_gradients(self) -> None:
        """Drop the gradients of a step that makes no update."""
        self._gradients.zero_()

    def _muon(self) -> None:
        """Update all of this rank's Muon matrices, and clear their gradients."""
        for stack in self._muon_stacks:
            muon(stack, self._muon_scalars, self._momentum)

    def _stacks(self, group: _Group) -> list[Stack]:
        """Cut a Muon group into stacks. Their size is limited, because orthogonalising makes several copies of one."""
        parameter = self._parameters[group.first_name]
        size = self._sizes[group.first_name]
        num_matrices = count_muon_matrices(group.first_name)
        parts = []
        for flat in (group.master, group.mean, group.gradient, group.weights):
            unpadded = flat.view(-1, size)[:, : parameter.numel()]
            matrices = unpadded.unflatten(1, (num_matrices, -1, parameter.shape[1]))
            parts.append(matrices.split(max(1, ELEMENTS_PER_STACK // size)))
        return [Stack(*views) for views in zip(*parts, strict=True)]

    def _broadcast_weights(self) -> None:
        for owner, shard in enumerate(self._shards):
            self.rank_group.broadcast(owner, self._weights[shard])

    def _group_key(self, name: str) -> tuple[Treatment, str]:
        """What orders a shard and cuts it into groups. Under Muon, a group is one matrix's namesakes in all layers."""
        treatment = self._treatments[name]
        if treatment == Treatment.MUON:
            return treatment, re.sub(r"layers\.\d+", "", name)
        return treatment, ""

    def _lay_out(self, shares: list[list[str]]) -> tuple[dict[str, int], list[slice]]:
        """Each parameter's offset in the flat buffers, and each owner's shard of them."""
        offsets = {}
        shards = []
        end = 0
        for share in shares:
            start = end
            for name in share:
                offsets[name] = end
                end += self._sizes[name]
            shards.append(slice(start, end))
        return offsets, shards

    def _view(self, flat: Tensor, name: str, flat_start: int = 0) -> Tensor:
        """A parameter's place in a buffer that begins at the offset `flat_start`, in the parameter's shape."""
        parameter = self._parameters[name]
        start = self._offsets[name] - flat_start
        return flat[start : start + parameter.numel()].view(parameter.shape)

    def _state_of(self, name: str) -> dict[str, Tensor]:
        buffers = {"master": self._master, "mean": self._mean}
        if self._treatments[name] != Treatment.MUON:
            buffers["square"] = self._square
        return {part: self._view(flat, name, self._own_shard.start) for part, flat in buffers.items()}

    def _make_group(self, names: list[str]) -> _Group:
        start = self._offsets[names[0]] - self._own_shard.start
        span = slice(start, start + sum(self._sizes[name] for name in names))
        return _Group(
            treatment=self._treatments[names[0]],
            first_name=names[0],
            master=self._master[span],
            mean=self._mean[span],
            square=self._square[span],
            gradient=self._gradients[self._own_shard][span],
            weights=self._weights[self._own_shard][span],
        )


def _aligned(num_elements: int) -> int:
    return math.ceil(num_elements / _ALIGNMENT) * _ALIGNMENT
