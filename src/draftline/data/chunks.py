"""Cut the data into chunks of records, and share them out among worker processes."""

from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from draftline.data.read.batches import DataReader
from draftline.data.read.records import Record
from draftline.system.workers import map_in_workers

Item = TypeVar("Item")
Result = TypeVar("Result")

_CHUNK_CHARACTERS = 1 << 20
_WORKER_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}


class Chunk(NamedTuple):
    """Consecutive records of one file: a worker's unit of work."""

    file: int  # its place among the files
    first_number: int  # of its first record, over all files
    records: list[Record]


def read_chunks(reader: DataReader, max_records: int) -> Iterator[Chunk]:
    """The files' records, in chunks that are bounded in count and in size."""
    number = 0
    for file in range(len(reader.files)):
        chunk = Chunk(file, number, [])
        num_characters = 0
        for record in reader.read(file):
            chunk.records.append(record)
            number += 1
            num_characters += len(str(record.value))
            if len(chunk.records) == max_records or num_characters > _CHUNK_CHARACTERS:
                yield chunk
                chunk = Chunk(file, number, [])
                num_characters = 0
        if chunk.records:
            yield chunk


def share_out(
    function: Callable[[Item], Result], items: Iterator[Item], num_cores: int, num_without_workers: int
) -> Generator[Result, None, None]:
    """`function` of each item, in order. The first few are done here, so that little data starts no worker."""
    if num_cores == 1:
        yield from map(function, items)
        return
    yield from map(function, islice(items, num_without_workers))
    yield from map_in_workers(function, items, [_WORKER_ENVIRONMENT] * num_cores)
