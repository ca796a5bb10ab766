"""Join the other ranks, notice at once when one of them dies, and part from them in order."""

import gc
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
from draftline.distributed.placement import gather_placements, take_placement, transport_settings
from draftline.distributed.roll_call import RollCall
from draftline.distributed.watchdog import PeerLost, Watchdog
from draftline.errors import RunError

# The timeout of every process group and of the store: almost nine years. A collective's own timeout would run on
# through another rank's compiling, validating and saving, so the watchdog keeps time in its place, and a lifeline's
# receive lasts for the whole run. Two overflows bound the value. Gloo adds it to a clock of int64 nanoseconds, which
# holds 292 years. TCPStore hands poll() its low 32 bits and polls again until the deadline, so those bits are the
# largest int32; small ones would make it spin.
FOREVER = timedelta(milliseconds=2**38 + 2**31 - 1)


class Lifelines:
    """A pending receive between the main rank and each other rank, which ends in a farewell or in a failure.

    When a rank dies, its kernel closes the connection and the receive fails at once. NCCL alone would not notice, and
    neither would a rank that is busy.
    """

    def __init__(self, layout: Layout, rank: int, give_up: Callable[[RunError], None]) -> None:
        self._layout = layout
        self._give_up = give_up
        self._is_main_rank = rank == layout.main_rank
        self._peers = [layout.main_rank]
        if self._is_main_rank:
            self._peers = [other for other in range(layout.size) if other != rank]
        self._threads = [threading.Thread(target=self._hold, args=(peer,), daemon=True) for peer in self._peers]
        for thread in self._threads:
            thread.start()

    def wait_for_farewells(self) -> None:
        for thread in self._threads:
            thread.join()

    def close(self) -> None:
        """Exchange farewells. The main rank's comes first, so that it hears of a death for as long as it works."""
        if not self._is_main_rank:
            self.wait_for_farewells()
        for peer in self._peers:
            dist.send(torch.zeros(1), peer)
        self.wait_for_farewells()

    def _hold(self, peer: int) -> None:
        try:
            dist.recv(torch.zeros(1), peer)
        except RuntimeError:
            self._give_up(PeerLost(f"lost contact with {self._layout.name(peer)}"))


@dataclass
class Network:
    """One rank's connections to the others. The defaults are those of a process on its own."""

    everyone: RankGroup = field(default_factory=RankGroup)
    drafters: RankGroup = field(default_factory=RankGroup)  # not to be used by a target rank
    lifelines: Lifelines | None = None
    roll_call: RollCall | None = None

    @property
    def rank(self) -> int:
        return self.everyone.index

    @property
    def watchdog(self) -> Watchdog:
        return self.everyone.watchdog

    def release_devices(self) -> None:
        """Free what training held on the GPU. Every rank calls this; only collectives on the host may follow."""
        if self.roll_call:
            self.roll_call.close()
        with self.everyone.waiting():
            for group in (self.drafters.data, self.everyone.data):
                if group is not None:
                    dist.destroy_process_group(group)
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()

    def wait_for_main_rank(self) -> None:
        """On another rank, wait with no time limit until the main rank calls `leave`."""
        assert self.lifelines
        self.watchdog.pause()
        self.lifelines.wait_for_farewells()

    def leave(self) -> None:
        """Close all connections. Every rank calls this last."""
        if self.lifelines:
            with self.everyone.waiting():
                self.lifelines.close()
                dist.destroy_process_group()


def fresh_store(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """Return a part of `store` that no earlier attempt has used. All ranks call this.

    torchrun keeps its store over restarts, dead ranks' addresses included, and its count of restarts can differ
    between nodes. So each rank asks under a new random name, and rank 0 answers with its own, which is the prefix.
    """
    own_name = uuid.uuid4().hex
    store.set(f"asking/{rank}", own_name)
    if rank != 0:
        prefix = store.get(f"answer/{own_name}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)

    question_keys = [f"asking/{other}" for other in range(world_size)]
    while store.add(f"{own_name}/joined", 0) < world_size - 1:
        for name in store.multi_get(question_keys):
            store.set(f"answer/{name.decode()}", own_name)
        time.sleep(0.1)
    return dist.PrefixStore(own_name, store)


def connect(
    store: dist.Store, rank: int, layout: Layout, on_gpu: bool, watchdog: Watchdog, give_up: Callable[[RunError], None]
) -> Network:
    """Choose this rank's GPU and build the process groups. `give_up` is called from a thread if a peer dies."""
    roll_call = RollCall(store, layout, rank, watchdog)
    watchdog.explain_timeout = roll_call.explain_timeout

    own_placement = take_placement(on_gpu)
    with watchdog.waiting():
        placements = gather_placements(store, rank, layout.size, own_placement)
    settings = transport_settings(placements, rank, os.environ)
    os.environ.update(settings)
    is_loopback = "GLOO_SOCKET_IFNAME" in settings

    advice = _interface_advice()
    try:
        with watchdog.connecting(advice):
            dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.size, timeout=FOREVER)
            everyone = _new_rank_group(range(layout.size), rank, on_gpu, watchdog)
            drafters = _new_rank_group(range(layout.main_rank, layout.size), rank, on_gpu, watchdog)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        if is_loopback:  # then a rank has died, and it has the better report.
            raise PeerLost(f"could not connect to the other ranks ({cause})") from error
        raise RunError(f"could not connect to the other ranks ({cause}). {advice}") from error
    return Network(everyone, drafters, Lifelines(layout, rank, give_up), roll_call)


def _new_rank_group(ranks: range, rank: int, on_gpu: bool, watchdog: Watchdog) -> RankGroup:
    """Build the process groups of `ranks`. Ranks outside it must call this too."""
    group = RankGroup(ranks, index=rank - ranks[0], watchdog=watchdog)
    if len(ranks) > 1:
        device_backend = "nccl" if on_gpu else "gloo"
        group.data = dist.new_group(list(ranks), timeout=FOREVER, backend=device_backend)
        group.control = dist.new_group(list(ranks), timeout=FOREVER, backend="gloo")
    return group


def _interface_advice() -> str:
    """Return the remedy for the usual reason why nodes cannot connect."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    if interface:
        state = f"GLOO_SOCKET_IFNAME is {interface}."
    else:
        state = "GLOO_SOCKET_IFNAME is not set, so gloo uses the address that the host name resolves to."
    return (
        f"{state} On every node, set it and NCCL_SOCKET_IFNAME to the network interface that connects the nodes "
        "(`ip -brief address` lists them)."
    )
