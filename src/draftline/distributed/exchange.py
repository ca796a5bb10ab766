"""Features on their way to the drafters: from a target in the same process, or from target ranks, in rounds.

A round is lcm(targets, drafters) batches, so each pair of ranks exchanges at most one. Targets fill the next round
while drafters train on this one; then all ranks meet, agree to go on, and make one blocking all-to-all. Nothing is
posted ahead, so a checkpoint, a validation or a stop can come at any point of a round.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from draftline.data.schedule import Batch
from draftline.distributed.layout import Layout, WorkItem
from draftline.distributed.network import Network
from draftline.distributed.stopping import StopRequest
from draftline.errors import RunError
from draftline.system.hardware import Stopwatch, peak_memory
from draftline.target.features import FeatureSource


class TargetUsage(NamedTuple):
    """What one rank's target has done so far, on average."""

    tokens: float = 0.0
    seconds: float = 0.0
    peak_memory: float = 0.0  # bytes; 0 unless the target has ranks of its own


class Feed(Protocol):
    """A drafter rank calls `reach` for every item in order, and `fill` for its own."""

    def reach(self, item: WorkItem) -> None: ...
    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None: ...
    def usage(self) -> TargetUsage: ...
    def close(self) -> None: ...


class LocalFeed:
    def __init__(self, target: FeatureSource, device: torch.device) -> None:
        self.target, self._tokens, self._stopwatch = target, 0, Stopwatch(device)

    def reach(self, item: WorkItem) -> None:
        pass

    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None:
        with self._stopwatch.running():
            self.target.write_features(batch, out)
        self._tokens += batch.num_tokens

    def usage(self) -> TargetUsage:
        return TargetUsage(self._tokens, self._stopwatch.read())

    def close(self) -> None:
        pass


class Exchange:
    """One rank's buffer for a round, and its part in the meeting. On a drafter rank it is the `Feed`."""

    def __init__(
        self, network: Network, layout: Layout, rounds: Iterator[list[WorkItem]], like: Tensor, stop: StopRequest
    ) -> None:
        """`like` is one batch's features."""
        self.rank_group, self.rank, self.layout, self.rounds, self.stop = (
            network.everyone,
            network.rank,
            layout,
            rounds,
            stop,
        )
        self.is_target = self.rank < layout.num_targets
        share = layout.round_size // (layout.num_targets if self.is_target else layout.num_drafters)
        # After each batch's features comes a row that says which batch it is.
        self.buffer = like.new_zeros(share, like.shape[0] + 1, like.shape[1])
        self._usage = TargetUsage()
        self._round: list[WorkItem] = []

    def serve(self, target: FeatureSource, batch_of: Callable[[WorkItem], Batch]) -> None:
        """A target rank's whole life."""
        tokens, stopwatch = 0, Stopwatch(self.buffer.device)
        for number, items in enumerate(self.rounds):
            for place, item in zip(self.buffer, self._own(items), strict=False):
                batch = batch_of(item)
                with stopwatch.running():
                    target.write_features(batch, place[:-1])
                _label(place).copy_(torch.tensor([item.serial, batch.checksum()], dtype=torch.int64).view(torch.uint8))
                tokens += batch.num_tokens
                self.rank_group.watchdog.progress()
            self._usage = TargetUsage(tokens, stopwatch.read(), peak_memory(self.buffer.device))
            if self._meet():
                return
            self._swap(items)
            if number == 2:  # the drafters have been through a whole round by now
                self.rank_group.watchdog.started_up()

    def reach(self, item: WorkItem) -> None:
        if not self._round or item.serial > self._round[-1].serial:
            self._round = next(self.rounds)
            self._meet()
            self._swap(self._round)

    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None:
        place = self.buffer[self._own(self._round).index(item)]
        serial, checksum = _label(place).cpu().view(torch.int64).tolist()
        if (serial, checksum) != (item.serial, batch.checksum()):
            raise RunError(
                f"{self.layout.name(self.layout.target_of(item))} sent the features of other tokens than batch "
                f"{item.serial}. Check that every node runs the same draftline and sees the same run folder."
            )
        out.copy_(place[:-1])

    def usage(self) -> TargetUsage:
        return self._usage

    def close(self) -> None:
        """Release the targets, if they have come to a meeting for a round that will not be trained on."""
        if next(self.rounds, None):
            self._meet(is_over=True)

    def _own(self, items: list[WorkItem]) -> list[WorkItem]:
        """This rank's items, ordered by the rank at the other end, as the all-to-all lays them out."""
        return sorted((item for item in items if self._ends(item)[0] == self.rank), key=self._ends)

    def _ends(self, item: WorkItem) -> tuple[int, int]:
        ends = self.layout.target_of(item), self.layout.drafter_of(item)
        return ends if self.is_target else (ends[1], ends[0])

    def _meet(self, *, is_over: bool = False) -> bool:
        """Whether the drafters have stopped. Only they decide that, at the end of a step; targets pass a signal on."""
        table = self.rank_group.gather([is_over, self.stop.signal_number, *self._usage])
        self.stop.signal_number = self.stop.signal_number or int(table[:, 1].max())
        self._usage = TargetUsage(*table[: self.layout.num_targets, 2:].mean(0).tolist())
        return bool(table[:, 0].any())

    def _swap(self, items: list[WorkItem]) -> None:
        partners = {self._ends(item)[1] for item in self._own(items)}
        counts, none = [int(rank in partners) for rank in self.rank_group.ranks], [0] * self.rank_group.size
        used, empty = self.buffer[: len(partners)], self.buffer.new_empty(0, *self.buffer.shape[1:])
        if self.is_target:
            self.rank_group.all_to_all(empty, used, none, counts)
        else:
            self.rank_group.all_to_all(used, empty, counts, none)


def _label(place: Tensor) -> Tensor:
    return place[-1].view(torch.uint8)[:16]
