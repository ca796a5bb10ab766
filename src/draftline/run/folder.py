"""A run folder, and the lock under which one launch at a time may write there."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from draftline.errors import InputError
from draftline.run import metrics, outputs, ownership
from draftline.run.paths import RunPaths
from draftline.system.files import remove

_SECONDS_FOR_LOCK = 3  # the ranks of a launcher that was just killed need a moment to go


class RunFolder(RunPaths):
    def read_metrics(self) -> list[metrics.Row]:
        return metrics.read_rows(self)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Keep other runs out. Yields the lock's descriptor: it holds until every process that has it is gone.

        If the block ends in a refusal, what the launch has added to the folder is taken back.
        """
        ownership.check_can_take(self)
        folders = (self.logs, self.documents, self.checkpoints, self.answers, self.path, *self.path.parents)
        new_folders = [folder for folder in folders if not os.path.lexists(folder)]
        had_lock = self.lock.exists()
        with self._acquire_lock() as lock:
            had_run = self.identity.exists()
            earlier_stores = ownership.find_stores(self)
            earlier_logs = ownership.rank_logs(self)
            try:
                self._make_logs_folder()
                yield lock.fileno()
            except InputError:
                has_trained = self.has_results() or bool(self.read_metrics())
                if not had_run and has_trained:
                    raise
                with suppress(OSError):  # the refusal is the news
                    if not had_run:
                        self._remove_new_run(earlier_stores, earlier_logs)
                    if not had_lock:
                        self.lock.unlink()
                _remove_if_empty(new_folders)
                raise

    def _acquire_lock(self) -> IO[str]:
        deadline = time.monotonic() + _SECONDS_FOR_LOCK
        while time.monotonic() < deadline:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = self.lock.open("a")
            except OSError as error:
                raise self._cannot_write(error) from error
            with suppress(BlockingIOError, FileNotFoundError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A refused launch removes its lock file, and a lock on a removed file keeps nobody out.
                if os.path.samestat(os.fstat(lock.fileno()), self.lock.stat()):
                    return lock
            lock.close()
            time.sleep(0.1)
        raise InputError(f"Another run is using {self.path}. Stop it, or choose another --out.")

    def _make_logs_folder(self) -> None:
        try:
            self.logs.mkdir(exist_ok=True)
        except OSError as error:
            raise self._cannot_write(error) from error

    def _cannot_write(self, error: OSError) -> InputError:
        return InputError(f"Cannot write to {error.filename or self.path}: {error.strerror}. Choose another --out.")

    def _remove_new_run(self, earlier_stores: set[Path], earlier_logs: list[Path]) -> None:
        """Undo the start of a run that never trained. The target's answers stay: they may have taken hours."""
        ownership.remove_stores(self, keep=earlier_stores)
        for path in set(ownership.rank_logs(self)) - set(earlier_logs):
            path.unlink()
        if self.identity.exists():
            outputs.discard(self, self.config)
            remove(self.metrics)
            remove(self.state)
            remove(self.identity)  # last, as it is what shows that the others are ours


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
