"""`draftline regenerate`: the data again, with the target's own answers."""

from pathlib import Path

from draftline.config import RegenerateConfig
from draftline.data.read.inputs import check_inputs, find_files
from draftline.engine.client import base_url
from draftline.errors import InputError
from draftline.generate.task import Regeneration, Task
from draftline.target.source import Source

_SUFFIXES_OF_OTHER_FORMATS = (".gz", ".parquet", ".arrow", ".csv", ".tsv")


def regenerate(config: RegenerateConfig) -> Regeneration:
    """Write the data to `config.out` with the target's own answers, or finish a file that this command began."""
    out = Path(config.out).expanduser().resolve()
    _check_options(config, out)
    source = Source.open(config)
    files = find_files(config.data)
    return Task(config, source, files).write(out)


def _check_options(config: RegenerateConfig, out: Path) -> None:
    """Refuse what can be refused before anything is fetched or written."""
    if out.suffix.lower() in _SUFFIXES_OF_OTHER_FORMATS:
        raise InputError(f"--out {config.out} would be plain JSONL, whatever its name says. End the name in .jsonl.")
    for name in config.data:
        if out.is_relative_to(Path(name).expanduser().resolve()):
            raise InputError(f"--out {config.out} would be part of --data. Write the answers somewhere else.")
    if config.server:
        base_url(config.server)  # refuses a bad URL
    check_inputs(config.data)
