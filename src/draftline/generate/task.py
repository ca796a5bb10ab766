"""Read the records, have those answered that the file of answers still lacks, and account for every one."""

import hashlib
import json
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from draftline.config import RegenerateConfig, longest_answer
from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.faults import Unusable
from draftline.data.read.inputs import digest_files
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.ledger import RecordLedger, screen
from draftline.data.read.records import read_records
from draftline.errors import RunError
from draftline.generate.dialogue import Dialogue, Limits
from draftline.generate.local import answer_locally
from draftline.generate.output import AnswerFile, open_answers
from draftline.generate.server import FAILED, answer_remotely
from draftline.system.hardware import pick_device
from draftline.system.progress import advance, log
from draftline.target.fingerprint import format_1_fingerprint
from draftline.target.source import Source

_TASK = "Answering"


@dataclass(frozen=True)
class Regeneration:
    """The counts are for the whole file, however many runs wrote it."""

    out: Path
    records: int
    kept: int
    dropped: dict[str, int]  # reason to count; with `kept`, they add up to `records`
    dropped_at: dict[str, list[str]]  # reason to the files and lines of its first hundred records
    cut: int  # kept records whose last answer ran into the length limit
    without_token_ids: int  # kept records whose last answer came as text only


class Task:
    """With `keeps_answers`, records that need no answer are copied, and only the others go to the target."""

    def __init__(
        self,
        config: RegenerateConfig,
        source: Source,
        files: list[Path],
        max_length: int | None = None,
        *,
        keeps_answers: bool = False,
    ) -> None:
        self.config, self.source, self.files, self.keeps_answers = config, source, files, keeps_answers
        self.chat = source.chat.with_options(config.template_variables())
        self.columns = Columns(config.prompt_column, config.answer_column, ignores_answers=not keeps_answers)
        on_cpu = not config.server and pick_device(config.device).type == "cpu"
        self.limits = Limits(
            longest_answer(config, on_cpu),
            max_length or getattr(source.text, "max_position_embeddings", None) or 1 << 20,
        )
        screen(files, self.columns, self._start, is_lenient=False)
        # A server's weights cannot be seen, so there the target's name has to do.
        target = source.folder.resolve().name if config.server else format_1_fingerprint(source)
        settings = config.max_new_tokens, max_length, config.temperature, config.seed, keeps_answers
        job = [target, self.chat.digest(), digest_files(files), astuple(self.columns), settings]
        self.digest = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]

    def write(self, out: Path) -> Regeneration:
        ledger = RecordLedger(self.files)
        total = sum(1 for path in self.files for _ in read_records(path, self.columns))
        with open_answers(out, self.digest) as output:
            if output.offsets:
                log.info(f"{out} already has {len(output.offsets):,} of {total:,} records.")
            advance(_TASK, len(output.offsets), total)
            with closing(self._answer(self._missing(output, ledger))) as finished:
                for dialogue in finished:
                    if dialogue.fault:
                        ledger.drop(dialogue.file, dialogue.line, dialogue.fault)
                    else:
                        output.add(dialogue.number, dialogue.result().to_record())
                        ledger.keep(dialogue.file)
                    if ledger.records < total:
                        advance(_TASK, max(ledger.records, len(output.offsets)), total)
            output.finish()
        if ledger.dropped[FAILED] > ledger.kept:
            raise RunError(f"Most records have no answer. {ledger.describe_dropped()}.")
        ledger.close()
        advance(_TASK, total, total)
        dropped = dict(ledger.dropped.most_common())
        return Regeneration(
            out, total, ledger.kept, dropped, ledger.dropped_at(), output.num_cut, output.num_without_ids
        )

    def _answer(self, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        if self.config.server:
            return answer_remotely(dialogues, self.config, self.chat, self.limits)
        return answer_locally(dialogues, self.config, self.source, self.chat, self.limits)

    def _missing(self, output: AnswerFile, ledger: RecordLedger) -> Iterator[Dialogue]:
        """The dialogues still to be answered. Every other record is settled on the way."""
        numbers = count()
        for file, path in enumerate(self.files):
            for (line, value), number in zip(read_records(path, self.columns), numbers, strict=False):
                try:
                    content = None if number in output.offsets else self._start(value, number, file, line)
                except Unusable as fault:
                    ledger.drop(file, line, fault)
                    continue
                if isinstance(content, Dialogue):
                    yield content
                    continue
                if content:
                    output.add(number, content.to_record())
                ledger.keep(file)

    def _start(self, value: Any, number: int = 0, file: int = 0, line: int = 0) -> Dialogue | Conversation | Document:
        content, _ = recognise(value, self.columns)
        if self.keeps_answers and (isinstance(content, Document) or not content.is_unanswered()):
            return content
        if isinstance(content, Document):
            raise Unusable("token ids, where a prompt is needed")
        # The row carries the options that it was answered under, so it is trained under them too.
        dialogue = Dialogue(number, file, line, replace(content, options=self.chat.options | content.options))
        dialogue.advance(self.chat, self.limits)
        return dialogue
