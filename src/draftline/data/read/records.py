"""From a file to its records, whatever its format, compression and encoding. Nothing is held in memory whole."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from draftline.data.read import json_text, tables
from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE, Unreadable
from draftline.data.read.inputs import suffix
from draftline.data.read.layouts import Columns
from draftline.errors import InputError

_HEAD = 1 << 18  # characters that are looked at to tell the format
_LONGEST_SKIP = 16 * MAX_CHARACTERS
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_FOREIGN = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its prompts as text, one on each line",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Record(NamedTuple):
    line: int  # where it starts; in Parquet and Arrow, its row
    value: str | dict[str, Any] | Unreadable  # JSON still to be decoded, a row, or why there is neither


def place(path: Path, line: int) -> str:
    return f"{path} {'row' if suffix(path) in ('.parquet', '.arrow') else 'line'} {line}"


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    is_empty = True
    try:
        for line, value in _read(path, columns):
            is_empty = False
            yield Record(line, value)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is damaged UTF-16 or UTF-32 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the file.") from error
    if is_empty:
        raise InputError(f"{path} is empty: it holds no records. Export it again, or leave it out.")


def _read(path: Path, columns: Columns) -> Iterator[tuple[int, Any]]:
    with _unpacked(path) as binary:
        start = binary.read(1024)
        binary.seek(0)
        if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from enumerate(_arrow_rows(path, binary, start), 1)
            return
        with io.TextIOWrapper(binary, _encoding(path, start), errors="surrogateescape") as text:
            head = text.read(_HEAD)
            text.seek(0)
            yield from _text_records(path, text, head, columns)


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _encoding(path: Path, start: bytes) -> str:
    for magic, what in _FOREIGN.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {what}.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(1, len(start) // 8) and 8 * min(even, odd) < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"  # Latin letters have a zero in one half
    if sum(byte < 9 or 13 < byte < 27 for byte in start) > max(2, len(start) // 50):
        raise InputError(f"{path} is not text, Parquet or Arrow. Give JSONL, JSON, CSV, TSV or text, saved as UTF-8.")
    return "utf-8-sig"


def _text_records(path: Path, text: TextIO, head: str, columns: Columns) -> Iterator[tuple[int, Any]]:
    kind = suffix(path)
    if not head.strip() and len(head) < _HEAD:
        return
    if kind in (".json", ".jsonl", ".ndjson") or json_text.looks_like_json(head):
        start = json_text.find_start(head)
        if start is None:
            yield from json_text.read_lines(_lines(path, text))
        else:
            yield from json_text.read_values(path, text, start)
    elif (header := tables.find_header(head, columns, is_text=kind == ".txt")) is not None:
        yield from tables.read_rows(path, _lines(path, text), header)
    elif kind in (".csv", ".tsv"):
        raise tables.no_header(path, head, columns)
    elif kind == ".txt":
        for number, line in enumerate(_lines(path, text), 1):
            if line is None:
                yield number, Unreadable(TOO_LARGE)
            elif line.strip():
                yield number, {columns.prompt or "prompt": line.strip()}
    else:
        raise InputError(
            f"{path} is not JSON, Parquet or a table with a header. "
            "If it holds one prompt on each line, give it a name that ends in .txt."
        )


def _lines(path: Path, text: TextIO) -> Iterator[str | None]:
    """None stands for a line over the size limit."""
    while line := text.readline(MAX_CHARACTERS + 1):
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            yield line.removeprefix("\ufeff")  # files joined with `cat` have a mark in the middle
            continue
        skipped = 0
        while (rest := text.readline(MAX_CHARACTERS)) and not rest.endswith("\n"):
            skipped += len(rest)
            if skipped > _LONGEST_SKIP:
                raise InputError(f"{path} has a {TOO_LARGE}, with no end in sight. Put one record on each line.")
        yield None


def _arrow_rows(path: Path, binary: Any, start: bytes) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        if start.startswith(b"PAR1"):
            batches = pyarrow.parquet.ParquetFile(binary, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)
        elif start.startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(binary)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(binary)
        slices = (batch.slice(first, 256) for batch in batches for first in range(0, len(batch), 256))
        yield from map(_without_nulls, chain.from_iterable(rows.to_pylist() for rows in slices))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet or Arrow file ({error}). Copy or download it again.") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object all the keys of any object in its column, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
