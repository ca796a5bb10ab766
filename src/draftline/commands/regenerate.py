"""`draftline regenerate`: the data again, with the target's own answers."""

from pathlib import Path

from draftline.config import RegenerateConfig
from draftline.data.read.inputs import check_inputs, find_files
from draftline.engine.client import base_url
from draftline.errors import InputError
from draftline.generate.task import Regeneration, Task
from draftline.target.source import Source


def regenerate(config: RegenerateConfig) -> Regeneration:
    out = Path(config.out).expanduser().resolve()
    if out.suffix.lower() in (".gz", ".parquet", ".arrow", ".csv", ".tsv"):
        raise InputError(f"--out {config.out} would be plain JSONL, whatever its name says. End the name in .jsonl.")
    if any(Path(name).expanduser().resolve() in (out, *out.parents) for name in config.data):
        raise InputError(f"--out {config.out} would be part of --data. Write the answers somewhere else.")
    if config.server:
        base_url(config.server)
    check_inputs(config.data)
    return Task(config, Source.open(config), find_files(config.data)).write(out)
