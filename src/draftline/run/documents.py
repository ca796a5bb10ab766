"""From `--data` and `--validation-data` to a run's store of documents, with the target's answers where wanted."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from draftline.config import AnswerOptions, RegenerateConfig, TrainConfig
from draftline.data.held_out import join_stores, split_as_given
from draftline.data.prepare import Prepared, prepare
from draftline.data.read.inputs import check_inputs, find_files, is_dataset
from draftline.data.read.layouts import Columns
from draftline.data.read.ledger import RecordLedger
from draftline.data.sample import Selection, select_records
from draftline.data.store import Documents
from draftline.data.tokenise import NO_ANCHOR, Tokeniser
from draftline.engine.client import base_url
from draftline.errors import InputError
from draftline.generate.dialogue import FAILED
from draftline.generate.task import Regeneration, Task, write_together
from draftline.run.folder import RunFolder
from draftline.run.identity import find_identity
from draftline.system.files import unfinished
from draftline.system.progress import log
from draftline.target.source import Source

# Is called before any answer is written, with the data as given if that has been tokenised.
Announce = Callable[[Prepared | None], None]


@dataclass(frozen=True)
class RunData:
    """A run's stores of documents."""

    data: Prepared
    validation: Prepared | None  # of --validation-data
    folder: Path  # the store that the ranks read: that of `data`, followed by any of `validation`
    num_left_out: int = 0  # records of `data` whose conversations are in `validation`

    @property
    def first_held_out_record(self) -> int:
        """Where --validation-data begins in `folder`."""
        return Documents(self.data.folder).num_records

    def stores(self) -> set[Path]:
        if self.validation is None:
            return {self.folder}
        return {self.folder, self.data.folder, self.validation.folder}

    def counts(self) -> dict[str, Any]:
        """The counts that a run records."""
        if self.validation is None:
            return self.data.counts()
        return self.data.counts() | {"validation": self.validation.counts(), "left_out": self.num_left_out}


@dataclass
class _Input:
    """One flag's records, on their way to a store."""

    flag: str
    selection: Selection
    as_given: Prepared | None = None  # None under --regenerate
    answers: Path | None = None  # None if no answer is wanted
    began_on_answers: bool = False  # a stopped run has trained on the target's, whatever the records have

    def needs_answers(self) -> bool:
        return self.as_given is None or self.began_on_answers or self.as_given.totals["unanswered"] > 0


def check_data(config: TrainConfig) -> None:
    """Refuse what can be refused before anything is fetched or written."""
    if config.server:
        base_url(config.server)  # refuses a bad URL
    _check_names("--data", config.data, config.out)
    _check_names("--validation-data", config.validation_data or (), config.out)
    if set(repeatable_names(config.data)) <= set(repeatable_names(config.validation_data or ())):
        raise _nothing_to_train_on()


def _check_names(flag: str, names: Sequence[str], out: str) -> None:
    check_inputs(names)
    for name in names:
        if Path(out).expanduser().resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise InputError(f"The run's own files would be read as part of {flag} {name}. Put --out somewhere else.")


def _nothing_to_train_on() -> InputError:
    return InputError(
        "Every conversation of --data is also in --validation-data, so nothing is left to train on. "
        "Give other conversations, or leave --validation-data out to have a share of --data held out."
    )


def repeatable_names(names: Sequence[str]) -> tuple[str, ...]:
    """Files and datasets as they can be named again from any working folder."""
    repeatable = []
    for name in names:
        if is_dataset(name):
            repeatable.append(name)
        else:
            repeatable.append(str(Path(name).expanduser().absolute()))
    return tuple(repeatable)


def gather_documents(
    config: TrainConfig, source: Source, max_length: int, folder: RunFolder, announce: Announce | None = None
) -> RunData:
    """Make or find the run's stores of documents, in `folder.documents`. Only one process may call this."""
    chat = source.chat.with_options(config.template_variables())
    columns = Columns(config.prompt_column, config.answer_column, ignores_answers=config.regenerate)
    validation = None
    if config.validation_data:
        validation = _Input("--validation-data", Selection(find_files(config.validation_data)))

    with select_records(find_files(config.data), columns, config.max_records, config.seed, folder.path) as selection:
        data = _Input("--data", selection)
        if not config.regenerate:
            tokeniser = Tokeniser(chat, columns, max_length)
            if validation:  # first, so that a fault in its few records does not wait for hours of work on the others
                _prepare_as_given(validation, tokeniser, folder, announce=None)
            _prepare_as_given(data, tokeniser, folder, announce)
        elif announce:
            announce(None)
        unanswered = [one for one in (data, validation) if one and one.needs_answers()]
        _find_or_write_answers(config, source, unanswered, max_length, folder)

    tokeniser = Tokeniser(chat, Columns(), max_length)
    prepared = _prepare_answered(data, tokeniser, folder)
    if validation is None:
        return RunData(prepared, None, prepared.folder)
    log.info("From --validation-data:")
    held_out = _prepare_answered(validation, tokeniser, folder)
    run_data = RunData(prepared, held_out, join_stores(prepared, held_out, folder.documents))
    num_left_out = _count_left_out(Documents(run_data.folder), run_data.first_held_out_record)
    return replace(run_data, num_left_out=num_left_out)


def _count_left_out(joined: Documents, first_held_out_record: int) -> int:
    """Count and report the records of --data that are not trained on because their conversations are held out."""
    training = split_as_given(joined, first_held_out_record).training
    if not joined.has_anchor(training):
        raise _nothing_to_train_on()
    num_left_out = first_held_out_record - len(np.unique(joined.records[training]))
    if num_left_out:
        log.warning(
            f"{num_left_out:,} records of --data are left out of training: "
            "their conversations are also in --validation-data."
        )
    return num_left_out


def _prepare_as_given(one: _Input, tokeniser: Tokeniser, folder: RunFolder, announce: Announce | None) -> None:
    """Tokenise the records as they are, which also shows whether any lacks an answer."""
    earlier_stores = set(folder.documents.glob("*"))
    as_given = prepare(one.selection.files, tokeniser, folder.documents)
    one.as_given = as_given
    one.began_on_answers = _began_on_answers(folder, as_given)
    if announce:
        announce(as_given)
    if not one.needs_answers():
        return
    if num_unanswered := as_given.totals["unanswered"]:
        log.info(
            f"{num_unanswered:,} prompts have no answer in {one.flag}, so the target's own are used. "
            f"Columns: {'; '.join(as_given.layouts)}."
        )
    if as_given.folder not in earlier_stores:  # this call made it, and nothing will read it
        shutil.rmtree(as_given.folder)


def _began_on_answers(folder: RunFolder, as_given: Prepared) -> bool:
    """Whether a stopped run has trained on the target's answers, because earlier rules missed those of its data."""
    earlier = find_identity(folder)
    if earlier is None or earlier.validation_data or not folder.has_results():
        return False
    return earlier.data != as_given.digest and any(folder.answers.glob("*.jsonl"))


def _prepare_answered(one: _Input, tokeniser: Tokeniser, folder: RunFolder) -> Prepared:
    """The store to train or validate on. Its counts are logged."""
    prepared = one.as_given
    if one.answers is not None:
        prepared = prepare([one.answers], tokeniser, folder.documents)
    assert prepared is not None
    if one.as_given is not None:
        num_too_short = prepared.ledger.dropped[NO_ANCHOR] - one.as_given.ledger.dropped[NO_ANCHOR]
        if num_too_short > 0:
            log.warning(f"Dropped {num_too_short:,} records that the target answered: {NO_ANCHOR}.")
        # This ledger has the lines of the user's own files.
        prepared = replace(prepared, ledger=one.selection.trace_ledger(one.as_given.ledger))
    prepared.log_counts(tokeniser.max_length)
    return prepared


def _find_or_write_answers(
    config: TrainConfig, source: Source, inputs: list[_Input], max_length: int, folder: RunFolder
) -> None:
    """Give each input its answers/DIGEST.jsonl. A file takes that name once it is whole, and never changes after."""
    shared_options = {option.name: getattr(config, option.name) for option in fields(AnswerOptions)}
    settings = RegenerateConfig(
        **shared_options, out=config.out, target_precision=config.target_precision, timeout=config.timeout
    )
    tasks = {}
    for one in inputs:
        task = Task(settings, source, one.selection.files, max_length, keeps_answers=not config.regenerate)
        one.answers = _answers_path(task, folder)
        if one.answers.exists():
            continue
        if folder.has_results():
            raise InputError(
                f"Cannot resume the run in {folder.path}: it has no answers for this {one.flag} with these options. "
                f"Repeat it with --config {folder.config}, or start a new one with another --out."
            )
        tasks[unfinished(one.answers)] = task
    if not tasks:
        return

    results = write_together(tasks, folder.logs)
    for one in inputs:
        assert one.answers is not None
        draft = unfinished(one.answers)
        if result := results.pop(draft, None):
            _report_answers(result, tasks[draft], one)
            draft.rename(one.answers)


def _report_answers(result: Regeneration, task: Task, one: _Input) -> None:
    if one.as_given is None:
        unread = one.selection.trace_ledger(RecordLedger(task.files))
        if unread.dropped:
            log.warning(f"Dropped records. {unread.describe_dropped()}.")
    for reason, count in result.dropped.items():
        if one.as_given is None or reason in task.backend_faults:  # the ledger of the records as given has the rest
            cause = reason.replace(FAILED, "the server kept failing")  # a run never asks again
            first = one.selection.trace_text(result.dropped_at[reason][0])
            log.warning(f"Dropped {count:,} records: {cause}. The first is {first}.")
    if result.cut:
        log.info(f"{result.cut:,} of {result.kept:,} answers were cut at --max-new-tokens or --max-length.")


def _answers_path(task: Task, folder: RunFolder) -> Path:
    """The path of the task's finished file if there is one, or else of a half-written one, or else of a new one."""
    candidates = [folder.answers / f"{digest}.jsonl" for digest in task.resumable_digests]
    for path in candidates:
        if path.exists():
            return path
    for path in candidates:
        if unfinished(path).exists():
            return path
    return candidates[0]
