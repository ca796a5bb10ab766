"""Tell where a JSON file keeps its records, and read the kind that has one on each line (JSONL).

Records are handed on as text. The tokenising workers decode them, and a broken one costs only itself.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from draftline.data.read.faults import BROKEN_JSON, TOO_LARGE, Unreadable, load_json

COMMENT_MARKS = ("//", "```")  # a Markdown fence is passed over as a comment is

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_LEADING_COMMENTS = re.compile(r"(?:\s++|(?://|```)[^\n]*+)*+")
# `{"key":` or `["text",`, perhaps within arrays. A prompt such as `[1] Why?` does not match.
_JSON_OPENING = re.compile(rf"(?:\[\s*)*\{{\s*{_STRING}\s*:|(?:\[\s*)+{_STRING}\s*[,\]]")
# `{"version": 1, "data": [`: an object that wraps the array of records.
_WRAPPER_KEYS = "data|rows|records|examples|instances|items|prompts|train"
_SCALAR_FIELD = rf"\s*{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*,"
_WRAPPER_OPENING = re.compile(rf'\{{(?:{_SCALAR_FIELD})*\s*"(?:{_WRAPPER_KEYS})"\s*:\s*\[', re.IGNORECASE)


class Start(NamedTuple):
    """Where the records begin, in a file that is not JSONL."""

    position: int  # in characters
    in_array: bool = False
    in_wrapper: bool = False  # the array is a field of an object


def looks_like_json(head: str) -> bool:
    """Whether a file that begins with `head` is JSON, although its name does not say so."""
    return _JSON_OPENING.match(_without_leading_comments(head)) is not None


def find_start(head: str) -> Start | None:
    """Where the records begin in a file that begins with `head`, or None if each line is a record."""
    body = _without_leading_comments(head)
    position = len(head) - len(body)
    first_line, _, rest = body.partition("\n")
    if _without_leading_comments(rest) and _is_whole_value(first_line):
        return None
    if first_line.startswith("["):
        return Start(position + 1, in_array=True)
    if wrapper := _WRAPPER_OPENING.match(body):
        return Start(position + wrapper.end(), in_array=True, in_wrapper=True)
    if _is_indented_object(first_line, rest):
        return Start(position)
    return None


def read_lines(lines: Iterable[str | None]) -> Iterator[tuple[int, str | Unreadable]]:
    """Each record's line and text, in JSONL. None in `lines` stands for a line over the size limit."""
    for number, line in enumerate(lines, 1):
        if line is None:
            yield number, Unreadable(TOO_LARGE)
            continue
        text = line.strip()
        if text and not text.startswith(COMMENT_MARKS):
            yield number, text.removesuffix(",")


def _without_leading_comments(text: str) -> str:
    return _LEADING_COMMENTS.sub("", text, count=1)


def _is_whole_value(line: str) -> bool:
    try:
        load_json(line)
    except Unreadable as fault:
        return fault.reason != BROKEN_JSON
    return True


def _is_indented_object(first_line: str, rest: str) -> bool:
    """Whether an object goes on below its first line, rather than being a broken line of JSONL."""
    if first_line.strip() == "{":
        return rest.lstrip().startswith('"')
    is_indented = rest.startswith((" ", "\t"))
    return first_line.startswith("{") and is_indented and rest.lstrip(" \t").startswith(('"', "{"))
