"""Read the rows of Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from draftline.data.read.faults import Unreadable, load_json
from draftline.data.read.values import without_nulls
from draftline.errors import InputError

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
SIGNATURES = (_PARQUET, _ARROW_FILE, _ARROW_STREAM)

_JSON_EXTENSION = "extension<arrow.json>"
_ROWS_AT_ONCE = 256  # turned into Python objects


def read_rows(path: Path, file: BinaryIO, start: bytes) -> Iterator[dict[str, Any]]:
    """The rows of `file`, whose first bytes are `start`, without their null fields."""
    import pyarrow

    try:
        for batch in _open_batches(file, start):
            json_columns = [column for column in batch.schema if _holds_json(column.type)]
            for first in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(first, _ROWS_AT_ONCE).to_pylist():
                    row = without_nulls(row)
                    for column in json_columns:
                        row[column.name] = _decode_json(row.get(column.name), column.type)
                    yield row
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


def _holds_json(kind: Any) -> bool:
    """Whether an Arrow type is, or contains, JSON text, which is how `datasets` stores its `Json` feature."""
    return _JSON_EXTENSION in str(kind)


def _decode_json(value: Any, kind: Any) -> Any:
    """Decode the JSON text within a value of the Arrow type `kind`. Nulls in that text are data, so they stay."""
    if not _holds_json(kind):
        return value
    if isinstance(value, str):
        with suppress(Unreadable):
            return load_json(value)
    elif isinstance(value, dict):
        return {key: _decode_json(item, kind.field(key).type) for key, item in value.items()}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json(item, kind.value_type) for item in value]
    return value
