"""Documents on disk: flat arrays, memory-mapped, so that every rank shares one copy in the page cache."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from draftline.data.chat import Document
from draftline.files import check_version, write_json

FORMAT_VERSION = 1
_ARRAYS = {"tokens": "<i4", "supervised": "?", "lengths": "<i4", "records": "<i8"}


def write_arrays(folder: Path, documents: Iterable[tuple[int, Document]]) -> str:
    """Store documents, each with the number of the record that it came from. Returns a digest of the content."""
    digest = hashlib.sha256()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS}
        for record, document in documents:
            values = (document.tokens, document.supervised, len(document.tokens), record)
            for (name, dtype), value in zip(_ARRAYS.items(), values, strict=True):
                content = np.asarray(value, dtype).tobytes()
                files[name].write(content)
                digest.update(content)
    return digest.hexdigest()


def write_index(folder: Path, **entries: Any) -> None:
    sizes = {name: (folder / f"{name}.bin").stat().st_size for name in _ARRAYS}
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
        self._offsets = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])

    def __len__(self) -> int:
        return len(self.lengths)

    def tokens(self, number: int) -> np.ndarray:
        return self._tokens[self._offsets[number] : self._offsets[number + 1]]

    def supervised(self, number: int) -> np.ndarray:
        return self._supervised[self._offsets[number] : self._offsets[number + 1]]
