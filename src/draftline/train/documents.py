"""From a run's `--data` to its store of documents."""

from pathlib import Path

from draftline.config import TrainConfig
from draftline.data.conversations import check_readable
from draftline.data.prepare import prepare
from draftline.target.source import Source
from draftline.train.folder import RunFolder


def check_data(config: TrainConfig) -> None:
    """Refuse what can be refused before anything is fetched or written."""
    for path in config.data:
        check_readable(path)


def repeatable_data(config: TrainConfig) -> tuple[str, ...]:
    """`--data` as it can be given again from any working folder."""
    return tuple(str(Path(path).absolute()) for path in config.data)


def gather_documents(config: TrainConfig, source: Source, max_length: int, folder: RunFolder) -> tuple[Path, str]:
    """The store, which is a folder in `folder.documents`, and a digest of its content. One process calls this."""
    return prepare(config.data, source.chat, max_length, folder.documents)
