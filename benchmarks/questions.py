"""The prompts that the benchmarks of answers put to a target."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftline.data.read.prompts import read_prompts


def read_questions(path: Path) -> Iterator[dict[str, Any]]:
    """The first user message of each record, read as `eval` reads its prompts."""
    for conversation in read_prompts(str(path)):
        yield next(message for message in conversation.messages if message["role"] == "user")
