"""A job of answering: read the records, have those answered that the file still lacks, and account for every one."""

import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from draftline.config import RegenerateConfig, longest_answer
from draftline.data.read.batches import DataReader
from draftline.data.read.conversations import Conversation, Document, Form
from draftline.data.read.faults import Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.ledger import RecordLedger, screen
from draftline.data.repeats import Repeat, find_repeats, without_repeat
from draftline.errors import InputError, RunError, Stopped
from draftline.generate.backend import choose_backend
from draftline.generate.dialogue import FAILED, Assignment, Dialogue, Limits
from draftline.generate.digest import JobDigests
from draftline.generate.output import AnswerFile, open_answers
from draftline.system.hardware import count_cores
from draftline.system.progress import advance, log
from draftline.target.source import Source

_PROGRESS_LABEL = "Answering"
_NO_LENGTH_LIMIT = 1 << 20
_UNANSWERED_BEFORE_JUDGING = 1000  # records; with fewer, the job is judged only at its end
_MAX_PLACES = 100  # reported for each reason


@dataclass(frozen=True)
class Regeneration:
    """What `regenerate` wrote. The counts are for the whole file, however many runs wrote it."""

    out: Path
    records: int
    kept: int
    dropped: dict[str, int]  # reason to count; with `kept`, they add up to `records`
    dropped_at: dict[str, list[str]]  # reason to the files and lines of its first hundred records
    cut: int  # kept records whose last answer ran into the length limit
    without_token_ids: int  # kept records whose last answer came as text only


class _Record(NamedTuple):
    value: Any
    number: int = 0  # over all files
    file: int = 0
    line: int = 0


class _Tally:
    """The records that get no row, in two ledgers.

    Faults of the data are judged file by file, in the data's order. Faults of the backend are judged against all
    the answers in the file, so that the verdict does not depend on where a job was interrupted.
    """

    def __init__(self, files: list[Path]) -> None:
        self.data = RecordLedger(files)
        self.unanswered = RecordLedger(files, is_lenient=True)

    def num_dropped(self) -> int:
        return self.data.dropped.total() + self.unanswered.dropped.total()

    def dropped(self) -> dict[str, int]:
        counts = self.data.dropped + self.unanswered.dropped
        return dict(counts.most_common())

    def dropped_at(self) -> dict[str, list[str]]:
        places = self.data.dropped_at()
        for reason, more in self.unanswered.dropped_at().items():
            merged = places.get(reason, []) + more
            places[reason] = merged[:_MAX_PLACES]
        return places

    def check_most_are_answered(self, num_rows: int) -> None:
        """Raise if the backend has left more records unanswered than the file has rows."""
        dropped = self.unanswered.dropped
        if dropped.total() <= num_rows:
            return
        causes = self.unanswered.describe_dropped()
        if dropped[FAILED] > num_rows:
            raise RunError(f"Most records have no answer. {causes}.")
        raise InputError(
            f"{dropped.total():,} records cannot be used, and only {num_rows:,} have an answer. {causes}. "
            "Change the server's settings and repeat the command, or leave those records out and choose another --out."
        )


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Have SIGTERM unwind the block as Ctrl-C does, so that engines are gone before this process is."""

    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield  # the signal is the calling program's
        return
    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Task:
    """One job: the data in `files`, with the target's answers.

    With `keeps_answers`, records that need no answer are copied, and only the others go to the target.
    """

    def __init__(
        self,
        config: RegenerateConfig,
        source: Source,
        files: list[Path],
        max_length: int | None = None,
        *,
        keeps_answers: bool = False,
    ) -> None:
        self.files = files
        self.keeps_answers = keeps_answers
        self.backend_faults: set[str] = set()  # the reasons for which `write`'s backend left records unanswered
        self.chat = source.chat.with_options(config.template_variables())
        self.columns = Columns(config.prompt_column, config.answer_column, ignores_answers=not keeps_answers)
        self.backend = choose_backend(config, source, self.chat)
        max_positions = getattr(source.text, "max_position_embeddings", None)
        self.limits = Limits(
            max_new_tokens=longest_answer(config, self.backend.runs_on_cpu),
            max_length=max_length or max_positions or _NO_LENGTH_LIMIT,
        )
        self._asks_by_messages = config.server is not None
        self._reader = DataReader(files, self.columns)
        screen(files, self.columns, lambda value: self._read(_Record(value)), is_lenient=False, reader=self._reader)

        digests = JobDigests(
            config,
            source,
            self.chat,
            files,
            max_length,
            keeps_answers=keeps_answers,
            reads_weights=self.backend.reads_weights,
        )
        self.digest = digests.current(self.limits.max_new_tokens)
        # Without --max-new-tokens, the same command has another limit on the other kind of device.
        self._other_limit = longest_answer(config, not self.backend.runs_on_cpu)
        self._other_limit_digest = digests.current(self._other_limit)
        # Every digest under which this command may have begun a file, the likeliest first.
        self.resumable_digests = [self.digest, self._other_limit_digest, digests.format_1()]

    @cached_property
    def repeats(self) -> dict[int, Repeat]:
        """What each record of a log leaves to others, by its number. Finding out takes a pass over the data."""
        return find_repeats(self._reader, self.columns, count_cores())

    def write(self, out: Path, log_folder: Path | None = None) -> Regeneration:
        """Add the rows that `out` lacks, and put them all in order. Engines log to `log_folder`, or beside `out`."""
        return write_together({out: self}, log_folder)[out]

    def keep_earlier_limit(self, output: AnswerFile) -> None:
        """Have a file that was begun under the other device's default length go on under that one."""
        if self._other_limit_digest == self.digest or self._other_limit_digest not in output.jobs_found:
            return
        log.warning(
            f"{output.path} was begun with --max-new-tokens {self._other_limit}, and keeps that limit. "
            f"For this device's default of {self.limits.max_new_tokens}, choose another --out."
        )
        self.limits = replace(self.limits, max_new_tokens=self._other_limit)
        self.digest = self._other_limit_digest
        output.job = self.digest

    def missing(self, output: AnswerFile, ledger: RecordLedger) -> Iterator[Dialogue]:
        """The dialogues still to be answered. Every other record is copied or dropped on the way."""
        for record in self.records():
            if record.number in output.offsets:
                ledger.keep(record.file)
                continue
            try:
                content = self._read(record, self.repeats.get(record.number))
            except Unusable as fault:
                ledger.drop(record.file, record.line, fault)
                continue
            ledger.keep(record.file)
            if isinstance(content, Dialogue):
                yield content
            else:
                output.add(record.number, content.to_record())

    def records(self) -> Iterator[_Record]:
        number = 0
        for file in range(len(self.files)):
            for line, value in self._reader.read(file):
                yield _Record(value, number, file, line)
                number += 1

    def _read(self, record: _Record, repeat: Repeat | None = None) -> Dialogue | Conversation | Document:
        """A dialogue at its first prompt, or else what is to be copied as it is. Raises `Unusable`."""
        content, _ = recognise(record.value, self.columns)
        if isinstance(content, Conversation):
            content = without_repeat(content, repeat)
        content = self.chat.interpret(content)
        if isinstance(content, Document):
            if self.keeps_answers:
                return content
            raise Unusable("token ids, where a prompt is needed")
        if self.keeps_answers and not content.is_unanswered():
            self.chat.check_tools(content)  # its row will pass for the target's own
            return content
        if content.form is Form.TEMPLATED and self._asks_by_messages:
            raise Unusable("a templated prompt, which --server would template again (use --engine instead)")
        # The row carries the options that it was answered under, so it is trained under them too.
        conversation = replace(content, options=self.chat.options | content.options)
        dialogue = Dialogue(record.number, record.file, record.line, conversation)
        dialogue.advance(self.chat, self.limits)
        return dialogue


class _Writer:
    """A task with its file open."""

    def __init__(self, task: Task, output: AnswerFile) -> None:
        self.task = task
        self.output = output
        self.tally = _Tally(task.files)
        self.num_records = sum(1 for _ in task.records())
        if output.offsets:
            log.info(f"{output.path} already has {len(output.offsets):,} of {self.num_records:,} records.")
        task.keep_earlier_limit(output)

    @property
    def num_done(self) -> int:
        return len(self.output.offsets) + self.tally.num_dropped()

    def count_missing(self) -> int:
        """How many records may still need an answer."""
        repeated = {number for number, repeat in self.task.repeats.items() if repeat.is_whole}
        return self.num_records - len(repeated.union(self.output.offsets))

    def take(self, dialogue: Dialogue) -> None:
        """Write the row of a dialogue that the backend has finished, or count its fault."""
        if dialogue.fault is None:
            self.output.add(dialogue.number, dialogue.result().to_record(), dialogue.server_model)
            return
        self.tally.unanswered.drop(dialogue.file, dialogue.line, dialogue.fault)
        if self.tally.unanswered.records >= _UNANSWERED_BEFORE_JUDGING:
            self.tally.check_most_are_answered(len(self.output.offsets))

    def judge(self) -> Regeneration:
        """The account of a finished file. Raises if most of its records have no row."""
        tally = self.tally
        tally.check_most_are_answered(len(self.output.offsets))
        tally.data.close()
        self.task.backend_faults = set(tally.unanswered.dropped)
        return Regeneration(
            out=self.output.path,
            records=self.num_records,
            kept=self.num_records - tally.num_dropped(),
            dropped=tally.dropped(),
            dropped_at=tally.dropped_at(),
            cut=self.output.num_cut,
            without_token_ids=self.output.num_without_ids,
        )


def write_together(tasks: Mapping[Path, Task], log_folder: Path | None = None) -> dict[Path, Regeneration]:
    """Have each task write its file, with one start of the backend for all. They may differ only in their data."""
    first_path = next(iter(tasks))
    log_stem = first_path.with_name(f"{first_path.name}.vllm")
    if log_folder:
        log_stem = log_folder / "vllm"
    with _stopping_on_sigterm(), ExitStack() as files:
        writers = []
        for path, task in tasks.items():
            output = files.enter_context(open_answers(path, task.digest, task.resumable_digests))
            writers.append(_Writer(task, output))
        # A half-written file keeps the length limit and the server's model that it was begun with.
        for _, alike in groupby(writers, lambda writer: (writer.task.limits, writer.output.server_model)):
            _answer_missing(list(alike), log_stem)
        for writer in writers:
            writer.output.finish()
    results = {writer.output.path: writer.judge() for writer in writers}
    num_records = sum(writer.num_records for writer in writers)
    advance(_PROGRESS_LABEL, num_records, num_records)
    return results


def _answer_missing(writers: list[_Writer], log_stem: Path) -> None:
    """Have the first task's backend answer all records that have no row, and write each as it arrives."""
    num_records = sum(writer.num_records for writer in writers)
    num_done = sum(writer.num_done for writer in writers)
    advance(_PROGRESS_LABEL, num_done, num_records)

    # A backend may hand back copies, so a dialogue's `file` also says whose it is for as long as the backend has it.
    def missing() -> Iterator[Dialogue]:
        for index, writer in enumerate(writers):
            for dialogue in writer.task.missing(writer.output, writer.tally.data):
                dialogue.file = dialogue.file * len(writers) + index
                yield dialogue

    first = writers[0]
    num_missing = sum(writer.count_missing() for writer in writers)
    assignment = Assignment(first.task.limits, first.output.server_model, num_missing, log_stem)
    with closing(first.task.backend.answer(missing(), assignment)) as finished:
        for dialogue in finished:
            dialogue.file, index = divmod(dialogue.file, len(writers))
            writers[index].take(dialogue)
            num_done = sum(writer.num_done for writer in writers)
            if num_done < num_records:
                advance(_PROGRESS_LABEL, num_done, num_records)
