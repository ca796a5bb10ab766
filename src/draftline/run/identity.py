"""run.json: what a run was started with, which every later launch must match, and a record of each launch."""

import json
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from draftline.errors import InputError
from draftline.run.paths import RunPaths
from draftline.system.files import check_version, write_json

FORMAT_VERSION = 4

# New runs split by "content-256", or as "given" by --validation-data. The other two hold out at most 128.
SplitRule = Literal["content-256", "given", "content", "record"]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The keys of run.json. Each default is what a file of format 1, which lacks that key, means."""

    format_version: int
    recipe: dict[str, Any]
    drafter: dict[str, Any]  # its z-lab config
    target: str  # `fingerprint`, or in format 1 `format_1_fingerprint`
    data: str  # the digest of the documents
    target_name: str
    adapter_name: str | None = None
    data_names: list[str]
    validation_data: str | None = None  # the digest of the documents of --validation-data
    validation_names: list[str] = field(default_factory=list)
    max_records: int | None = None
    counts: dict[str, Any] = field(default_factory=dict)  # of the data's records and tokens
    split: SplitRule = "record"  # how documents are held out; a run keeps its rule for ever
    out: str | None = None  # as written to config.toml
    launches: list[dict[str, Any]] = field(default_factory=list)


def find_identity(paths: RunPaths) -> Identity | None:
    """The folder's run.json, or None if that is missing, damaged or another program's."""
    try:
        stored = json.loads(paths.identity.read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        return None
    if paths.lock.exists() or "recipe" in stored:  # otherwise the version number is another program's
        check_version(stored["format_version"], FORMAT_VERSION, paths.identity)
    known = {declared.name for declared in fields(Identity)}
    try:
        identity = Identity(**{key: value for key, value in stored.items() if key in known})
    except TypeError:
        return None
    if not isinstance(identity.recipe, dict) or not isinstance(identity.drafter, dict):
        return None
    return identity


def read_identity(paths: RunPaths) -> Identity:
    """The run.json of a folder that must have one."""
    identity = find_identity(paths)
    if identity is None:
        raise InputError(
            f"{paths.identity} is missing or damaged, so the run there cannot be resumed. "
            "Restore it, or choose another --out."
        )
    return identity


def write_identity(paths: RunPaths, identity: Identity) -> None:
    write_json(paths.identity, asdict(identity))
