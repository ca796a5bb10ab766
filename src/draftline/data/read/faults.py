"""Why a record is not used, and the limits that every record must keep."""

import json
from typing import Any

MAX_CHARACTERS = 4 << 20  # about a million tokens
MAX_NESTING = 64
MAX_MESSAGES = 1000  # under a template that rewrites earlier turns, the documents grow with the square
_MAX_DETAIL_CHARACTERS = 200

BROKEN_JSON = "broken JSON"
TOO_LARGE = f"record over {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"nested over {MAX_NESTING} levels deep"
NOT_UTF8 = "not UTF-8 (save the file as UTF-8)"


class Unusable(Exception):
    """One record cannot be used. `reason` is what it is counted under; `detail` may differ from record to record."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail[:_MAX_DETAIL_CHARACTERS]

    def __str__(self) -> str:
        if self.detail:
            return f"{self.reason} ({self.detail})"
        return self.reason


class Unreadable(Unusable):
    """The fault lies in the record itself: no target could use it."""


class Excused(Unusable):
    """The record has nothing to train on, as some do in any sound file. It is counted, but not against its file."""


def check_text(text: str) -> None:
    """Raise `Unreadable` for text that is over the size limit, or that came from undecodable bytes."""
    if len(text) > MAX_CHARACTERS:
        raise Unreadable(TOO_LARGE)
    try:
        text.encode()
    except UnicodeEncodeError:  # the reader keeps each undecodable byte as a lone surrogate
        raise Unreadable(NOT_UTF8) from None


def load_json(text: str) -> Any:
    """Decode JSON, raising `Unreadable` if it is broken or beyond the limits."""
    check_text(text)
    try:
        value = json.loads(text)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except ValueError as error:
        raise Unreadable(BROKEN_JSON, getattr(error, "msg", str(error))) from None
    may_be_too_deep = text.count("[") + text.count("{") > MAX_NESTING
    if may_be_too_deep:
        check_value(value)
    return value


def check_value(value: Any) -> None:
    """Hold a record that is already decoded to the limits. It goes level by level, so it needs no recursion."""
    level = [value]
    size = 0
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                children += item.values()
            elif isinstance(item, list):
                children += item
        size += len(children)
        if size > MAX_CHARACTERS:
            raise Unreadable(TOO_LARGE)
        if not children:
            return
        level = children
    if any(isinstance(item, dict | list) for item in level):
        raise Unreadable(TOO_DEEP)
