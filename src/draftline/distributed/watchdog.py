"""A rank's guard against hanging: it ends the process when progress stops or when its parent has gone."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from draftline.distributed.stopping import is_managed_rank
from draftline.errors import RunError

_SECONDS_BETWEEN_CHECKS = 0.5
_START_UP_FACTOR = 6  # loading and compiling may take this many timeouts
_MIN_START_UP_SECONDS = 300.0
_WAITING_FACTOR = 2  # the rank that is being waited for should give up first: it is the cause
_SECONDS_TO_CONNECT = 300.0
_SECONDS_WITHOUT_PARENT = 30.0  # to save in; torchrun and Slurm allow as much after SIGTERM


class PeerLost(RunError):
    """This rank is well, but another one has died or does not answer."""

    def __init__(self, message: str, absent_ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.absent_ranks = list(absent_ranks)  # those known not to have arrived at a collective


class Watchdog:
    """Tracks a rank's progress and its time spent waiting. It keeps time from the start, but acts only in `watch`."""

    def __init__(self) -> None:
        self.seconds_waited = 0.0
        self.is_waiting = False
        # Takes the message for a wait that timed out. A connected rank replaces it, to name who is missing.
        self.explain_timeout: Callable[[str], PeerLost] = PeerLost
        self._last_progress: float | None = time.monotonic()  # None while paused
        self._is_starting = True
        self._connection_advice: str | None = None  # set while connecting

    def progress(self) -> None:
        """Restart the clock."""
        self._last_progress = time.monotonic()

    def started_up(self) -> None:
        """End the longer limit that loading and compiling get."""
        self.progress()
        self._is_starting = False

    def pause(self) -> None:
        """Lift the limit until the next `progress`, for work whose length depends on the data."""
        self._last_progress = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as time spent on other ranks."""
        began = time.monotonic()
        self.progress()
        self.is_waiting = True
        try:
            yield
        finally:
            self.progress()
            self.is_waiting = False
            self.seconds_waited += time.monotonic() - began

    @contextmanager
    def connecting(self, advice: str) -> Iterator[None]:
        """Wait for connections between ranks that are all running. If that hangs, give up soon, with `advice`."""
        with self.waiting():
            self._connection_advice = advice
            try:
                yield
            finally:
                self._connection_advice = None

    @contextmanager
    def watch(self, timeout: float, give_up: Callable[[RunError], None]) -> Iterator[None]:
        """Within the block, call `give_up` from another thread when the time is over. It must not return."""
        done = threading.Event()
        arguments = (timeout, give_up, done, os.getppid())
        self.progress()
        threading.Thread(target=self._keep_watch, args=arguments, name="watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _keep_watch(
        self, timeout: float, give_up: Callable[[RunError], None], done: threading.Event, parent: int
    ) -> None:
        while True:
            fell_asleep = time.monotonic()
            if done.wait(_SECONDS_BETWEEN_CHECKS):
                return
            was_suspended = time.monotonic() - fell_asleep > timeout  # by Ctrl-Z, or with its machine
            if was_suspended and self._last_progress is not None:
                self.progress()
            if error := self._find_overrun(timeout):
                give_up(error)
            if is_managed_rank() and os.getppid() != parent:
                # A signal to the whole job kills a wrapper script first, and the rank should still get to save.
                os.kill(os.getpid(), signal.SIGTERM)
                if done.wait(_SECONDS_WITHOUT_PARENT):
                    return
                give_up(PeerLost("the process that started it has gone"))

    def _find_overrun(self, timeout: float) -> RunError | None:
        """Return the error to give up with, if the limit that applies now has passed."""
        # Read once each, since the rank's own thread goes on changing them.
        advice = self._connection_advice
        is_waiting = self.is_waiting
        last_progress = self._last_progress
        if last_progress is None:
            return None
        idle = time.monotonic() - last_progress

        limit = timeout
        if self._is_starting:
            limit = max(timeout * _START_UP_FACTOR, _MIN_START_UP_SECONDS)

        if advice and idle > _SECONDS_TO_CONNECT:
            return RunError(f"timed out after {idle:.0f} s of connecting to the other ranks. {advice}")
        if is_waiting and idle > limit * _WAITING_FACTOR:
            return self.explain_timeout(f"timed out after waiting {idle:.0f} s for other ranks")
        if not is_waiting and idle > limit:
            return RunError(
                f"stalled: timed out after {idle:.0f} s without progress. If it was only slow, raise --timeout."
            )
        return None
