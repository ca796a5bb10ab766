"""The rank's side of the launcher: what a child process is given, and the messages that it sends back.

A child's arguments are a folder and a pipe. The folder holds the payload and the file store. Each line on the pipe is
a JSON object whose "kind" is one of "progress", "log", "event", "failure" and "stopped".
"""

import faulthandler
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from draftline.distributed.layout import Layout
from draftline.distributed.network import Network
from draftline.distributed.rank import Rank, describe_failure
from draftline.distributed.stopping import dying_on_signals
from draftline.distributed.watchdog import PeerLost
from draftline.errors import Stopped
from draftline.system.progress import Progress, log, quieten_libraries

PAYLOAD_FILE = "payload"


class _LauncherPipe(logging.Handler):
    """Sends messages to the launcher, the rank's log records among them."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(logging.INFO)
        self._pipe = os.fdopen(descriptor, "w")

    def send(self, kind: str, **fields: Any) -> None:
        self._pipe.write(json.dumps({"kind": kind, **fields}) + "\n")
        self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.msg, Progress):
            self.send("progress", progress=asdict(record.msg))
        else:
            self.send("log", level=record.levelno, text=record.getMessage())


class LaunchedProcess:
    """This process, as a child of the launcher. An entry module builds one, reads `payload` and calls `run`."""

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self._folder = Path(sys.argv[1])
        self._pipe = _LauncherPipe(int(sys.argv[2]))
        self.payload = (self._folder / PAYLOAD_FILE).read_text(encoding="utf-8")
        log.addHandler(self._pipe)
        quieten_libraries()
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)

    def send_event(self, event: Any) -> None:
        """Hand a JSON value to the launcher's `on_event`."""
        self._pipe.send("event", event=event)

    def run(
        self, layout: Layout, log_path: Path, timeout: float, on_gpu: bool, role: Callable[[Network], None]
    ) -> NoReturn:
        """Join the other ranks, run `role`, and exit."""
        rank = Rank(layout, self.rank, self._report_failure)
        with dying_on_signals():
            try:
                with rank.logging_to(log_path), rank.watched(timeout):
                    store = dist.FileStore(str(self._folder / "store"), -1)
                    network, _ = rank.join(store, on_gpu)
                    rank.run_role(network, lambda: role(network))
                    network.leave()
            except Stopped as stopped:
                self._pipe.send("stopped", signal_number=stopped.signal_number)
            except BaseException as error:
                rank.give_up(error)
            os._exit(0)

    def _report_failure(self, error: BaseException) -> None:
        absent_ranks = []
        if isinstance(error, PeerLost):
            absent_ranks = error.absent_ranks
        self._pipe.send("failure", text=describe_failure(error), absent_ranks=absent_ranks)
