"""Documents on disk: flat arrays, memory-mapped, so that every rank shares one copy in the page cache."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from draftline.data.read.conversations import Document
from draftline.system.files import check_version, write_json

FORMAT_VERSION = 1
_ARRAYS = {"tokens": "<i4", "supervised": "?", "lengths": "<i4", "records": "<i8"}
_MOST_SOURCES = 40
_LONGEST_SOURCE = 80


class Piece(NamedTuple):
    """The documents of some records, as they are stored."""

    tokens: np.ndarray
    supervised: np.ndarray
    lengths: np.ndarray  # of each document
    records: np.ndarray  # for each document, the number of its record among the kept ones


def to_piece(records: Sequence[Sequence[Document]]) -> Piece:
    documents = [document for record in records for document in record]
    values: tuple[Iterable[int], ...] = (
        chain.from_iterable(document.tokens for document in documents),
        chain.from_iterable(document.supervised for document in documents),
        (len(document.tokens) for document in documents),
        (number for number, record in enumerate(records) for _ in record),
    )
    return Piece(*(np.fromiter(value, dtype) for value, dtype in zip(values, _ARRAYS.values(), strict=True)))


def write_arrays(folder: Path, pieces: Iterable[Piece]) -> str:
    """Returns a digest of the documents, which does not depend on how they were cut into pieces."""
    digests, num_records = [hashlib.sha256() for _ in _ARRAYS], 0
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS]
        for piece in pieces:
            piece = piece._replace(records=piece.records + num_records)
            num_records = int(piece.records.max(initial=num_records - 1)) + 1
            for file, digest, array in zip(files, digests, piece, strict=True):
                file.write(array.data)
                digest.update(array.data)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


class Sources:
    """A byte for each record, and the names that they stand for. Sources only label figures, so no digest has them."""

    def __init__(self) -> None:
        self.numbers = bytearray()
        self.number_of: dict[str, int] = {}

    def extend(self, names: Iterable[str]) -> None:
        for name in (name[:_LONGEST_SOURCE] for name in names):
            name = name if name in self.number_of or len(self.number_of) < _MOST_SOURCES else "others"
            self.numbers.append(self.number_of.setdefault(name, len(self.number_of)))


def write_index(folder: Path, sources: Sources, **entries: Any) -> None:
    (folder / "sources.bin").write_bytes(sources.numbers)
    entries["sources"] = list(sources.number_of)
    sizes = {name: (folder / f"{name}.bin").stat().st_size for name in (*_ARRAYS, "sources")}
    write_json(folder / "index.json", {"format_version": FORMAT_VERSION, "sizes": sizes, **entries})


def read_index(folder: Path) -> dict[str, Any] | None:
    """The index of a complete store, or None."""
    try:
        index = json.loads((folder / "index.json").read_bytes())
        version = int(index["format_version"])
        whole = all((folder / f"{name}.bin").stat().st_size == size for name, size in index["sizes"].items())
    except (OSError, ValueError, KeyError, TypeError):
        return None
    check_version(version, FORMAT_VERSION, folder)
    return index if whole else None


class Documents:
    """A store, open for reading. Documents are known by their number, and those of one record are adjacent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.all_tokens = _map_array(folder, "tokens")  # [tokens]
        self.all_supervised = _map_array(folder, "supervised")  # [tokens]
        self.lengths = _map_array(folder, "lengths")  # [documents]
        self.records = _map_array(folder, "records")  # [documents]
        self.offsets = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])  # [documents + 1]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def num_records(self) -> int:
        return int(self.records[-1]) + 1

    @cached_property
    def record_bounds(self) -> np.ndarray:
        """[records + 1]: the number of each record's first document, and then the count of documents."""
        return np.concatenate([[0], np.cumsum(np.bincount(self.records))])

    def tokens(self, number: int) -> np.ndarray:
        return self.all_tokens[self.offsets[number] : self.offsets[number + 1]]

    def supervised(self, number: int) -> np.ndarray:
        return self.all_supervised[self.offsets[number] : self.offsets[number + 1]]

    def has_anchor(self, numbers: Iterable[int]) -> bool:
        """Whether any of these documents has two supervised tokens in a row: an anchor, and a token to draft."""
        for number in numbers:
            supervised = self.supervised(number)
            if (supervised[:-1] & supervised[1:]).any():
                return True
        return False

    def sources(self, numbers: Sequence[int]) -> list[str]:
        """The name of the source of each of these documents."""
        names = json.loads((self._folder / "index.json").read_bytes())["sources"]
        source_of_record = np.memmap(self._folder / "sources.bin", "u1", mode="r")
        return [names[source] for source in source_of_record[self.records[numbers]]]


def _map_array(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.memmap(folder / f"{name}.bin", _ARRAYS[name], mode="r"))
