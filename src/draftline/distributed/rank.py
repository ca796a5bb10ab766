"""One process among several: it joins the others, runs its role, and on any failure reports and exits at once."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO

import torch
import torch.distributed as dist

from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout
from draftline.distributed.network import FOREVER, Network, connect, fresh_store
from draftline.distributed.stopping import StopRequest
from draftline.distributed.watchdog import PeerLost, Watchdog
from draftline.errors import InputError, RunError, Stopped, exit_status
from draftline.system.progress import log

PEER_LOST = 75  # the exit status of a rank that is not the cause


def describe_failure(error: BaseException) -> str:
    """Return the message of one of our own errors, or the last line of any other's traceback."""
    if isinstance(error, InputError | RunError):
        return str(error)
    return "".join(traceback.format_exception_only(error)).strip()


class Rank:
    """This process as one rank of a layout: its watchdog, its log and its way of failing."""

    def __init__(self, layout: Layout, number: int, report_failure: Callable[[BaseException], None]) -> None:
        """`report_failure` tells the user of an error, just before the process exits."""
        self.layout = layout
        self.number = number
        self.watchdog = Watchdog()
        self.log_path: Path | None = None  # None until the rank may write there
        self._report_failure = report_failure
        self._failing = threading.Lock()

    @property
    def name(self) -> str:
        return self.layout.name(self.number)

    @property
    def is_main_rank(self) -> bool:
        return self.number == self.layout.main_rank

    @contextmanager
    def watched(self, timeout: float) -> Iterator[None]:
        """End the process if the block goes without progress for `timeout` seconds."""
        with self.watchdog.watch(timeout, self.give_up):
            yield

    @contextmanager
    def logging_to(self, path: Path) -> Iterator[None]:
        """Append this thread's log records to `path`. A failure's stack dump goes there too, also after the block."""
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        thread = threading.get_ident()
        handler.addFilter(lambda record: record.thread == thread)  # other threads may be other runs
        self.log_path = path
        previous_level = log.level
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.debug(f"{self.name}, process {os.getpid()}, torch {torch.__version__}")
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(previous_level)
            handler.close()

    def alone(self) -> Network:
        """Return the network of a run that has no other rank."""
        return Network(RankGroup(watchdog=self.watchdog), RankGroup(watchdog=self.watchdog))

    def join(self, store: dist.Store, on_gpu: bool) -> tuple[Network, dist.Store]:
        """Connect to the other ranks. Also returns the part of `store` that belongs to this attempt."""
        store.set_timeout(FOREVER)
        with self.watchdog.waiting():
            store = fresh_store(store, self.number, self.layout.size)
        network = connect(store, self.number, self.layout, on_gpu, self.watchdog, self.give_up)
        return network, store

    def run_role(self, network: Network, role: Callable[[], None]) -> None:
        """Run `role`, wait until every rank has run its own, and free the GPU. The caller then leaves the network.

        If a signal has stopped any rank, every rank leaves here and raises `Stopped`.
        """
        stop = StopRequest()
        try:
            role()
        except Stopped as stopped:
            stop.signal_number = stopped.signal_number

        # A target rank gets here while the drafters still train. If a signal killed it now, they could not save.
        with stop.listening():
            network.everyone.gather()
            network.release_devices()
            signal_number = int(network.everyone.gather([stop.signal_number]).max())
            if signal_number:
                network.leave()
                raise Stopped(signal_number)
        if stop.signal_number:  # it came too late to be shared, and must not be lost
            signal.raise_signal(stop.signal_number)

    def give_up(self, error: BaseException) -> NoReturn:
        """Report `error` and exit with no clean-up, which could wait for a dead rank. Any thread may call this."""
        status = exit_status(error)
        if isinstance(error, PeerLost):
            status = PEER_LOST
            time.sleep(0.5)  # if this rank has a failure of its own on the way, that is the better report
        with self._failing:
            with suppress(OSError):
                self._record_failure(error)
            with suppress(OSError):
                self._report_failure(error)
            os._exit(status)

    def _record_failure(self, error: BaseException) -> None:
        """Write the stacks to the log or, before there is one, to standard error unless the message says it all."""
        if self.log_path:
            with self.log_path.open("a") as file:
                _dump_stacks(error, file)
        elif not isinstance(error, InputError | RunError):
            _dump_stacks(error, sys.stderr)


def _dump_stacks(error: BaseException, file: TextIO) -> None:
    traceback.print_exception(error, file=file)
    print("Stack dump of every thread:", file=file, flush=True)
    faulthandler.dump_traceback(file)
