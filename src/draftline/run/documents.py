"""From a run's `--data` to its store of documents, with the target's own answers where they are wanted."""

import shutil
from dataclasses import fields, replace
from pathlib import Path

from draftline.config import AnswerOptions, RegenerateConfig, TrainConfig
from draftline.data.prepare import Prepared, prepare
from draftline.data.read.inputs import check_inputs, find_files, is_dataset
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import Tokeniser
from draftline.errors import InputError
from draftline.generate.task import Task
from draftline.run.folder import RunFolder
from draftline.system.files import unfinished
from draftline.system.progress import log
from draftline.target.source import Source


def check_data(config: TrainConfig) -> None:
    """Refuse what can be refused before anything is fetched or written."""
    check_inputs(config.data)
    out = Path(config.out).expanduser().resolve()
    for name in config.data:
        if Path(name).expanduser().resolve() in (out, *out.parents):
            raise InputError(f"The run's own files would be read as part of --data {name}. Put --out somewhere else.")


def repeatable_data(config: TrainConfig) -> tuple[str, ...]:
    """`--data` as it can be given again from any working folder."""
    return tuple(name if is_dataset(name) else str(Path(name).expanduser().absolute()) for name in config.data)


def gather_documents(config: TrainConfig, source: Source, max_length: int, folder: RunFolder) -> Prepared:
    """The store is a folder in `folder.documents`. One process calls this."""
    files, chat = find_files(config.data), source.chat.with_options(config.template_variables())
    given = None
    if not config.regenerate:
        columns, earlier = Columns(config.prompt_column, config.answer_column), set(folder.documents.glob("*"))
        given = prepare(files, Tokeniser(chat, columns, max_length), folder.documents)
        if not given.totals["unanswered"]:
            given.log_counts(max_length)
            return given
        log.info(
            f"{given.totals['unanswered']:,} prompts have no answer, so the target's own are used. "
            f"Columns: {'; '.join(given.layouts)}."
        )
        if given.folder not in earlier:
            shutil.rmtree(given.folder)
    answers = _answers(config, source, files, max_length, folder)
    prepared = prepare([answers], Tokeniser(chat, Columns(), max_length), folder.documents)
    # The first ledger has the lines of the user's own files.
    prepared = replace(prepared, ledger=(given or prepared).ledger)
    prepared.log_counts(max_length)
    return prepared


def _answers(config: TrainConfig, source: Source, files: list[Path], max_length: int, folder: RunFolder) -> Path:
    """A file that takes its name only when it is whole, and is never added to after that."""
    shared = {declared.name: getattr(config, declared.name) for declared in fields(AnswerOptions)}
    settings = RegenerateConfig(**shared, out=config.out)
    task = Task(settings, source, files, max_length, keeps_answers=not config.regenerate)
    path = folder.path / "answers" / f"{task.digest}.jsonl"
    if path.exists():
        return path
    if folder.has_results():
        raise InputError(
            f"Cannot resume the run in {folder.path}: it has no answers for this --data with these options. "
            f"Repeat it with --config {folder.config}, or start a new one with another --out."
        )
    result = task.write(unfinished(path))
    for reason, count in result.dropped.items() if config.regenerate else ():
        log.warning(f"Dropped {count:,} records: {reason}. The first is {result.dropped_at[reason][0]}.")
    if result.cut:
        log.info(f"{result.cut:,} of {result.kept:,} answers were cut at --max-new-tokens or --max-length.")
    return unfinished(path).rename(path)
