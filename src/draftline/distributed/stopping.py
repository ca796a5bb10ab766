"""Turn Ctrl-C and SIGTERM into a request that the run answers at the end of a step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_managed_rank() -> bool:
    """Return whether this process is a rank that our launcher, torchrun or a scheduler started."""
    return "LOCAL_WORLD_SIZE" in os.environ


@dataclass
class StopRequest:
    """Remembers that a signal has asked the run to stop."""

    signal_number: int = 0  # 0 until a signal has come

    @contextmanager
    def listening(self, on_signal: Callable[[], None] | None = None) -> Iterator[None]:
        """Note stop signals within the block, and call `on_signal` from the handler.

        A second Ctrl-C interrupts as usual, except in a managed rank. There, one signal to the whole job arrives
        twice: directly, and passed on by the rank's parent.
        """

        def note(number: int, frame: FrameType | None) -> None:
            is_second_ctrl_c = self.signal_number == number == signal.SIGINT
            if is_second_ctrl_c and not is_managed_rank():
                raise KeyboardInterrupt
            self.signal_number = number
            if on_signal:
                on_signal()

        with _handling_stop_signals(note):
            yield


@contextmanager
def dying_on_signals() -> Iterator[None]:
    """Let a stop signal end the process at once, wherever no `StopRequest` listens.

    Python's own handler for Ctrl-C would not run for as long as the rank waits inside the store or a collective.
    """
    with _handling_stop_signals(signal.SIG_DFL):
        yield


@contextmanager
def _handling_stop_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can; in others this does nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
