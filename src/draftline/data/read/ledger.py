"""Account for every record, and stop at a file that is mostly bad."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from draftline.data.read.batches import DataReader
from draftline.data.read.faults import Excused, Unreadable, Unusable
from draftline.data.read.layouts import Columns
from draftline.data.read.records import place
from draftline.errors import InputError

_MAX_PLACES = 100  # kept for each reason
_MAX_REASONS_DESCRIBED = 8
_MIN_RECORDS_SCREENED = 16
_RECORDS_TO_JUDGE = 1000  # a file is judged before its end only once this many of its records are counted


@dataclass
class _FileCount:
    """How many of one file's records were read, were dropped without being `Excused`, and were `Unreadable`."""

    records: int = 0
    dropped: int = 0
    unreadable: int = 0


@dataclass
class RecordLedger:
    """Counts of the kept and dropped records, with the reasons and where they occurred.

    Files are known by their index in `files`, so that a stored ledger holds no paths.
    """

    files: Sequence[Path]
    is_lenient: bool = False  # stop only at records that no target could use; the others are there to be looked at
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # reason to file, line and detail
    _by_file: dict[int, _FileCount] = field(default_factory=lambda: defaultdict(_FileCount))

    @property
    def records(self) -> int:
        return self.kept + self.dropped.total()

    @property
    def num_faulty(self) -> int:
        """How many dropped records count against their files."""
        return sum(count.dropped for count in self._by_file.values())

    def keep(self, file: int) -> None:
        self.kept += 1
        self._by_file[file].records += 1

    def drop(self, file: int, line: int, fault: Unusable) -> None:
        """Count a dropped record. Raises `InputError` once it is clear that its file is mostly bad."""
        self.dropped[fault.reason] += 1
        places = self.places.setdefault(fault.reason, [])
        if len(places) < _MAX_PLACES:
            places.append((file, line, fault.detail))
        count = self._by_file[file]
        count.records += 1
        if isinstance(fault, Excused):
            return
        count.dropped += 1
        if isinstance(fault, Unreadable):
            count.unreadable += 1
        if count.records >= _RECORDS_TO_JUDGE:
            self.check_file(file)

    def close(self) -> None:
        """Raise `InputError` if any file was mostly bad, or if no record was kept."""
        for file in self._by_file:
            self.check_file(file)
        if not self.kept and not self.is_lenient:
            names = ", ".join(map(str, self.files[:3]))
            raise self._refusal(f"No record in {names} can be used", None)

    def check_file(self, file: int) -> None:
        """Raise `InputError` if most of the file's records so far were dropped, or if all were unreadable."""
        count = self._by_file.get(file, _FileCount())
        num_bad = count.dropped
        if self.is_lenient:
            num_bad = count.unreadable
        is_mostly_bad = num_bad > 1 and 2 * num_bad > count.records
        if is_mostly_bad or 0 < count.unreadable == count.records:
            summary = f"{count.dropped:,} of the {count.records:,} records read from {self.files[file]} cannot be used"
            raise self._refusal(summary, file)

    def dropped_at(self) -> dict[str, list[str]]:
        """For each reason, the files and lines of the first records that were dropped under it."""
        described = {}
        for reason, places in self.places.items():
            described[reason] = [self._describe_place(*entry) for entry in places]
        return described

    def describe_dropped(self, file: int | None = None) -> str:
        """The commonest reasons in one line, each with its first record: in all files, or in one."""
        # Reasons are counted over all files, so the counts would mislead in a line about one of several.
        shows_counts = file is None or len(self._by_file) == 1
        parts = []
        for reason, count in self.dropped.most_common():
            places = self.places[reason]
            if file is not None:
                places = [entry for entry in places if entry[0] == file]
            if not places:
                continue
            first = self._describe_place(*places[0])
            if shows_counts:
                parts.append(f"{reason}: {count:,}, first at {first}")
            else:
                parts.append(f"{reason}: first at {first}")
        return "; ".join(parts[:_MAX_REASONS_DESCRIBED])

    def to_json(self) -> dict[str, Any]:
        """The ledger as a document store's index keeps it."""
        by_file = [[file, count.records, count.dropped, count.unreadable] for file, count in self._by_file.items()]
        return {"kept": self.kept, "dropped": dict(self.dropped), "places": self.places, "by_file": by_file}

    @classmethod
    def from_json(cls, stored: dict[str, Any], files: Sequence[Path], is_lenient: bool) -> "RecordLedger":
        """The inverse of `to_json`."""
        by_file = {file: _FileCount(*counts) for file, *counts in stored["by_file"]}
        return cls(files, is_lenient, stored["kept"], Counter(stored["dropped"]), stored["places"], by_file)

    def _describe_place(self, file: int, line: int, detail: str) -> str:
        where = place(self.files[file], line)
        if detail:
            return f"{where} ({detail})"
        return where

    def _refusal(self, summary: str, file: int | None) -> InputError:
        reasons = self.describe_dropped(file) or self.describe_dropped()
        return InputError(
            f"{summary}. {reasons}. Correct the file or leave it out. "
            'A record may read {"messages": [{"role": "user", "content": "..."}, ...]} or {"prompt": "..."}.'
        )


def screen(
    files: Sequence[Path],
    columns: Columns,
    check: Callable[[Any], object],
    is_lenient: bool,
    reader: DataReader | None = None,
) -> None:
    """Try the start of every file, so that a bad last file does not wait for hours of work on the first."""
    reader = reader or DataReader(files, columns)
    for file in range(len(files)):
        ledger = RecordLedger(files, is_lenient)
        for line, value in islice(reader.read(file), _RECORDS_TO_JUDGE):
            try:
                check(value)
            except Unusable as fault:
                ledger.drop(file, line, fault)
            else:
                ledger.keep(file)
            if ledger.records >= _MIN_RECORDS_SCREENED and 2 * ledger.num_faulty <= ledger.records:
                break
        ledger.check_file(file)
