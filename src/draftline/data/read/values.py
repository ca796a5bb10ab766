"""Small readers of decoded JSON values: keys in any spelling, JSON kept in strings, and dotted paths."""

import ast
import functools
import json
import math
import re
from contextlib import suppress
from typing import Any

from draftline.data.read.faults import Unreadable, load_json

Fields = dict[str, Any]  # an object with plain names for keys, and without nulls

_PATH_SEPARATORS = re.compile(r"[.\[\]]+")
_LIST_INDEX = re.compile(r"-?\d{1,9}")


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A key or a role in snake case: `Tool Calls`, `tool-calls` and `toolCalls` all give `tool_calls`."""
    name = re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z]{2})", "_", name.strip())
    return re.sub(r"[\s-]+", "_", name.lower())


def plain_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """A copy of `entry` with plain names for keys, and without nulls."""
    plain = {}
    for key, value in entry.items():
        if value is None:
            continue
        name = plain_name(key)
        if name in plain:
            raise Unreadable("keys that differ only in spelling", ", ".join(entry))
        plain[name] = value
    return plain


def first_of(entry: dict[str, Any], *keys: str) -> Any:
    """The value of the first of `keys` that `entry` has, or None."""
    for key in keys:
        if key in entry:
            return entry[key]
    return None


def decoded(value: Any) -> Any:
    """`value`, decoded if it is a string. Tables, and many datasets, keep lists and objects as JSON in a string."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    if value.startswith(("[{'", "{'")):  # pandas writes them in Python's notation
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.dumps(ast.literal_eval(value))
    return load_json(value)


def as_list(value: Any) -> list[Any]:
    """`value` if it is a list, or else a list of it alone."""
    if isinstance(value, list):
        return value
    return [value]


def as_text(value: Any) -> str:
    """A string as it is, or a number written out. Anything else makes the record unreadable."""
    if isinstance(value, str):
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    raise Unreadable("content is not text", type(value).__name__)


def take_first(fields: Fields, *keys: str) -> Any:
    """Remove and return the first of `keys` that holds something, or None."""
    for key in keys:
        if fields.get(key):
            return fields.pop(key)
    return None


def as_container(value: Any) -> Any:
    """The object or list that a string holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(Unreadable):
            return decoded(value)
    return value


@functools.lru_cache(maxsize=1024)
def split_path(path: str) -> tuple[str, ...]:
    """The steps of a dotted path, as plain names. `choices[0].text` is `choices.0.text`."""
    steps = []
    for step in _PATH_SEPARATORS.split(path.strip(".[]")):
        if _LIST_INDEX.fullmatch(step):
            steps.append(step)
        else:
            steps.append(plain_name(step))
    return tuple(steps)


def follow(value: Any, path: str) -> Any:
    """What a dotted path leads to within `value`, or None. A number picks from a list, and -1 is its last item."""
    for step in split_path(path):
        value = _child(as_container(value), step)
        if value is None:
            break
    return value


def _child(parent: Any, step: str) -> Any:
    if isinstance(parent, dict):
        for key, value in parent.items():
            if value is not None and plain_name(key) == step:
                return value
    elif isinstance(parent, list) and _LIST_INDEX.fullmatch(step) and -len(parent) <= int(step) < len(parent):
        return parent[int(step)]
    return None


def without_nulls(value: Any) -> Any:
    """Remove null fields at any depth.

    Arrow gives every object all the keys of any object in its column, and a chat template would print them.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value
