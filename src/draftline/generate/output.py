"""The file of answers: JSONL that is added to as answers arrive, and from which a killed job carries on.

Each row begins {"draftline": {"format_version": 1, "job": DIGEST, "record": NUMBER}, so the file alone says what
it belongs to and what is still missing.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from draftline.errors import InputError
from draftline.system.files import check_version, flush_to_disk, unfinished

FORMAT_VERSION = 1
_OPENING = b'{"draftline": '


class AnswerFile:
    def __init__(self, path: Path, file: BinaryIO, job: str) -> None:
        self.path, self._file, self._job = path, file, job
        self.offsets: dict[int, int] = {}  # of each record's row
        self.num_cut = self.num_without_ids = 0
        self._size = 0
        file.seek(0)
        for number, line in enumerate(file, 1):
            is_ours = _OPENING.startswith(line[: len(_OPENING)]) or (self.offsets and not line.strip(b"\0"))
            if is_ours and not line.endswith(b"\n"):
                file.truncate(self._size)  # a kill cut this row short
                break
            self._note(self._check(line, number), len(line))

    def add(self, number: int, record: dict[str, Any]) -> None:
        row = {"draftline": {"format_version": FORMAT_VERSION, "job": self._job, "record": number}, **record}
        line = json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise _cannot_write(self.path, error) from error
        self._note(row, len(line))

    def finish(self) -> None:
        """Put the rows in the data's order, so that the file does not depend on which answer came first."""
        os.fsync(self._file.fileno())
        order = sorted(self.offsets)
        if order == list(self.offsets):
            return
        draft = unfinished(self.path)
        try:
            with draft.open("wb") as ordered:
                for number in order:
                    self._file.seek(self.offsets[number])
                    ordered.write(self._file.readline())
            flush_to_disk(draft)
            draft.replace(self.path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise _cannot_write(self.path, error) from error

    def _check(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            row = json.loads(line)
            version, job, _ = (row["draftline"][key] for key in ("format_version", "job", "record"))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(
                f"{self.path} exists, and its line {number} is not one that `draftline regenerate` wrote. "
                "Choose another --out, or remove that line or the file."
            ) from None
        check_version(version, FORMAT_VERSION, self.path)
        if job != self._job:
            raise InputError(
                f"{self.path} holds answers for other data, another target or other options. "
                "Repeat the command that began it, or choose another --out."
            )
        return row

    def _note(self, row: dict[str, Any], size: int) -> None:
        self.offsets[row["draftline"]["record"]] = self._size
        self._size += size
        self.num_cut += row.get("finish_reason") == "length"
        self.num_without_ids += "messages" in row and "token_ids" not in row["messages"][-1]


@contextmanager
def open_answers(path: Path, job: str) -> Iterator[AnswerFile]:
    if path.exists() and not path.is_file():
        raise InputError(f"--out {path} is not a plain file. Give the name of a .jsonl file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise _cannot_write(path, error) from error
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another job is writing {path}. Stop it, or choose another --out.") from None
        try:
            yield AnswerFile(path, file, job)
        finally:
            if not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # a row that could not be written is still in the buffer
            file.close()


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. Put that right, and the same command carries on.")
