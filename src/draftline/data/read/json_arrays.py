"""Stream the records of a JSON array, or of objects that follow one another, with ijson.

ijson's lexer is used and not its parser. The parser gives no line numbers, stops for good at the first bad record, and
refuses the `NaN` that Python and pandas write. As in JSONL, each record's text is decoded later by `json.loads`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import ijson
from ijson.backends.python import Lexer

from draftline.data.read.faults import MAX_CHARACTERS, TOO_LARGE
from draftline.data.read.json_text import COMMENT_MARKS, Start
from draftline.errors import InputError

_READ_CHARACTERS = 1 << 16
_MAX_UNFINISHED_CHARACTERS = 2 * MAX_CHARACTERS  # so that a record somewhat over the limit costs only itself
_OPEN_QUOTE = '"'
_CLOSING_BRACKET = {"{": "}", "[": "]"}
_COMMENT_OR_WORD = re.compile(r'(?://|```).*|[^\s,\[\]{}"]+')


def read_values(path: Path, file: TextIO, start: Start) -> Iterator[tuple[int, str]]:
    """Each record's line and text."""
    line = 1 + file.read(start.position).count("\n")
    items = _read_items(path, file, line)
    for line, text in items:
        if text == "]" and start.in_array:
            _check_nothing_follows(path, line, items, start.in_wrapper)
            return
        if text in ("]", "}"):
            raise _broken_json_error(path, line)
        yield line, text
    if start.in_array:
        raise _broken_json_error(path, line)


def _check_nothing_follows(path: Path, line: int, items: Iterator[tuple[int, str]], in_wrapper: bool) -> None:
    """Refuse anything after the array but a wrapper's scalar fields, because it may be records that would be lost."""
    for _, text in items:
        if text == "}":
            in_wrapper = False
        elif not in_wrapper or text.startswith(("{", "[", "]")):
            raise InputError(f"{path} line {line}: more follows the list of records. Keep one list in a file.")


def _read_items(path: Path, file: TextIO, line: int) -> Iterator[tuple[int, str]]:
    """The line and text of each value or unmatched closing bracket, from here on. Commas and comments are left out."""
    unfinished = ""
    is_at_end = False
    while not is_at_end and len(unfinished) <= _MAX_UNFINISHED_CHARACTERS:
        # Doubling keeps the work on a long record linear, although each round starts at the record's beginning.
        more = file.read(max(_READ_CHARACTERS, len(unfinished)))
        is_at_end = not more
        text = unfinished + (more or "\n")
        done = 0
        for start, end in _find_items(text):
            line += text.count("\n", done, start)
            item = text[start:end]
            if item != "," and not item.startswith(COMMENT_MARKS):
                yield line, item
            line += item.count("\n")
            done = end
        unfinished = text[done:].lstrip()
        line += text.count("\n", done, len(text) - len(unfinished))
    if unfinished:
        raise _broken_json_error(path, line)


def _find_items(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each outermost item in `text`, up to the first that is incomplete or has no clear end."""
    tokens = _lex(text)
    done = 0
    for start, token in tokens:
        if start < done:  # within a comment or a word
            continue
        end = _find_end(text, start, token, tokens)
        if end is None:
            return
        yield start, end
        done = end


def _find_end(text: str, start: int, first_token: str, tokens: Iterator[tuple[int, str]]) -> int | None:
    """Where the item that begins with `first_token` ends. An object or an array takes its rest from `tokens`."""
    if first_token == _OPEN_QUOTE:
        return None
    if first_token not in _CLOSING_BRACKET:
        word = _COMMENT_OR_WORD.match(text, start)
        if word is None:
            return start + len(first_token)
        if word.end() == len(text):  # it may go on in the text that is read next
            return None
        return word.end()

    expected = [_CLOSING_BRACKET[first_token]]
    for position, token in tokens:
        if token in _CLOSING_BRACKET:
            expected.append(_CLOSING_BRACKET[token])
        elif token in ("}", "]"):
            if token != expected.pop():
                return None
            if not expected:
                return position + 1
    return None


def _lex(text: str) -> Iterator[tuple[int, str]]:
    """The position and text of each complete JSON token in `text`.

    A string cannot span lines, so a quote that its line leaves open is a token by itself. Otherwise it would swallow
    the records after it.
    """
    while True:
        for position, token in _run_lexer(text):
            if "\n" in token:
                break
            yield position, token
        else:
            return
        yield position, _OPEN_QUOTE
        text = text[position + 1 :].rjust(len(text))  # spaces keep the positions


def _run_lexer(text: str) -> Iterator[tuple[int, str]]:
    tokens = ijson.sendable_list()
    lexer = Lexer(tokens)
    try:
        for start in range(0, len(text), _READ_CHARACTERS):
            lexer.send(text[start : start + _READ_CHARACTERS])
            yield from tokens
            tokens.clear()
    finally:
        with suppress(ijson.IncompleteJSONError):  # `text` ends within a string
            lexer.close()


def _broken_json_error(path: Path, line: int) -> InputError:
    return InputError(
        f"{path} line {line}: broken JSON (the file is cut short, or a bracket or a quote is missing) "
        f"or a {TOO_LARGE}, so there is no telling where the next record starts. Repair or remove it."
    )
