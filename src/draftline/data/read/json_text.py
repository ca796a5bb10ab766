"""Cut JSON text into records without decoding them, so that a broken one costs only itself."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE, Unreadable, load_json
from draftline.errors import InputError

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_FIELD = rf"\s*{_STRING}\s*:\s*(?:{_STRING}|[\w.+-]+)\s*"
_REMARKS = r"(?:\s++|(?://|```)[^\n]*+)*+"  # comment lines and Markdown fences

_LEAD = re.compile(_REMARKS)
_GAP = re.compile(rf"{_REMARKS}(?:,{_REMARKS})*+")
_UP_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+')
_SCALAR = re.compile(rf'{_STRING}|[^\s,\[\]{{}}"]++')
_WRAPPER = re.compile(
    rf'\{{(?:{_FIELD},)*\s*"(?:data|rows|records|examples|instances|items|prompts|train)"\s*:\s*\[', re.I
)
_AFTER_ARRAY = re.compile(rf"(?:(?:\s*,{_FIELD})*\s*\}})?{_REMARKS}")
_OPENING = re.compile(rf"{_REMARKS}(?:\[\s*)*(?:\{{\s*{_STRING}\s*:|(?<=[\[\s]){_STRING}\s*[,\]])")


def looks_like_json(head: str) -> bool:
    return head.startswith(("{", "["), _skip(_LEAD, head, 0)) and _OPENING.match(head) is not None


def find_start(head: str) -> tuple[int, bool] | None:
    """Where the first record may start and whether it is in an array, or None if each line is a record."""
    start = _skip(_LEAD, head, 0)
    first, _, rest = head[start:].partition("\n")
    if rest[_skip(_LEAD, rest, 0) :] and _is_whole(first):
        return None
    if first.startswith("["):
        return start + 1, True
    if wrapper := _WRAPPER.match(head, start):
        return wrapper.end(), True
    goes_on = re.match(r'\s*"' if first.strip() == "{" else r'[ \t]+["{]', rest)
    return (start, False) if first.startswith("{") and goes_on else None


def read_lines(lines: Iterable[str | None]) -> Iterator[tuple[int, str | Unreadable]]:
    for number, line in enumerate(lines, 1):
        if line is None:
            yield number, Unreadable(TOO_LARGE)
        elif (text := line.strip()) and not text.startswith(("//", "```")):
            yield number, text.removesuffix(",")


def read_values(path: Path, file: TextIO, start: tuple[int, bool]) -> Iterator[tuple[int, str]]:
    """The items of an array, or objects that follow one another."""
    at, in_array = start
    text, is_all = file.read(at), False
    line = 1 + text.count("\n")
    while True:
        if not is_all and len(text) - at <= MAX_CHARACTERS:  # so a record within the limit is in view whole
            more = file.read(2 * MAX_CHARACTERS)
            text, at, is_all = text[at:] + more, 0, len(more) < 2 * MAX_CHARACTERS
        begin = _skip(_GAP, text, at)
        line += text.count("\n", at, begin)
        if begin == len(text) and not is_all:
            at = begin
            continue
        if begin == len(text) and not in_array:
            return
        if in_array and text.startswith("]", begin):
            if _skip(_AFTER_ARRAY, text, begin + 1) < len(text) or not is_all:
                raise InputError(f"{path} line {line}: more follows the list of records. Keep one list in a file.")
            return
        end = _find_end(text, begin)
        if end is None:
            cause = "the file is cut short, or a bracket or a quote is missing"
            raise InputError(
                f"{path} line {line}: broken JSON ({cause}) or a {TOO_LARGE}, "
                "so there is no telling where the next record starts. Repair or remove it."
            )
        yield line, text[begin:end]
        line += text.count("\n", begin, end)
        at = end


def _find_end(text: str, at: int) -> int | None:
    if not text.startswith(("{", "["), at):
        scalar = _SCALAR.match(text, at)
        return scalar.end() if scalar else None
    awaited: list[str] = []
    while at < len(text):
        if text[at] in "{[":
            awaited.append("}" if text[at] == "{" else "]")
        elif text[at] != '"' and text[at] != awaited.pop():  # a quote that its line leaves open is stepped over
            return None
        if not awaited:
            return at + 1
        at = _skip(_UP_TO_BRACKET, text, at + 1)
    return None


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    assert match, "the pattern matches the empty string"
    return match.end()


def _is_whole(line: str) -> bool:
    try:
        load_json(line)
    except Unreadable as fault:
        return fault.reason != "broken JSON"
    return True
