"""How an option is declared, and how its value is checked against that declaration."""

import math
import os
import types
import typing
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Literal

from draftline.errors import InputError


def option(help: str, default: Any = MISSING, *, least: float | None = None, metavar: str | None = None) -> Any:
    """Declare an option: its help text, its default, its smallest value and its placeholder in --help."""
    return field(default=default, metadata={"help": help, "least": least, "metavar": metavar})


def flag(name: str) -> str:
    """Return the command line's flag for an option."""
    return "--" + name.replace("_", "-")


def value_type(declared: Field[Any]) -> Any:
    """Return the declared type of an option, without its `| None`."""
    if typing.get_origin(declared.type) in (types.UnionType, typing.Union):
        return typing.get_args(declared.type)[0]
    return declared.type


def _checked(declared: Field[Any], value: Any) -> Any:
    """Return `value` in the option's declared type, or refuse it."""
    kind = value_type(declared)
    if value is None and declared.default is None:
        return None
    if typing.get_origin(kind) is not tuple:
        return _checked_item(declared, kind, value)
    if not isinstance(value, list | tuple):
        value = [value]
    if not value:
        raise InputError(f"{flag(declared.name)} cannot be empty. Give one or more values.")
    return tuple(_checked_item(declared, typing.get_args(kind)[0], item) for item in value)


def _checked_item(declared: Field[Any], kind: Any, value: Any) -> Any:
    name = flag(declared.name)
    if typing.get_origin(kind) is Literal:
        if value not in typing.get_args(kind):
            raise InputError(f"{name} cannot be {value!r}. Choose from {', '.join(typing.get_args(kind))}.")
        return value
    if kind is str and isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind or value == "" or (kind is float and not math.isfinite(value)):
        wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "a name or a path"}[kind]
        raise InputError(f"{name} cannot be {value!r}. Give {wanted}.")
    least = declared.metadata["least"]
    if least is not None and value < least:
        raise InputError(f"{name} cannot be {value}. Give {least} or more.")
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks the type and range of each option on construction."""

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))
