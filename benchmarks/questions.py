"""The prompts that the benchmarks of answers put to a target."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.records import read_records


def read_questions(path: Path) -> Iterator[dict[str, Any]]:
    """The first user message of each record, from a file in any format that `train` reads."""
    columns = Columns(ignores_answers=True)
    for record in read_records(path, columns):
        conversation, _ = recognise(record.value, columns)
        yield next(message for message in conversation.messages if message["role"] == "user")
