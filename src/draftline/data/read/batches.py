"""Read all the files of a job, and join each request of a batch to its result, which has the same `custom_id`.

Results come in any order, in any of the files. They are indexed in a temporary SQLite database, on disk.
"""

import json
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from draftline.data.read.envelopes import find_request, open_envelopes
from draftline.data.read.faults import Excused, Unusable, load_json
from draftline.data.read.layouts import Columns
from draftline.data.read.records import Record, place, read_records
from draftline.data.read.values import Fields, as_container, first_of, plain_keys
from draftline.errors import InputError

UNMATCHED_RESULT = "a batch's result without its request"

_ID_KEYS = ("custom_id", "customid", "key")
_RESULT_KEYS = ("response", "result", "error")
_RECORDS_PEEKED = 4  # to tell whether a file belongs to a batch; the very first may be broken


class _Row(NamedTuple):
    """A request or a result of a batch."""

    id: str
    fields: Fields
    request: Fields | None  # None in a result


class DataReader:
    """The records of `files`. A batch's request and its result are one record, in the place of the request."""

    def __init__(self, files: Sequence[Path], columns: Columns) -> None:
        self.files = files
        self._columns = columns
        self._batch_files = {file for file in range(len(files)) if self._is_batch_file(file)}
        if not self._batch_files:
            return
        self._index = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._index.close)
        try:
            self._index.execute("CREATE TABLE requests (id TEXT PRIMARY KEY, digest TEXT)")
            self._index.execute("CREATE TABLE results (id TEXT PRIMARY KEY, fields TEXT, has_answer INTEGER)")
            self._index_batches()
        except sqlite3.OperationalError as error:
            raise InputError(f"Cannot index the batch's results: {error}. Make room in TMPDIR.") from error

    def read(self, file: int) -> Iterator[Record]:
        """Every record of the file with this index, in order."""
        records = read_records(self.files[file], self._columns)
        if file not in self._batch_files:
            return records
        return self._join(records)

    def _join(self, records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            row = self._as_row(record.value)
            if row is None:
                yield record
            elif row.request is None:
                if self._look_up("SELECT id FROM requests", row.id) is None:
                    yield Record(record.line, Excused(UNMATCHED_RESULT, row.id))
            elif result := self._look_up("SELECT fields FROM results", row.id):
                yield Record(record.line, row.fields | json.loads(result[0]))
            else:
                yield record

    def _is_batch_file(self, file: int) -> bool:
        records = islice(read_records(self.files[file], self._columns), _RECORDS_PEEKED)
        return any(self._as_row(record.value) for record in records)

    def _as_row(self, value: Any) -> _Row | None:
        try:
            if isinstance(value, str):
                value = load_json(value)
            if not isinstance(value, dict):
                return None
            fields = plain_keys(value)
        except Unusable:
            return None
        row_id = first_of(fields, *_ID_KEYS)
        if row_id is None:
            return None
        row_id = json.dumps(str(row_id))  # which also spells out what SQLite would not take for text
        if found := find_request(fields):
            return _Row(row_id, fields, request=found[1])
        has_prompt = any(key in fields for key in (*self._columns.leading(), "contents"))
        has_result = fields.get("error") or any(isinstance(as_container(fields.get(key)), dict) for key in _RESULT_KEYS)
        if has_result and not has_prompt:
            return _Row(row_id, fields, request=None)
        return None

    def _index_batches(self) -> None:
        """Fill the index. Refuses results that have no requests at all, and ids that do not tell which is whose."""
        first_result = None
        clash = None
        for file in sorted(self._batch_files):
            for line, value in read_records(self.files[file], self._columns):
                row = self._as_row(value)
                if row is None:
                    continue
                if row.request is None:
                    first_result = first_result or self.files[file]
                if not self._add(row) and clash is None:
                    clash = f"{place(self.files[file], line)} has the custom_id {row.id}"
        if first_result is None:
            return
        if self._index.execute("SELECT 1 FROM results JOIN requests USING (id) LIMIT 1").fetchone() is None:
            raise InputError(
                f"{first_result} holds a batch's results, without their prompts. "
                "Add the batch's input file to --data: the two are joined by custom_id."
            )
        if clash is not None:
            raise InputError(
                f"{clash}, as an earlier and different record does, so there is no telling which answer is whose. "
                "Give each batch's ids a prefix of their own, or give one batch at a time."
            )

    def _add(self, row: _Row) -> bool:
        """Index a row, unless its id is that of a different one. A request that failed may be sent again."""
        if row.request is not None:
            digest = xxhash.xxh3_128_hexdigest(json.dumps(row.request, sort_keys=True, default=str).encode())
            self._index.execute("INSERT OR IGNORE INTO requests VALUES (?, ?)", (row.id, digest))
            return self._look_up("SELECT digest FROM requests", row.id) == (digest,)

        text = json.dumps({key: row.fields[key] for key in _RESULT_KEYS if key in row.fields}, default=str)
        has_answer = _has_answer(row.fields)
        earlier = self._look_up("SELECT fields, has_answer FROM results", row.id)
        if earlier is not None and earlier[1]:
            return not has_answer or earlier[0] == text
        self._index.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", (row.id, text, has_answer))
        return True

    def _look_up(self, query: str, row_id: str) -> Any:
        return self._index.execute(f"{query} WHERE id = ?", (row_id,)).fetchone()


def _has_answer(result: Fields) -> bool:
    return open_envelopes(dict(result), None, None, has_prompt=False).reply_key is not None
