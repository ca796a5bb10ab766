"""Which rank has which role, and which ranks handle a batch. All of it is arithmetic: ranks agree without talking."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class WorkItem(NamedTuple):
    """One batch in the stream of work."""

    serial: int  # its place in the whole run, so that resuming does not move a batch to another rank
    is_validation: bool
    number: int  # its place in the training or the validation schedule


@dataclass(frozen=True)
class Layout:
    """The roles of a run's ranks: target ranks come first, then drafter ranks.

    Without target ranks the run is colocated: each drafter rank runs its own target, or asks its node's engines.
    """

    num_targets: int
    num_drafters: int
    engine_gpus: int = 0  # on each node, the GPUs after the ranks' that engines have to themselves

    @property
    def size(self) -> int:
        """The world size."""
        return self.num_targets + self.num_drafters

    @property
    def main_rank(self) -> int:
        """The first drafter rank, which writes what is written once."""
        return self.num_targets

    @property
    def round_size(self) -> int:
        """The number of batches in one feature exchange."""
        return math.lcm(self.num_targets, self.num_drafters)

    def is_target(self, rank: int) -> bool:
        return rank < self.num_targets

    def name(self, rank: int) -> str:
        """Return what messages call a rank."""
        if self.is_target(rank):
            return f"target rank {rank}"
        return f"drafter rank {rank}"

    def target_of(self, item: WorkItem) -> int:
        """Return the rank that computes the item's features."""
        return item.serial % self.num_targets

    def drafter_of(self, item: WorkItem) -> int:
        """Return the rank that trains or validates on the item."""
        return self.num_targets + item.serial % self.num_drafters
