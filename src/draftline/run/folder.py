"""A run folder: where things are, who may write there, and the table of metrics."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from draftline.errors import InputError
from draftline.system.files import write_text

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
        self.lock = self.path / ".draftline-lock"
        self.validation = self.path / "validation.json"
        self.report = self.path / "report.html"
        self.result = self.path / "result.json"

    def log_of(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Keep other runs out. Yields the lock's descriptor: it holds until every process that has it is gone."""
        if not self.lock.exists() and not self.identity.exists():
            self._check_unused()
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            lock = self.lock.open("a")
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
        files = self.metrics, self.config, self.validation, self.report, self.result
        for path in (self.drafter, self.checkpoints, self.documents, *files):
            if path.exists():
                raise InputError(
                    f"{self.path} is not a run folder, and a run would overwrite its {path.name}. "
                    "Move that away, or choose another --out."
                )

    def has_results(self) -> bool:
        return self.drafter.exists() or any(self.checkpoints.glob("step-*[0-9]"))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Without any row that a kill cut short."""
        rows = []
        for line in self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else ():
            with suppress(ValueError, KeyError, TypeError):
                if (row := json.loads(line))["step"] > 0:
                    rows.append(row)
        return rows

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run writes again."""
        write_text(self.metrics, "".join(f"{json.dumps(row)}\n" for row in self.read_metrics() if row["step"] <= step))

    def add_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(row, allow_nan=False) + "\n")
