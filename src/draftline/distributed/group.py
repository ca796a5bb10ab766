"""A group of ranks that talk to each other. A team of one needs no process group, and its calls do nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from draftline.distributed.watchdog import PeerLost, Watchdog


@dataclass
class RankGroup:
    ranks: Sequence[int] = (0,)
    index: int = 0  # this rank's place in `ranks`
    data: dist.ProcessGroup | None = None  # for tensors on the device: NCCL, or gloo on a CPU
    control: dist.ProcessGroup | None = None  # gloo, for small numbers on the host
    watchdog: Watchdog = field(default_factory=Watchdog)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def sum_to(self, owner: int, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            with self.waiting():
                dist.reduce(tensor, self.ranks[owner], group=self.data)

    def broadcast(self, owner: int, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            with self.waiting():
                dist.broadcast(tensor, self.ranks[owner], group=self.data)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, counts_in: list[int], counts_out: list[int]) -> None:
        with self.waiting():
            dist.all_to_all_single(incoming, outgoing, counts_in, counts_out, group=self.data)
            if incoming.is_cuda:
                torch.cuda.current_stream().synchronize()

    def gather(self, values: Sequence[float] = (0,)) -> Tensor:
        """Every rank's `values`, as float64 [ranks, values] on the host. Also a barrier."""
        table = torch.zeros(self.size, len(values), dtype=torch.float64)
        table[self.index] = torch.tensor(values, dtype=torch.float64)
        return self.add_up(table)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on the host over all ranks, in place."""
        if self.size > 1:
            with self.waiting():
                dist.all_reduce(tensor, group=self.control)
        return tensor

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time in here is spent on other ranks, and an error in here is their failure."""
        with self.watchdog.waiting():
            try:
                yield
            except RuntimeError as error:
                if isinstance(error, dist.DistNetworkError) or "gloo" in str(error) or "remote process" in str(error):
                    raise PeerLost(str(error).splitlines()[0]) from error
                raise
