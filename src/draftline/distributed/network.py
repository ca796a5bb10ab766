"""Join the other ranks, and notice at once when one of them dies."""

import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout
from draftline.distributed.watchdog import PeerLost, Watchdog
from draftline.errors import RunError

# A collective's own timeout would run on through another rank's compiling, validating and saving. The watchdog keeps
# time in its place.
FOREVER = timedelta(days=7)


@dataclass
class Network:
    """As constructed, that of a process on its own."""

    everyone: RankGroup = field(default_factory=RankGroup)
    drafters: RankGroup = field(default_factory=RankGroup)  # not to be used by a target rank
    leave: Callable[[], None] = lambda: None

    @property
    def rank(self) -> int:
        return self.everyone.index

    @property
    def watchdog(self) -> Watchdog:
        return self.everyone.watchdog


def use_own_gpu() -> None:
    """Make this rank's GPU the current one. With more ranks than GPUs, ranks share."""
    num_gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % num_gpus)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > num_gpus:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"draftline-{os.environ['RANK']}", NCCL_IB_DISABLE="1")


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of `store` that no earlier attempt has used.

    torchrun keeps its store over restarts, dead ranks' addresses included, and its count of restarts can differ
    between nodes. So each rank asks under a new random name, and rank 0 answers with its own.
    """
    name = uuid.uuid4().hex
    store.set(f"asking/{rank}", name)
    if rank == 0:
        while store.add(f"{name}/joined", 0) < size - 1:
            for asking in store.multi_get([f"asking/{other}" for other in range(size)]):
                store.set(f"answer/{asking.decode()}", name)
            time.sleep(0.1)
    else:
        name = store.get(f"answer/{name}").decode()
        store.add(f"{name}/joined", 1)
    return dist.PrefixStore(name, store)


def connect(
    store: dist.Store, rank: int, layout: Layout, on_gpu: bool, watchdog: Watchdog, give_up: Callable[[RunError], None]
) -> Network:
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)

    def rank_group(ranks: range) -> RankGroup:
        groups = [
            dist.new_group(list(ranks), timeout=FOREVER, backend=backend) if len(ranks) > 1 else None
            for backend in ("nccl" if on_gpu else "gloo", "gloo")
        ]
        return RankGroup(ranks, rank - ranks[0], groups[0], groups[1], watchdog)

    with RankGroup(watchdog=watchdog).waiting():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.size, timeout=FOREVER)
        everyone, drafters = rank_group(range(layout.size)), rank_group(range(layout.main_rank, layout.size))
    peers = [other for other in everyone.ranks if other != rank and layout.main_rank in (rank, other)]
    lifelines = [threading.Thread(target=_hold, args=(peer, layout, give_up), daemon=True) for peer in peers]
    for lifeline in lifelines:
        lifeline.start()

    def leave() -> None:
        everyone.gather()
        with everyone.waiting():
            for peer in peers:
                dist.send(torch.zeros(1), peer)
            for lifeline in lifelines:
                lifeline.join()
            dist.destroy_process_group()

    return Network(everyone, drafters, leave)


def _hold(peer: int, layout: Layout, give_up: Callable[[RunError], None]) -> None:
    """Wait for a peer's farewell. If it dies, its kernel closes the connection, and the wait fails at once.

    NCCL alone would not notice, and neither would a rank that is busy. The lead holds a line to every rank.
    """
    try:
        dist.recv(torch.zeros(1), peer)
    except RuntimeError:
        give_up(PeerLost(f"lost contact with {layout.name(peer)}"))
