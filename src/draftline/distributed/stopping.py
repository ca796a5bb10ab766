"""Turn Ctrl-C and SIGTERM into a request that the run answers at the end of a step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class StopRequest:
    signal_number: int = 0  # 0 until a signal has come

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A second Ctrl-C interrupts as usual. Only the main thread can listen; in others this does nothing."""

        def note(number: int, frame: FrameType | None) -> None:
            if self.signal_number == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal_number = number

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
