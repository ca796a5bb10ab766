"""Account for every record, and stop at a file that is mostly bad."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from draftline.data.read.faults import Unreadable, Unusable
from draftline.data.read.layouts import Columns
from draftline.data.read.records import place, read_records
from draftline.errors import InputError

_MOST_PLACES = 100  # kept for each reason
_GLANCE = 16
_ENOUGH_TO_JUDGE = 1000


@dataclass
class _FileCount:
    records: int = 0
    bad: int = 0
    unreadable: int = 0


@dataclass
class RecordLedger:
    """Files are known by their place in `files`, so that a stored ledger holds no paths."""

    files: Sequence[Path]
    is_lenient: bool = False  # stop only at records that no target could use; the others are there to be looked at
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # reason to file, line and detail
    _by_file: dict[int, _FileCount] = field(default_factory=lambda: defaultdict(_FileCount))

    @property
    def records(self) -> int:
        return self.kept + self.dropped.total()

    def keep(self, file: int) -> None:
        self.kept += 1
        self._by_file[file].records += 1

    def drop(self, file: int, line: int, fault: Unusable) -> None:
        self.dropped[fault.reason] += 1
        if len(places := self.places.setdefault(fault.reason, [])) < _MOST_PLACES:
            places.append((file, line, fault.detail))
        count = self._by_file[file]
        count.records += 1
        count.bad += 1
        count.unreadable += isinstance(fault, Unreadable)
        if count.records >= _ENOUGH_TO_JUDGE:
            self._judge(file)

    def close(self) -> None:
        for file in self._by_file:
            self._judge(file)
        if not self.kept and not self.is_lenient:
            raise self._refusal(f"No record in {', '.join(map(str, self.files[:3]))} can be used", None)

    def dropped_at(self) -> dict[str, list[str]]:
        return {reason: [self._word(*entry) for entry in entries] for reason, entries in self.places.items()}

    def describe_dropped(self, file: int | None = None) -> str:
        parts = []
        for reason, count in self.dropped.most_common():
            if entries := [entry for entry in self.places[reason] if file in (None, entry[0])]:
                is_whole = file is None or len(self._by_file) == 1
                parts.append(f"{reason}: {f'{count:,}, ' if is_whole else ''}first at {self._word(*entries[0])}")
        return "; ".join(parts[:8])

    def to_json(self) -> dict[str, Any]:
        by_file = [[file, count.records, count.bad, count.unreadable] for file, count in self._by_file.items()]
        return {"kept": self.kept, "dropped": dict(self.dropped), "places": self.places, "by_file": by_file}

    @classmethod
    def from_json(cls, stored: dict[str, Any], files: Sequence[Path], is_lenient: bool) -> "RecordLedger":
        by_file = {file: _FileCount(*counts) for file, *counts in stored["by_file"]}
        return cls(files, is_lenient, stored["kept"], Counter(stored["dropped"]), stored["places"], by_file)

    def _word(self, file: int, line: int, detail: str) -> str:
        return place(self.files[file], line) + (f" ({detail})" if detail else "")

    def _judge(self, file: int) -> None:
        count = self._by_file[file]
        bad = count.unreadable if self.is_lenient else count.bad
        if (bad > 1 and 2 * bad > count.records) or count.unreadable == count.records:
            raise self._refusal(
                f"{count.bad:,} of the {count.records:,} records read from {self.files[file]} cannot be used", file
            )

    def _refusal(self, what: str, file: int | None) -> InputError:
        return InputError(
            f"{what}. {self.describe_dropped(file) or self.describe_dropped()}. Correct the file or leave it out. "
            'A record may read {"messages": [{"role": "user", "content": "..."}, ...]} or {"prompt": "..."}.'
        )


def screen(files: Sequence[Path], columns: Columns, check: Callable[[Any], object], is_lenient: bool) -> None:
    """Try the start of every file, so that a bad last file does not wait for hours of work on the first."""
    for file, path in enumerate(files):
        ledger = RecordLedger(files, is_lenient)
        for line, value in islice(read_records(path, columns), _ENOUGH_TO_JUDGE):
            try:
                check(value)
            except Unusable as fault:
                ledger.drop(file, line, fault)
            else:
                ledger.keep(file)
            if ledger.records >= _GLANCE and 2 * ledger.kept >= ledger.records:
                break
        ledger._judge(file)
