"""A run folder: where things are, who may write there, and the table of metrics."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftline.errors import InputError
from draftline.files import write_text

_SECONDS_FOR_LOCK = 3  # the ranks of a launcher that was just killed need a moment to go


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self.drafter = self.path / "drafter"
        self.checkpoints = self.path / "checkpoints"
        self.documents = self.path / "documents"
        self.logs = self.path / "logs"
        self.metrics = self.path / "metrics.jsonl"
        self.config = self.path / "config.toml"
        self.identity = self.path / "run.json"
        self.result = self.path / "result.json"

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Keep other runs out. Yields the lock's descriptor: it holds until every process that has it is gone."""
        marker = self.path / ".draftline-lock"
        if not marker.exists() and not self.identity.exists():
            self._check_unused()
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = marker.open("a")
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from error
        with lock:
            deadline = time.monotonic() + _SECONDS_FOR_LOCK
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise InputError(
                            f"Another run is using {self.path}. Stop it, or choose another --out."
                        ) from None
                    time.sleep(0.1)
            yield lock.fileno()

    def _check_unused(self) -> None:
        for path in (self.drafter, self.checkpoints, self.documents, self.metrics, self.config, self.result):
            if path.exists():
                raise InputError(
                    f"{self.path} is not a run folder, and a run would overwrite its {path.name}. "
                    "Move that away, or choose another --out."
                )

    def has_results(self) -> bool:
        return self.drafter.exists() or any(self.checkpoints.glob("step-*[0-9]"))

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run writes again, and any row that a kill cut short."""
        lines = self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else []
        write_text(self.metrics, "".join(f"{line}\n" for line in lines if 0 < _step_of(line) <= step))

    def add_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")


def _step_of(line: str) -> int:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
