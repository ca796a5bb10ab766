"""Read the rows of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from draftline.errors import InputError

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
SIGNATURES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)

_ROWS_AT_ONCE = 256  # turned into Python objects


def read_rows(path: Path, file: BinaryIO, start: bytes) -> Iterator[dict[str, Any]]:
    """The rows of `file`, whose first bytes are `start`, without their null fields."""
    import pyarrow

    try:
        for batch in _open_batches(file, start):
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                    yield _without_nulls(row)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet or Arrow file ({error}). Copy or download it again.") from error


def _open_batches(file: BinaryIO, start: bytes) -> Iterable[Any]:
    """The file's `pyarrow.RecordBatch`es, each read when it is needed."""
    import pyarrow.ipc
    import pyarrow.parquet

    if start.startswith(_PARQUET):
        parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        return parquet.iter_batches(_ROWS_AT_ONCE)
    if start.startswith(_ARROW_FILE):
        reader = pyarrow.ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return pyarrow.ipc.open_stream(file)


def _without_nulls(value: Any) -> Any:
    """Remove null fields at any depth.

    Arrow gives every object all the keys of any object in its column, and a chat template would print them.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
