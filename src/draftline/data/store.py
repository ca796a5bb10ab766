"""Documents on disk: flat arrays, memory-mapped, so that every rank shares one copy in the page cache."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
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
    def __init__(self, folder: Path) -> None:
        self._tokens, self._supervised, self.lengths, self.records = (
            np.asarray(np.memmap(folder / f"{name}.bin", dtype, mode="r")) for name, dtype in _ARRAYS.items()
        )
        self._folder = folder
        self._offsets = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def __len__(self) -> int:
        return len(self.lengths)

    def tokens(self, number: int) -> np.ndarray:
        return self._tokens[self._offsets[number] : self._offsets[number + 1]]

    def sources(self, numbers: Sequence[int]) -> list[str]:
        names = json.loads((self._folder / "index.json").read_bytes())["sources"]
        return [names[one] for one in np.memmap(self._folder / "sources.bin", "u1", mode="r")[self.records[numbers]]]

    def supervised(self, number: int) -> np.ndarray:
        return self._supervised[self._offsets[number] : self._offsets[number + 1]]
