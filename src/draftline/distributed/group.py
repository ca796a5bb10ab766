"""A group of ranks and its collectives. A group of one needs no process group, and its calls do nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from draftline.distributed.watchdog import PeerLost, Watchdog
from draftline.errors import RunError
from draftline.system.hardware import synchronize

T = TypeVar("T")


@dataclass
class RankGroup:
    """Some ranks, as seen from one of them. Every collective has finished when its method returns."""

    ranks: Sequence[int] = (0,)
    index: int = 0  # this rank's place in `ranks`
    data: dist.ProcessGroup | None = None  # for tensors on the device: NCCL, or gloo on a CPU
    control: dist.ProcessGroup | None = None  # gloo, for small numbers on the host
    watchdog: Watchdog = field(default_factory=Watchdog)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_to(self, owner: int, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks into the copy at `ranks[owner]`."""
        if self.size > 1 and tensor.numel():
            with self._device_collective(tensor.device):
                dist.reduce(tensor, self.ranks[owner], group=self.data)

    def broadcast(self, owner: int, tensor: Tensor) -> None:
        """Overwrite `tensor` on all ranks with the copy at `ranks[owner]`."""
        if self.size > 1 and tensor.numel():
            with self._device_collective(tensor.device):
                dist.broadcast(tensor, self.ranks[owner], group=self.data)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, counts_in: list[int], counts_out: list[int]) -> None:
        """Send `counts_out[i]` rows of `outgoing` to the i-th rank, and receive `counts_in[i]` rows from it."""
        with self._device_collective(incoming.device):
            dist.all_to_all_single(incoming, outgoing, counts_in, counts_out, group=self.data)

    def gather(self, values: Sequence[float] = (0,)) -> Tensor:
        """Return every rank's `values`, as float64 [ranks, values] on the host. This is also a barrier."""
        table = torch.zeros(self.size, len(values), dtype=torch.float64)
        table[self.index] = torch.tensor(values, dtype=torch.float64)
        return self.add_up(table)

    def gather_objects(self, own: T) -> list[T]:
        """Return every rank's object, in the order of `ranks`. This is also a barrier."""
        objects = [own] * self.size
        if self.size > 1:
            with self.waiting():
                dist.all_gather_object(objects, own, group=self.control)
        return objects

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on the host over all ranks, in place."""
        if self.size > 1:
            with self.waiting():
                dist.all_reduce(tensor, group=self.control)
        return tensor

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as time spent on other ranks, and a lost connection in it as their failure."""
        with self.watchdog.waiting():
            try:
                yield
            except RuntimeError as error:
                text = str(error)
                if isinstance(error, dist.DistNetworkError) or "gloo" in text or "remote process" in text:
                    raise PeerLost(text.splitlines()[0]) from error
                if "ncclSystemError" in text:
                    raise RunError(
                        f"{text.strip()}\nAcross nodes, set NCCL_SOCKET_IFNAME to the network interface that "
                        "connects them."
                    ) from error
                raise

    @contextmanager
    def _device_collective(self, device: torch.device) -> Iterator[None]:
        """Wait for a collective on the device, so that the watchdog blames the right rank if it hangs.

        An NCCL call only queues its work. Without the second synchronize, a rank would block at its next read from the
        GPU, and seem to have stalled itself. Without the first, its own hung kernel would pass for waiting.
        """
        synchronize(device)
        with self.waiting():
            yield
            synchronize(device)
