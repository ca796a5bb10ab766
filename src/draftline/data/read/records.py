"""Read a file's records, whatever its format, compression and encoding. No file is held in memory whole."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from draftline.data.read import arrow, json_text, tables
from draftline.data.read.encoding import find_encoding
from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE, Unreadable, Unusable
from draftline.data.read.inputs import suffix
from draftline.data.read.layouts import Columns
from draftline.errors import InputError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_HEAD_CHARACTERS = 1 << 18  # that are looked at to tell the format
_LONGEST_SKIP = 16 * MAX_CHARACTERS
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x1a]")
_GZIP_SIGNATURE = b"\x1f\x8b"
# The first bytes of files that are given by mistake, and what to tell the user.
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its prompts as text, one on each line",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class Record(NamedTuple):
    """One record of a file. `layouts.recognise` makes a conversation of its value."""

    line: int  # where it starts; in Parquet and Arrow, its row
    value: str | dict[str, Any] | Unusable  # JSON still to be decoded, a row, or why there is neither


def place(path: Path, line: int) -> str:
    """Where a record is, in the words of a message."""
    if suffix(path) in (".parquet", ".arrow"):
        return f"{path} row {line}"
    return f"{path} line {line}"


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    """Every record of a file, in order, the unreadable ones too. A damaged or empty file raises `InputError`."""
    is_empty = True
    try:
        with _open_decompressed(path) as file:
            for line, value in _read_file(path, file, columns):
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


@contextmanager
def _open_decompressed(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        if file.peek(2).startswith(_GZIP_SIGNATURE):
            yield gzip.GzipFile(fileobj=file)
        else:
            yield file


def _read_file(path: Path, file: Any, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each record's line and value, from the reader that the file's first bytes call for."""
    start = file.read(64)
    file.seek(0)
    if start.startswith(arrow.SIGNATURES):
        yield from enumerate(arrow.read_rows(path, file, start), 1)
        return
    for signature, description in _UNSUPPORTED.items():
        if start.startswith(signature):
            raise InputError(f"{path} is {description}.")

    encoding = find_encoding(path, file, is_json=suffix(path) in _JSON_SUFFIXES)
    # An undecodable byte becomes a lone surrogate, so that it costs only the record that holds it.
    with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        yield from _read_text(path, text, columns)


def _read_text(path: Path, file: TextIO, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each record's line and value, from JSON, a table, or one prompt on each line."""
    head = file.read(_HEAD_CHARACTERS)
    file.seek(0)
    if not head.strip() and len(head) < _HEAD_CHARACTERS:
        return iter(())
    _check_is_text(path, head[:1024])

    extension = suffix(path)
    if extension in _JSON_SUFFIXES or json_text.looks_like_json(head):
        return _read_json(path, file, head)
    header = tables.find_header(path, head, columns, is_text=extension == ".txt")
    if header is not None:
        return tables.read_rows(path, _read_lines(path, file), header)
    if extension in (".csv", ".tsv"):
        raise tables.no_header_error(path, head, columns)
    if extension == ".txt":
        return _read_prompt_lines(_read_lines(path, file), columns)
    raise InputError(
        f"{path} is not JSON, Parquet or a table with a header. "
        "If it holds one prompt on each line, give it a name that ends in .txt."
    )


def _check_is_text(path: Path, start: str) -> None:
    """Refuse a binary file. A few control characters are only damage to the records that hold them."""
    if len(_CONTROL_CHARACTER.findall(start)) > max(2, len(start) // 50):
        raise InputError(f"{path} is not text, Parquet or Arrow. Give JSONL, JSON, CSV, TSV or text, saved as UTF-8.")


def _read_json(path: Path, file: TextIO, head: str) -> Iterator[tuple[int, Any]]:
    start = json_text.find_start(head)
    if start is None:
        return json_text.read_lines(_read_lines(path, file))

    from draftline.data.read import json_arrays  # only this reader needs ijson

    return json_arrays.read_values(path, file, start)


def _read_prompt_lines(lines: Iterable[str | None], columns: Columns) -> Iterator[tuple[int, Any]]:
    column = columns.prompt or "prompt"
    for number, line in enumerate(lines, 1):
        if line is None:
            yield number, Unreadable(TOO_LARGE)
        elif line.strip():
            yield number, {column: line.strip()}


def _read_lines(path: Path, file: TextIO) -> Iterator[str | None]:
    """The file's lines. None stands for a line over the size limit."""
    while line := file.readline(MAX_CHARACTERS + 1):
        if len(line) <= MAX_CHARACTERS or line.endswith("\n"):
            yield line.removeprefix("\ufeff")  # files joined with `cat` have a byte-order mark in the middle
        else:
            _skip_rest_of_line(path, file)
            yield None


def _skip_rest_of_line(path: Path, file: TextIO) -> None:
    num_skipped = 0
    while (rest := file.readline(MAX_CHARACTERS)) and not rest.endswith("\n"):
        num_skipped += len(rest)
        if num_skipped > _LONGEST_SKIP:
            raise InputError(f"{path} has a {TOO_LARGE}, with no end in sight. Put one record on each line.")
