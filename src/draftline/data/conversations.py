"""Read `messages` and `prompt` JSONL, plain or gzip, into conversations."""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline.errors import InputError

Message = dict[str, Any]


class Unusable(Exception):
    """One record cannot be used. The message is the reason under which it is counted."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    source: str | None = None
    tools: list[Any] | None = None
    cut: bool = False  # the last answer ran into a length limit, so it has no end-of-turn token

    def prompt(self) -> list[Message]:
        """The messages before the last answer, or all of them if the conversation is waiting for one."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages


def check_readable(path: str) -> None:
    try:
        Path(path).open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a JSONL file.") from error


def read_lines(path: str) -> Iterator[tuple[str, bytes]]:
    """Each line that is not blank, after the words that say where it stands."""
    check_readable(path)
    with Path(path).open("rb") as file:
        lines = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield f"{path} line {number}", line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error


def parse(line: bytes) -> Conversation:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Unusable("broken JSON") from error
    if not isinstance(record, dict):
        raise Unusable("not a JSON object")
    messages = record.get("messages")
    if messages is None and isinstance(record.get("prompt"), str):
        messages = [{"role": "user", "content": record["prompt"]}]
    if not isinstance(messages, list) or not messages:
        raise Unusable("no `messages` list")
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in (
            "system",
            "developer",
            "user",
            "assistant",
            "tool",
        ):
            raise Unusable("unknown role")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise Unusable("content is not text")
    source = record.get("source")
    return Conversation(
        messages, None if source is None else str(source), record.get("tools"), record.get("finish_reason") == "length"
    )


def read_conversations(path: str) -> list[Conversation]:
    """A small file in which every record must be usable."""
    conversations = []
    for place, line in read_lines(path):
        try:
            conversations.append(parse(line))
        except Unusable as reason:
            raise InputError(f'{place}: {reason}. Each row needs "prompt" or "messages".') from reason
    if not conversations:
        raise InputError(f'{path} is empty. Give rows such as {{"prompt": "Why is the sky blue?"}}.')
    return conversations
