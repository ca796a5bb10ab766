"""Show records on standard error: live bars on a terminal, and plain lines elsewhere."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from draftline.report.text import duration
from draftline.system.progress import Progress, log

_SECONDS_BETWEEN_LINES = 10
_MIN_DONE_FOR_A_RATE = 3


class _Display(logging.Handler):
    """Prints messages, and shows the progress of each task."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeRemainingColumn(elapsed_when_finished=True),
            bars.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=False)),
            console=self.console,
            redirect_stdout=False,
            speed_estimate_period=600,
        )
        self._tasks: dict[str, bars.TaskID] = {}
        self._began: dict[str, tuple[float, int]] = {}  # when each task was first heard of, and how far it was
        # The same for its first result. The rate counts from there, since an engine may have had to start before it.
        self._first_moved: dict[str, tuple[float, int]] = {}
        self._printed_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if not isinstance(record.msg, Progress):
            style = "yellow" if record.levelno >= logging.WARNING else None
            self.console.print(record.getMessage(), style=style)
        elif self.console.is_interactive:
            self._draw(record.msg)
        else:
            self._print(record.msg)

    def _draw(self, progress: Progress) -> None:
        if progress.task not in self._tasks:
            self.bars.start()
            self._tasks[progress.task] = self.bars.add_task(
                progress.task, total=None, completed=progress.done, detail=""
            )
        self.bars.update(
            self._tasks[progress.task], completed=progress.done, total=progress.total, detail=progress.detail
        )

    def _print(self, progress: Progress) -> None:
        """Print a task's first and last line, and one every few seconds between them."""
        now = time.monotonic()
        began, done_at_first = self._began.setdefault(progress.task, (now, progress.done))
        if progress.done != done_at_first:
            self._first_moved.setdefault(progress.task, (now, progress.done))
        is_first = progress.task not in self._printed_at and bool(progress.total)
        is_due = now - self._printed_at.get(progress.task, began) > _SECONDS_BETWEEN_LINES
        if not (is_first or is_due or progress.done == progress.total):
            return
        self._printed_at[progress.task] = now
        text = str(progress)
        moved_at, done_then = self._first_moved.get(progress.task, (now, progress.done))
        done_since = progress.done - done_then
        if progress.total and done_since >= _MIN_DONE_FOR_A_RATE and progress.done < progress.total:
            seconds_left = (now - moved_at) * (progress.total - progress.done) / done_since
            text += f"  {duration(seconds_left)} left"
        self.console.print(text)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show the `draftline` logger's records within the block."""
    display = _Display()
    level = log.level
    log.addHandler(display)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(display)
        log.setLevel(level)
        if display.bars.live.is_started:
            display.bars.stop()
