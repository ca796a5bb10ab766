"""Bring features to the drafters: from a target in the same process, or from target ranks, in rounds.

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

_LABEL_BYTES = 16  # two int64: a batch's serial and its checksum
_START_UP_ROUNDS = 3  # once this many are sent, the drafters have been through a whole round


class TargetUsage(NamedTuple):
    """What one rank's target has done so far, on average."""

    tokens: float = 0.0
    seconds: float = 0.0
    peak_memory: float = 0.0  # bytes; 0 unless the target has ranks of its own


class Feed(Protocol):
    """Where a drafter rank gets its features from."""

    def reach(self, item: WorkItem) -> None:
        """Advance to `item`. A drafter rank calls this for every item in order, other ranks' included."""

    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None:
        """Write the features of one of this rank's own items to `out` [token budget, taps * hidden size]."""

    def usage(self) -> TargetUsage:
        """Return the target's running totals."""

    def close(self) -> None:
        """Say that no more items will be reached."""


class LocalFeed:
    """The `Feed` of a colocated rank, which runs the target itself."""

    def __init__(self, target: FeatureSource, device: torch.device) -> None:
        self.target = target
        self._num_tokens = 0
        self._stopwatch = Stopwatch(device)

    def reach(self, item: WorkItem) -> None:
        pass

    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None:
        with self._stopwatch.running():
            self.target.write_features(batch, out)
        self._num_tokens += batch.num_tokens

    def usage(self) -> TargetUsage:
        return TargetUsage(self._num_tokens, self._stopwatch.read())

    def close(self) -> None:
        pass


class Exchange:
    """One rank's buffer for a round, and its part in the all-to-all. On a drafter rank it is the `Feed`."""

    def __init__(
        self, network: Network, layout: Layout, rounds: Iterator[list[WorkItem]], like: Tensor, stop: StopRequest
    ) -> None:
        """`like` has the shape [token budget, taps * hidden size], dtype and device of one batch's features."""
        self.rank_group = network.everyone
        self.rank = network.rank
        self.layout = layout
        self.rounds = rounds
        self.stop = stop
        self.is_target = layout.is_target(self.rank)
        ranks_in_role = layout.num_targets if self.is_target else layout.num_drafters
        num_tokens, width = like.shape
        # [this rank's batches in a round, token budget + 1, width]. The extra row says which batch an entry holds.
        self.buffer = like.new_zeros(layout.round_size // ranks_in_role, num_tokens + 1, width)
        self._usage = TargetUsage()
        self._round: list[WorkItem] = []

    def serve(self, target: FeatureSource, batch_of: Callable[[WorkItem], Batch]) -> None:
        """Run a target rank: compute and send features until the rounds run out or the drafters stop."""
        watchdog = self.rank_group.watchdog
        stopwatch = Stopwatch(self.buffer.device)
        num_tokens = 0
        for round_number, items in enumerate(self.rounds, start=1):
            for entry, item in zip(self.buffer, self._own_items(items), strict=False):
                batch = batch_of(item)
                with stopwatch.running():
                    target.write_features(batch, entry[:-1])
                _write_label(entry, _Label(item.serial, batch.checksum()))
                num_tokens += batch.num_tokens
                watchdog.progress()
            self._usage = TargetUsage(num_tokens, stopwatch.read(), peak_memory(self.buffer.device))
            have_drafters_stopped = self._meet()
            if have_drafters_stopped:
                return
            self._transfer(items)
            if round_number == _START_UP_ROUNDS:
                watchdog.started_up()

    def reach(self, item: WorkItem) -> None:
        """Receive the next round, if `item` lies beyond this one."""
        if not self._round or item.serial > self._round[-1].serial:
            self._round = next(self.rounds)
            self._meet()
            self._transfer(self._round)

    def fill(self, item: WorkItem, batch: Batch, out: Tensor) -> None:
        """Copy an item's features out of the buffer, after checking that they are those of `batch`."""
        entry = self.buffer[self._own_items(self._round).index(item)]
        if _read_label(entry) != _Label(item.serial, batch.checksum()):
            sender = self.layout.name(self.layout.target_of(item))
            raise RunError(
                f"{sender} sent the features of other tokens than batch {item.serial}. "
                "Check that every node runs the same draftline and sees the same run folder."
            )
        out.copy_(entry[:-1])

    def usage(self) -> TargetUsage:
        return self._usage

    def close(self) -> None:
        """Release the targets, if they are about to send a round that will not be trained on."""
        if next(self.rounds, None):
            self._meet(is_over=True)

    def _own_items(self, items: list[WorkItem]) -> list[WorkItem]:
        """Return this rank's items, ordered by the rank at the other end, as the all-to-all lays them out."""
        own_items = [item for item in items if self.rank in (self.layout.target_of(item), self.layout.drafter_of(item))]
        return sorted(own_items, key=self._peer_of)

    def _peer_of(self, item: WorkItem) -> int:
        """Return the rank that this one sends the item to, or receives it from."""
        if self.is_target:
            return self.layout.drafter_of(item)
        return self.layout.target_of(item)

    def _meet(self, *, is_over: bool = False) -> bool:
        """Wait for all ranks, share signals and the targets' usage, and return whether the drafters have stopped.

        Only the drafters decide to stop, at the end of a step. A target passes its signal on to them.
        """
        table = self.rank_group.gather([is_over, self.stop.signal_number, *self._usage])
        is_over_by_rank = table[:, 0]
        signal_by_rank = table[:, 1]
        usage_by_target = table[: self.layout.num_targets, 2:]
        highest_signal = int(signal_by_rank.max())
        if highest_signal and not self.stop.signal_number:
            self.stop.signal_number = highest_signal
        self._usage = TargetUsage(*usage_by_target.mean(0).tolist())
        return bool(is_over_by_rank.any())

    def _transfer(self, items: list[WorkItem]) -> None:
        """Move a round's features from the targets' buffers to the drafters'."""
        peers = {self._peer_of(item) for item in self._own_items(items)}
        counts = [int(rank in peers) for rank in self.rank_group.ranks]
        no_counts = [0] * self.rank_group.size
        entries = self.buffer[: len(peers)]
        no_entries = self.buffer.new_empty(0, *self.buffer.shape[1:])
        if self.is_target:
            self.rank_group.all_to_all(no_entries, entries, no_counts, counts)
        else:
            self.rank_group.all_to_all(entries, no_entries, counts, no_counts)


class _Label(NamedTuple):
    """Identifies the batch in a buffer entry. It is stored in the first bytes of the entry's last row."""

    serial: int
    checksum: int


def _label_bytes(entry: Tensor) -> Tensor:
    return entry[-1].view(torch.uint8)[:_LABEL_BYTES]


def _write_label(entry: Tensor, label: _Label) -> None:
    _label_bytes(entry).copy_(torch.tensor(label, dtype=torch.int64).view(torch.uint8))


def _read_label(entry: Tensor) -> _Label:
    return _Label(*_label_bytes(entry).cpu().view(torch.int64).tolist())
