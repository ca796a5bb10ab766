"""From a run's `--data` to its store of documents, with the target's own answers where they are wanted."""

import shutil
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from draftline.config import AnswerOptions, RegenerateConfig, TrainConfig
from draftline.data.prepare import Prepared, prepare
from draftline.data.read.inputs import check_inputs, find_files, is_dataset
from draftline.data.read.layouts import Columns
from draftline.data.tokenise import Tokeniser
from draftline.engine.client import base_url
from draftline.errors import InputError
from draftline.generate.dialogue import FAILED
from draftline.generate.task import Task
from draftline.run.folder import RunFolder
from draftline.system.files import unfinished
from draftline.system.progress import log
from draftline.target.source import Source

# Is called before any answer is written, with the data as given if that has been tokenised.
Announce = Callable[[Prepared | None], None]


def check_data(config: TrainConfig) -> None:
    """Refuse what can be refused before anything is fetched or written."""
    if config.server:
        base_url(config.server)  # refuses a bad URL
    check_inputs(config.data)
    out = Path(config.out).expanduser().resolve()
    for name in config.data:
        if out.is_relative_to(Path(name).expanduser().resolve()):
            raise InputError(f"The run's own files would be read as part of --data {name}. Put --out somewhere else.")


def repeatable_data(config: TrainConfig) -> tuple[str, ...]:
    """`--data` as it can be given again from any working folder."""
    names = []
    for name in config.data:
        if is_dataset(name):
            names.append(name)
        else:
            names.append(str(Path(name).expanduser().absolute()))
    return tuple(names)


def gather_documents(
    config: TrainConfig, source: Source, max_length: int, folder: RunFolder, announce: Announce | None = None
) -> Prepared:
    """Make or find the run's store of documents, a folder in `folder.documents`. Only one process may call this."""
    files = find_files(config.data)
    chat = source.chat.with_options(config.template_variables())
    as_given = None
    if announce and config.regenerate:
        announce(None)
    if not config.regenerate:
        columns = Columns(config.prompt_column, config.answer_column)
        earlier_stores = set(folder.documents.glob("*"))
        as_given = prepare(files, Tokeniser(chat, columns, max_length), folder.documents)
        if announce:
            announce(as_given)
        num_unanswered = as_given.totals["unanswered"]
        if not num_unanswered:
            as_given.log_counts(max_length)
            return as_given
        log.info(
            f"{num_unanswered:,} prompts have no answer, so the target's own are used. "
            f"Columns: {'; '.join(as_given.layouts)}."
        )
        if as_given.folder not in earlier_stores:  # this call made it, and nothing will read it
            shutil.rmtree(as_given.folder)
    answers = _find_or_write_answers(config, source, files, max_length, folder)
    prepared = prepare([answers], Tokeniser(chat, Columns(), max_length), folder.documents)
    if as_given is not None:
        prepared = replace(prepared, ledger=as_given.ledger)  # it has the lines of the user's own files
    prepared.log_counts(max_length)
    return prepared


def _find_or_write_answers(
    config: TrainConfig, source: Source, files: list[Path], max_length: int, folder: RunFolder
) -> Path:
    """The run's answers/DIGEST.jsonl. It takes that name only when it is whole, and is never added to after that."""
    shared_options = {option.name: getattr(config, option.name) for option in fields(AnswerOptions)}
    settings = RegenerateConfig(
        **shared_options, out=config.out, target_precision=config.target_precision, timeout=config.timeout
    )
    task = Task(settings, source, files, max_length, keeps_answers=not config.regenerate)
    path = _answers_path(task, folder)
    if path.exists():
        return path
    if folder.has_results():
        raise InputError(
            f"Cannot resume the run in {folder.path}: it has no answers for this --data with these options. "
            f"Repeat it with --config {folder.config}, or start a new one with another --out."
        )
    result = task.write(unfinished(path), folder.logs)
    for reason, count in result.dropped.items():
        if config.regenerate or reason in task.backend_faults:  # the ledger of the user's own files reports the rest
            cause = reason.replace(FAILED, "the server kept failing")  # a run never asks again
            log.warning(f"Dropped {count:,} records: {cause}. The first is {result.dropped_at[reason][0]}.")
    if result.cut:
        log.info(f"{result.cut:,} of {result.kept:,} answers were cut at --max-new-tokens or --max-length.")
    return unfinished(path).rename(path)


def _answers_path(task: Task, folder: RunFolder) -> Path:
    """The path of the task's finished file if there is one, or else of a half-written one, or else of a new one."""
    candidates = [folder.path / "answers" / f"{digest}.jsonl" for digest in task.resumable_digests]
    for path in candidates:
        if path.exists():
            return path
    for path in candidates:
        if unfinished(path).exists():
            return path
    return candidates[0]
