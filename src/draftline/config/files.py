"""Configs to and from TOML files."""

import difflib
import json
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from draftline.config.declaration import Options
from draftline.errors import InputError


def read_toml(path: Path, kind: type[Options]) -> dict[str, Any]:
    """Read the options in a config file. Keys are flags without the leading dashes, with `-` or `_`."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct it there.") from error
    values = {key.replace("-", "_"): value for key, value in values.items()}
    known = [declared.name for declared in fields(kind)]
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else "Remove it; --help lists the options."
            raise InputError(f"{path} has an unknown option `{key}`. {remedy}")
    return values


def to_toml(config: Options) -> str:
    """Write what `read_toml` reads. Every value is a scalar or a list of strings, which TOML spells as JSON does."""
    values = {declared.name: getattr(config, declared.name) for declared in fields(config)}
    return "".join(
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items() if value is not None
    )
