"""The file of answers: JSONL that is added to as answers arrive, and from which a killed job carries on.

Each row begins {"draftline": {"format_version": 1, "job": DIGEST, "record": NUMBER}, so the file alone says what
it belongs to and what is still missing. A server's rows add "model" to that header, and sometimes "served_as".
"""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from draftline.errors import InputError
from draftline.generate.dialogue import ServerModel
from draftline.system.files import check_version, flush_to_disk

FORMAT_VERSION = 1


class AnswerFile:
    """An open and locked file of answers. Opening only reads it, so a job that is then refused changes nothing."""

    def __init__(self, path: Path, file: BinaryIO, job: str, also_accepts: Collection[str]) -> None:
        self.path = path
        self.job = job  # the digest for new rows
        self.jobs_found: set[str] = set()
        self.server_model: ServerModel | None = None  # who wrote the rows, if any of them says
        self.offsets: dict[int, int] = {}  # each record's number, to the first byte of its row
        self.num_cut = 0
        self.num_without_ids = 0
        self._file = file
        self._accepted_jobs = {job, *also_accepts}
        self._size = 0  # bytes of whole rows
        self._has_torn_row = False
        self._read_rows()

    def add(self, number: int, record: dict[str, Any], server_model: ServerModel | None = None) -> None:
        """Append the row of record `number`."""
        header: dict[str, Any] = {"format_version": FORMAT_VERSION, "job": self.job, "record": number}
        if server_model:
            header["model"] = server_model.name
            if server_model.served_as:
                header["served_as"] = server_model.served_as
        row = {"draftline": header, **record}
        line = json.dumps(row, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"
        try:
            self._discard_torn_row()
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise _cannot_write(self.path, error) from error
        self._count_row(row, len(line))

    def finish(self) -> None:
        """Put the rows in the data's order, so that the file does not depend on which answer came first."""
        order = sorted(self.offsets)
        try:
            self._discard_torn_row()
            os.fsync(self._file.fileno())
            if order != list(self.offsets):
                self._rewrite(order)
        except OSError as error:
            raise _cannot_write(self.path, error) from error

    def _rewrite(self, order: list[int]) -> None:
        """Replace the file with a copy that has its rows in `order`."""
        # The digest in the name shows that a file already there is this job's, left by a kill.
        copy = self.path.with_name(f"{self.path.name}.{self.job}.partial")
        try:
            with copy.open("wb") as ordered:
                shutil.copymode(self.path, copy)
                for number in order:
                    self._file.seek(self.offsets[number])
                    ordered.write(self._file.readline())
            flush_to_disk(copy)
            copy.replace(self.path)
        finally:
            copy.unlink(missing_ok=True)

    def _read_rows(self) -> None:
        self._file.seek(0)
        for line_number, line in enumerate(self._file, 1):
            if line.endswith(b"\n"):
                self._count_row(self._parse_row(line, line_number), len(line))
                continue
            if not self._begins_our_row(line):
                self._parse_row(line, line_number)  # refuses what is not this job's
            self._has_torn_row = True

    def _begins_our_row(self, line: bytes) -> bool:
        """Whether a last line, with no line end, is what a kill left of one of this job's rows."""
        written = line.rstrip(b"\0")  # after a power cut, a file may end in zeros
        if not written:
            return bool(self.offsets)
        for job in self._accepted_jobs:
            opening = f'{{"draftline": {{"format_version": {FORMAT_VERSION}, "job": "{job}"'.encode()
            if opening.startswith(written) or written.startswith(opening):
                return True
        return False

    def _discard_torn_row(self) -> None:
        if self._has_torn_row:
            self._file.truncate(self._size)
            self._has_torn_row = False

    def _parse_row(self, line: bytes, line_number: int) -> dict[str, Any]:
        """The row on a line. Raises `InputError` unless it is one of this job's."""
        try:
            row = json.loads(line)
            header = row["draftline"]
            types = [type(header[key]) for key in ("format_version", "job", "record")]
        except (ValueError, KeyError, TypeError, RecursionError):
            types = []
        if types != [int, str, int]:
            raise InputError(
                f"{self.path} exists, and its line {line_number} is not one that `draftline regenerate` wrote. "
                "Choose another --out, or remove that line or the file."
            )
        check_version(header["format_version"], FORMAT_VERSION, self.path)
        if header["job"] not in self._accepted_jobs:
            raise InputError(
                f"{self.path} holds answers for other data, another target or other options. "
                "Repeat the command that began it, or choose another --out."
            )
        return row

    def _count_row(self, row: dict[str, Any], num_bytes: int) -> None:
        """Take note of the row that follows those counted so far."""
        header = row["draftline"]
        self.offsets[header["record"]] = self._size
        self._size += num_bytes
        self.jobs_found.add(header["job"])
        if "model" in header:
            self.server_model = ServerModel(header["model"], header.get("served_as"))
        if row.get("finish_reason") == "length":
            self.num_cut += 1
        if "messages" in row and "token_ids" not in row["messages"][-1]:
            self.num_without_ids += 1


@contextmanager
def open_answers(path: Path, job: str, also_accepts: Collection[str] = ()) -> Iterator[AnswerFile]:
    """Open and lock the answers of the job with digest `job`. Existing rows may also have one of `also_accepts`.

    A file that this call made is removed again if it stays empty.
    """
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise InputError(f"--out {path} is not a plain file. Give the name of a .jsonl file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise _cannot_write(path, error) from error
    try:
        _lock(file, path)
        try:
            yield AnswerFile(path, file, job, also_accepts)
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # a row that could not be written is still in the buffer
            file.close()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another job is writing {path}. Stop it, or choose another --out.") from None


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror}. Put that right, and the same command carries on.")
