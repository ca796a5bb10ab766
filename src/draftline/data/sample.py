"""`--max-records`: a seeded sample of the records of all files, drawn before any of them is tokenised or answered.

The sample is written to a temporary JSONL file, which later stages read like any other. Stores and answer files are
named by their input's content, so a run finds them again, and those of whole files keep their names.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from draftline.data.naming import default_sources
from draftline.data.read.batches import DataReader
from draftline.data.read.faults import Unusable, load_json
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.ledger import RecordLedger, screen
from draftline.data.read.records import Record, place
from draftline.errors import InputError, RunError
from draftline.system.files import remove, scratch
from draftline.system.progress import advance, log

_RECORDS_BETWEEN_REPORTS = 10_000


class Selection:
    """The records to use: all those of `files`."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)

    def trace_text(self, text: str) -> str:
        """A message about `files`, with each record's place in the user's own files."""
        return text

    def trace_ledger(self, ledger: RecordLedger) -> RecordLedger:
        """The account of `files`, with each record's place in the user's own files."""
        return ledger


class _Origin(NamedTuple):
    file: int
    line: int


class _Sample(Selection):
    """Some of the records of `given`, copied to the one file `path`."""

    def __init__(self, given: Sequence[Path], columns: Columns, path: Path) -> None:
        super().__init__([path])
        self._path = path
        self._given = given
        self._columns = columns
        self._sources = default_sources(given)
        self._origins: list[_Origin] = []  # for each line of `path`
        self._ledger = RecordLedger(given, is_lenient=True)

    def write(self, reader: DataReader, numbers: set[int], num_records: int) -> None:
        """Copy the records with these numbers, counted over all files. Those that cannot be read are dropped."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("w", encoding="utf-8") as out:
            for number, (file, record) in enumerate(_read_all(reader)):
                if number in numbers:
                    self._copy(file, record, out)
                if number % _RECORDS_BETWEEN_REPORTS == 0:
                    advance("Sampling", number, num_records)
        advance("Sampling", num_records, num_records)
        if not self._origins:
            raise InputError(
                f"No record of the sample can be used. {self._ledger.describe_dropped()}. Raise --max-records."
            )

    def _copy(self, file: int, record: Record, out: TextIO) -> None:
        try:
            recognise(record.value, self._columns)
        except Unusable as fault:
            self._ledger.drop(file, record.line, fault)
            return
        self._ledger.keep(file)
        fields = _as_object(record.value, self._columns)
        has_source = any(str(key).lower() == "source" and value is not None for key, value in fields.items())
        if self._sources[file] and not has_source:
            fields = fields | {"source": self._sources[file]}
        out.write(json.dumps(fields, default=str) + "\n")
        self._origins.append(_Origin(file, record.line))

    def trace_text(self, text: str) -> str:
        def trace(match: re.Match[str]) -> str:
            if match[1] is None:
                return "the --max-records sample"
            origin = self._origins[int(match[1]) - 1]
            return place(self._given[origin.file], origin.line)

        return re.sub(rf"{re.escape(str(self._path))}(?: line (\d+))?", trace, text)

    def trace_ledger(self, ledger: RecordLedger) -> RecordLedger:
        places = {reason: list(entries) for reason, entries in self._ledger.places.items()}
        for reason, entries in ledger.places.items():
            for _, line, detail in entries:
                origin = self._origins[line - 1]
                places.setdefault(reason, []).append((origin.file, origin.line, detail))
        return RecordLedger(self._given, kept=ledger.kept, dropped=self._ledger.dropped + ledger.dropped, places=places)


@contextmanager
def select_records(
    files: Sequence[Path], columns: Columns, max_records: int | None, seed: int, folder: Path
) -> Iterator[Selection]:
    """All of `files` or, if they have more than `max_records`, a sample that lies in `folder` while the block runs."""
    if max_records is None:
        yield Selection(files)
        return
    reader = DataReader(files, columns)
    screen(files, columns, lambda value: recognise(value, columns), is_lenient=False, reader=reader)
    num_records = sum(1 for _ in _read_all(reader))
    if num_records <= max_records:
        yield Selection(files)
        return

    log.info(f"Using a sample of {max_records:,} of the {num_records:,} records.")
    sample_folder = scratch(folder / "sample")
    remove(sample_folder)
    sample = _Sample(files, columns, sample_folder / "sample.jsonl")
    try:
        try:
            sample.write(reader, _draw(num_records, max_records, seed), num_records)
        except OSError as error:
            raise InputError(f"Cannot write the sample to {folder}: {error.strerror}. Make room there.") from error
        yield sample
    except (InputError, RunError) as error:
        error.args = (sample.trace_text(str(error)),)
        raise
    finally:
        remove(sample_folder)


def _draw(num_records: int, size: int, seed: int) -> set[int]:
    """The numbers of the sampled records. `RandomState`'s streams are frozen, so an upgrade draws the same."""
    high, low = divmod(seed % 2**64, 2**32)  # it takes its seed as 32-bit integers
    order = np.random.RandomState([high, low]).permutation(num_records)
    return set(order[:size].tolist())


def _read_all(reader: DataReader) -> Iterator[tuple[int, Record]]:
    """Every record, with the index of its file."""
    for file in range(len(reader.files)):
        for record in reader.read(file):
            yield file, record


def _as_object(value: Any, columns: Columns) -> dict[str, Any]:
    """The value of a readable record, as the fields that `recognise` takes it for."""
    if isinstance(value, str):
        value = load_json(value)
    if isinstance(value, str):
        return {columns.prompt or "prompt": value}
    if isinstance(value, list):
        return {columns.prompt or "messages": value}
    return dict(value)
