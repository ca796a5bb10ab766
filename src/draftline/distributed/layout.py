"""Which batches a run goes through, and on which ranks. All of it is arithmetic, so ranks agree without talking."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Layout:
    """Target ranks come first, then drafter ranks. Without target ranks, each drafter rank runs its own target."""

    num_targets: int
    num_drafters: int

    @property
    def size(self) -> int:
        return self.num_targets + self.num_drafters

    @property
    def main_rank(self) -> int:
        """The first drafter rank, which writes what is written once."""
        return self.num_targets

    @property
    def round_size(self) -> int:
        return math.lcm(self.num_targets, self.num_drafters)

    def name(self, rank: int) -> str:
        return f"{'target' if rank < self.num_targets else 'drafter'} rank {rank}"

    def target_of(self, item: "WorkItem") -> int:
        return item.serial % self.num_targets

    def drafter_of(self, item: "WorkItem") -> int:
        return self.num_targets + item.serial % self.num_drafters


class WorkItem(NamedTuple):
    """One batch in the stream of work."""

    serial: int  # its place in the whole run, so that resuming does not move a batch to another rank
    is_validation: bool
    number: int  # in its plan
