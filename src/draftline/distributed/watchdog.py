"""A rank's guard against hanging: it ends the process when progress stops or when its parent has gone."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from draftline.errors import RunError

_START_UP_FACTOR = 6  # loading and compiling may take this many timeouts
_LEAST_START_UP = 300.0
_WAITING_FACTOR = 2  # the rank that is being waited for should give up first: it is the cause


class PeerLost(RunError):
    """This rank is well, but another one has died or does not answer."""


class Watchdog:
    """Keeps time from the start, but acts only after `watch`."""

    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self._since: float | None = time.monotonic()
        self._is_waiting, self._is_starting = False, True

    def progress(self) -> None:
        self._since = time.monotonic()

    def started_up(self) -> None:
        self.progress()
        self._is_starting = False

    def pause(self) -> None:
        """No limit until the next `progress`, for work whose length depends on the data."""
        self._since = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._since = began = time.monotonic()
        self._is_waiting = True
        try:
            yield
        finally:
            self.progress()
            self._is_waiting = False
            self.seconds_waited += time.monotonic() - began

    @contextmanager
    def watch(self, timeout: float, give_up: Callable[[RunError], None]) -> Iterator[None]:
        """Within the block, `give_up` is called from another thread when the time is over. It must not return."""
        done, parent, is_child = threading.Event(), os.getppid(), "LOCAL_WORLD_SIZE" in os.environ

        def keep_watch() -> None:
            while True:
                asleep = time.monotonic()
                if done.wait(0.5):
                    return
                if time.monotonic() - asleep > timeout and self._since is not None:
                    self.progress()  # the whole process was suspended, by Ctrl-Z or with its machine
                if error := self._check(timeout):
                    give_up(error)
                if is_child and os.getppid() != parent:
                    give_up(PeerLost("the process that started it has gone"))

        self.progress()
        threading.Thread(target=keep_watch, name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _check(self, timeout: float) -> RunError | None:
        limit = max(timeout * _START_UP_FACTOR, _LEAST_START_UP) if self._is_starting else timeout
        is_waiting, since = self._is_waiting, self._since
        idle = 0 if since is None else time.monotonic() - since
        if is_waiting and idle > limit * _WAITING_FACTOR:
            return PeerLost(f"timed out after waiting {idle:.0f} s for other ranks")
        if not is_waiting and idle > limit:
            return RunError(
                f"stalled: timed out after {idle:.0f} s without progress. If it was only slow, raise --timeout."
            )
        return None
