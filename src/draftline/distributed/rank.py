"""One process among several: it joins the others, plays its role, and on any failure reports and exits at once."""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from draftline.distributed.group import RankGroup
from draftline.distributed.layout import Layout
from draftline.distributed.network import FOREVER, Network, connect, fresh_store, use_own_gpu
from draftline.distributed.watchdog import PeerLost, Watchdog
from draftline.errors import InputError, RunError, Stopped, exit_status
from draftline.run.folder import RunFolder
from draftline.run.job import Job
from draftline.system.progress import Progress, log, quieten_libraries
from draftline.train.loop import Listener
from draftline.train.roles import play_role, shortages_explained

PEER_LOST = 75  # the exit status of a rank that is not the cause


class Rank:
    def __init__(self, folder: RunFolder, layout: Layout, rank: int, tell: Callable[[str], None]) -> None:
        """`tell` takes the words on a failure to the user."""
        self.layout, self.rank, self.tell, self.watchdog = layout, rank, tell, Watchdog()
        self.log_path = folder.log_of(rank)
        self._failing = threading.Lock()

    @contextmanager
    def guarded(self, timeout: float) -> Iterator[None]:
        """Keep the rank's log, and end the process if the block stalls."""
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        handler, level = logging.FileHandler(self.log_path, encoding="utf-8"), log.level
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        thread = threading.get_ident()
        handler.addFilter(lambda record: record.thread == thread)  # other threads may be other runs
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.debug(f"{self.layout.name(self.rank)}, process {os.getpid()}, torch {torch.__version__}")
        is_target, is_colocated = self.rank < self.layout.num_targets, not self.layout.num_targets
        try:
            with self.watchdog.watch(timeout, self.give_up), shortages_explained(is_target, is_colocated):
                yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            handler.close()

    def alone(self) -> Network:
        return Network(RankGroup(watchdog=self.watchdog), RankGroup(watchdog=self.watchdog))

    def join(self, store: dist.Store, on_gpu: bool) -> tuple[Network, dist.Store]:
        if on_gpu:
            use_own_gpu()
        store.set_timeout(FOREVER)
        with self.watchdog.waiting():
            store = fresh_store(store, self.rank, self.layout.size)
        return connect(store, self.rank, self.layout, on_gpu, self.watchdog, self.give_up), store

    def play(self, job: Job, network: Network, listen: Listener) -> None:
        try:
            play_role(job, network, listen)
        except Stopped:
            network.leave()
            raise
        network.leave()

    def give_up(self, error: BaseException) -> NoReturn:
        """Exit with no clean-up, which could wait for a rank that is dead. Safe to call from any thread."""
        if isinstance(error, PeerLost):
            time.sleep(0.5)  # if this rank has a failure of its own on the way, that is the better report
        with self._failing:
            with suppress(OSError), self.log_path.open("a") as file:
                traceback.print_exception(error, file=file)
                print("Stack dump of every thread:", file=file, flush=True)
                faulthandler.dump_traceback(file)
            is_worded = isinstance(error, InputError | RunError)
            with suppress(OSError):
                self.tell(str(error) if is_worded else "".join(traceback.format_exception_only(error)).strip())
            os._exit(PEER_LOST if isinstance(error, PeerLost) else exit_status(error))


class _Forward(logging.Handler):
    """Sends records up a pipe to the launcher, one JSON object on each line."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(logging.INFO)
        self.pipe = os.fdopen(descriptor, "w")

    def send(self, **message: Any) -> None:
        self.pipe.write(json.dumps(message) + "\n")
        self.pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.msg, Progress):
            self.send(progress=asdict(record.msg))
        else:
            self.send(level=record.levelno, text=record.getMessage())


def main() -> NoReturn:
    """The life of a process that the launcher started. Its arguments are the launcher's folder and a pipe."""
    meeting_place, forward = sys.argv[1], _Forward(int(sys.argv[2]))
    with open(f"{meeting_place}/job.json", "rb") as file:
        job = Job.from_json(file.read())
    log.addHandler(forward)
    quieten_libraries()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    rank = Rank(job.folder, job.layout, int(os.environ["RANK"]), lambda text: forward.send(failure=text))
    on_gpu = job.config.device != "cpu" and torch.cuda.is_available()
    try:
        with rank.guarded(job.config.timeout):
            network = rank.join(dist.FileStore(f"{meeting_place}/store", -1), on_gpu)[0]
            rank.play(job, network, lambda row, is_saved: forward.send(row=row, is_saved=is_saved))
    except Stopped as stopped:
        forward.send(stopped=stopped.signal_number)
    except BaseException as error:
        rank.give_up(error)
    os._exit(0)
