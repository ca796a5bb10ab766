"""Name a store by a hash of all that decides its documents, so that equal work is found and never done twice."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from draftline.data import store
from draftline.data.read.inputs import digest_files
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import Tokeniser

# Raise this with any change that gives other documents for the same files, or cached stores will hide it. Whatever
# else goes into a name must stay as it is: a stopped run finds its documents by the name that they had.
_RULES_VERSION = 4
_FIRST_RELEASED_RULES_VERSION = 2
_FIRST_RELEASED_COLUMNS = ("prompt", "answer", "ignores_answers")


class StoreNames(NamedTuple):
    """The folder names of one set of files and settings."""

    current: str
    earlier: list[str]  # under each earlier version of the rules, oldest first


def name_store(files: Sequence[Path], tokeniser: Tokeniser) -> StoreNames:
    """Hash the files' contents, the tokenizer, the chat template and the settings. Paths do not count."""
    columns = _describe_columns(tokeniser.columns)
    inputs = [tokeniser.chat.digest(), digest_files(files), default_sources(files)]
    names = []
    for rules_version in range(_FIRST_RELEASED_RULES_VERSION, _RULES_VERSION + 1):
        settings = [store.FORMAT_VERSION, rules_version, tokeniser.max_length, columns]
        key = json.dumps([settings, *inputs])
        names.append(hashlib.sha256(key.encode()).hexdigest()[:24])
    return StoreNames(current=names[-1], earlier=names[:-1])


def default_sources(files: Sequence[Path]) -> list[str]:
    """For each file, the source of its records that name none."""
    if len(files) > 1:
        return [path.name for path in files]
    return [""]


def _describe_columns(columns: Columns) -> list[Any]:
    """The values of `columns`. A newer field counts only once it is set, so adding one renames no store."""
    described = [getattr(columns, name) for name in _FIRST_RELEASED_COLUMNS]
    defaults = type(columns)()
    for name in sorted(field.name for field in fields(columns)):
        value = getattr(columns, name)
        if name not in _FIRST_RELEASED_COLUMNS and value != getattr(defaults, name):
            described.append({name: value})
    return described
