"""Documents on disk: flat arrays, memory-mapped, so that every rank shares one copy in the page cache.

A store is a folder that never changes once it is whole. It holds a `.bin` file for each field of `Piece`,
`sources.bin`, and `index.json` with counts and checksums.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from draftline.data.read.conversations import Document
from draftline.errors import InputError
from draftline.system.files import check_version, write_json

FORMAT_VERSION = 1
_DTYPES = {"tokens": "<i4", "supervised": "?", "lengths": "<i4", "records": "<i8"}  # in the order of Piece's fields
_ARRAYS = (*_DTYPES, "sources")
_INDEX = "index.json"
FILE_NAMES = frozenset([_INDEX, *(f"{name}.bin" for name in _ARRAYS)])
_MAX_SOURCES = 40
_MAX_SOURCE_CHARACTERS = 80


class DamagedStore(Exception):
    """A store's files are not as they were written. The message says which."""


class Piece(NamedTuple):
    """The documents of some records, as they are stored."""

    tokens: np.ndarray  # [tokens], document after document
    supervised: np.ndarray  # [tokens]
    lengths: np.ndarray  # [documents]
    records: np.ndarray  # [documents]: the number of each one's record among the kept ones


def to_piece(records: Sequence[Sequence[Document]]) -> Piece:
    """Flatten the documents of some records, which are numbered from 0."""
    documents = list(chain.from_iterable(records))
    tokens = chain.from_iterable(document.tokens for document in documents)
    supervised = chain.from_iterable(document.supervised for document in documents)
    lengths = [len(document.tokens) for document in documents]
    documents_per_record = [len(record) for record in records]
    return Piece(
        tokens=np.fromiter(tokens, _DTYPES["tokens"]),
        supervised=np.fromiter(supervised, _DTYPES["supervised"]),
        lengths=np.array(lengths, _DTYPES["lengths"]),
        records=np.arange(len(records), dtype=_DTYPES["records"]).repeat(documents_per_record),
    )


def write_arrays(folder: Path, pieces: Iterable[Piece]) -> str:
    """Write pieces end to end. Returns a digest of the documents, which does not depend on where pieces were cut."""
    digests = [hashlib.sha256() for _ in _DTYPES]
    num_records = 0
    with ExitStack() as stack:
        files = [stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _DTYPES]
        for piece in pieces:
            piece = piece._replace(records=piece.records + num_records)
            if len(piece.records):
                num_records = int(piece.records[-1]) + 1
            for file, digest, array in zip(files, digests, piece, strict=True):
                file.write(array.data)
                digest.update(array.data)
    return _content_digest([digest.digest() for digest in digests])


class Sources:
    """Each record's source as a byte, and the names that the bytes stand for.

    Sources only label figures, so they are no part of the documents' digest.
    """

    def __init__(self) -> None:
        self.numbers = bytearray()
        self.number_of: dict[str, int] = {}

    def append(self, name: str) -> None:
        """Note the source of the next record."""
        name = name[:_MAX_SOURCE_CHARACTERS]
        if name not in self.number_of and len(self.number_of) >= _MAX_SOURCES:
            name = "others"
        self.numbers.append(self.number_of.setdefault(name, len(self.number_of)))


def write_index(folder: Path, sources: Sources, **entries: Any) -> None:
    """Complete a store whose arrays are written: its sources, and an index with `entries` and every checksum."""
    (folder / "sources.bin").write_bytes(sources.numbers)
    index = {
        "format_version": FORMAT_VERSION,
        "sizes": {name: (folder / f"{name}.bin").stat().st_size for name in _ARRAYS},
        **entries,
        "sources": list(sources.number_of),
        "checksums": {name: _hash_array(folder, name, xxhash.xxh3_128).hex() for name in _ARRAYS},
    }
    write_json(folder / _INDEX, index | {"index_checksum": _index_checksum(index)})


def verify(folder: Path) -> dict[str, Any]:
    """Check every byte of a store and return its index, or raise `DamagedStore`."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if "checksums" in index or "index_checksum" in index:  # damage may have taken either key
            _verify_checksums(folder, index)
        else:
            _verify_without_checksums(folder, index)
    except InputError:  # a sound store of a later format
        raise
    except OSError as error:
        raise DamagedStore(f"{Path(error.filename or folder).name}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedStore(f"{_INDEX} cannot be read") from error
    return index


def _verify_checksums(folder: Path, index: dict[str, Any]) -> None:
    if index.pop("index_checksum") != _index_checksum(index):
        raise DamagedStore(f"{_INDEX} has changed")
    check_version(index["format_version"], FORMAT_VERSION, folder)
    for name in _ARRAYS:
        if _hash_array(folder, name, xxhash.xxh3_128).hex() != index["checksums"][name]:
            raise DamagedStore(f"{name}.bin has changed")


def _verify_without_checksums(folder: Path, index: dict[str, Any]) -> None:
    """Check a store of the first release: the documents by their digest, and the rest against the documents."""
    if _content_digest([_hash_array(folder, name, hashlib.sha256) for name in _DTYPES]) != index["content"]:
        raise DamagedStore("the documents no longer match their digest")

    documents = Documents(folder)
    sources = (folder / "sources.bin").read_bytes()
    if len(sources) != documents.num_records or max(sources) >= len(index["sources"]):
        raise DamagedStore("sources.bin does not match the documents")

    is_answered = np.logical_or.reduceat(documents.all_supervised, documents.offsets[:-1])
    totals = {
        "tokens": len(documents.all_tokens),
        "supervised_tokens": np.count_nonzero(documents.all_supervised),
        "unanswered": np.count_nonzero(~is_answered),
    }
    has_right_totals = all(index["totals"][name] == total for name, total in totals.items())
    if not has_right_totals or index["ledger"]["kept"] != documents.num_records:
        raise DamagedStore(f"{_INDEX} does not match the documents")


def _hash_array(folder: Path, name: str, algorithm: Any) -> bytes:
    with (folder / f"{name}.bin").open("rb") as file:
        return hashlib.file_digest(file, algorithm).digest()


def _content_digest(array_digests: list[bytes]) -> str:
    """What a run knows its documents by, from the SHA-256 of each of a piece's arrays."""
    return hashlib.sha256(b"".join(array_digests)).hexdigest()


def _index_checksum(index: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(index).encode())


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
        names = json.loads((self._folder / _INDEX).read_bytes())["sources"]
        source_of_record = np.memmap(self._folder / "sources.bin", "u1", mode="r")
        return [names[source] for source in source_of_record[self.records[numbers]]]


def _map_array(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.memmap(folder / f"{name}.bin", _DTYPES[name], mode="r"))
