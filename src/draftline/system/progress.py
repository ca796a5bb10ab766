"""How work tells the outside what it is doing: records on the `draftline` logger, which `report/` displays."""

import logging
from dataclasses import dataclass

log = logging.getLogger("draftline")


@dataclass(frozen=True)
class Progress:
    """How far a task has come."""

    task: str
    done: int
    total: int | None  # None while the end is unknown
    detail: str = ""

    def __str__(self) -> str:
        count = f"{self.done:,}"
        if self.total is not None:
            count += f"/{self.total:,}"
        return f"{self.task} {count}  {self.detail}".rstrip()


def advance(task: str, done: int, total: int | None, detail: str = "") -> None:
    """Log a `Progress` as the message itself, so that a handler can draw it and any other prints it."""
    log.info(Progress(task, done, total, detail))


def quieten_libraries() -> None:
    """Keep other libraries' progress bars out of our display and logs. For processes that are ours alone."""
    import transformers

    transformers.logging.disable_progress_bar()
