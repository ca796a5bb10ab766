"""From records to documents: the work that `prepare` shares out. Workers import this, so it must not import PyTorch."""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from draftline.data import store
from draftline.data.chat.tokens import Chat, Tokenised
from draftline.data.chunks import Chunk
from draftline.data.read.conversations import Conversation, Document
from draftline.data.read.faults import Excused, Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.repeats import Repeat, without_repeat

NO_ANCHOR = "no answer has a second token to draft"


class Job(NamedTuple):
    """A chunk, with what its records repeat of others."""

    chunk: Chunk
    repeats: dict[int, Repeat]  # by the record's number


class TokenisedRecord(NamedTuple):
    """What became of a record that is kept."""

    tokenised: Tokenised
    layout: str  # the columns that it was read from
    source: str | None
    unused_fields: set[str]


class Verdict(NamedTuple):
    """Whether a record is kept."""

    line: int
    fault: Unusable | None  # why it is dropped, if it is


@dataclass
class Outcome:
    """What became of a chunk."""

    file: int
    verdicts: list[Verdict]  # for each record
    sources: list[str | None]  # for each kept record
    layouts: Counter[str]  # kept records, by the columns that they were read from
    unused_fields: Counter[str]  # kept records, by each field of theirs that was not used
    totals: Counter[str]  # as in `Prepared`
    piece: store.Piece


@dataclass(frozen=True)
class Tokeniser:
    """All that decides a record's documents."""

    chat: Chat
    columns: Columns
    max_length: int

    def __call__(self, job: Job) -> Outcome:
        """Tokenise a chunk's records, and account for each."""
        verdicts = []
        kept = []
        for number, (line, value) in enumerate(job.chunk.records, job.chunk.first_number):
            try:
                kept.append(self.tokenise(value, job.repeats.get(number)))
            except Unusable as fault:
                verdicts.append(Verdict(line, fault))
            else:
                verdicts.append(Verdict(line, None))

        results = [record.tokenised for record in kept]
        piece = store.to_piece([result.documents for result in results])
        totals = Counter(
            tokens=len(piece.tokens),
            supervised_tokens=int(piece.supervised.sum()),
            cut=sum(result.is_cut for result in results),
            lost_reasoning=sum(result.lost_reasoning for result in results),
            unanswered=sum(map(_is_unanswered, results)),
        )
        sources = [record.source for record in kept]
        layouts = Counter(record.layout for record in kept)
        unused_fields = Counter(name for record in kept for name in record.unused_fields)
        return Outcome(job.chunk.file, verdicts, sources, layouts, unused_fields, totals, piece)

    def tokenise(self, value: Any, repeat: Repeat | None = None) -> TokenisedRecord:
        """Tokenise one record, or raise `Unusable`. A prompt without an answer gives a document with no loss mask."""
        unused: set[str] = set()
        given, layout = recognise(value, self.columns, unused)
        if isinstance(given, Conversation):
            given = without_repeat(given, repeat)
        content = self.chat.interpret(given)

        if isinstance(content, Document):
            source = content.readable_copy.source if content.readable_copy else None
            record = TokenisedRecord(self._take_token_ids(content), layout, source, unused)
        else:
            if isinstance(given, Document):
                layout = "messages, since the token ids beside them are not the target's"
                unused.add("input_ids")
            record = TokenisedRecord(self._tokenise_conversation(content), layout, content.source, unused)
        self._check_trainable(record.tokenised)
        return record

    def _take_token_ids(self, document: Document) -> Tokenised:
        if not all(0 <= token < self.chat.vocabulary_size for token in document.tokens):
            raise Unusable("token ids outside the target's vocabulary")
        result = Tokenised(is_cut=any(document.supervised[self.max_length :]))
        start = Document(document.tokens[: self.max_length], document.supervised[: self.max_length])
        if any(start.supervised):
            result.documents.append(start)
        return result

    def _tokenise_conversation(self, conversation: Conversation) -> Tokenised:
        if not conversation.is_unanswered():
            return self.chat.tokenise(conversation, self.max_length)
        prompt = self.chat.prompt_tokens(conversation)
        if len(prompt) >= self.max_length:
            return Tokenised(is_cut=True)
        return Tokenised([Document(prompt, [False] * len(prompt))])

    def _check_trainable(self, result: Tokenised) -> None:
        """Raise `Unusable` for a record that could teach a drafter nothing."""
        if not result.documents:
            if result.is_cut:
                raise Unusable(f"no answer within --max-length {self.max_length}")
            raise Unusable("nothing to supervise")
        if any(map(_has_anchor, result.documents)):
            return
        if self.columns.ignores_answers or _is_unanswered(result):  # the target has yet to write the answers
            return
        if result.is_cut:
            raise Excused(NO_ANCHOR, f"cut by --max-length {self.max_length}")
        raise Excused(NO_ANCHOR)


def _is_unanswered(result: Tokenised) -> bool:
    return not any(result.documents[0].supervised)


def _has_anchor(document: Document) -> bool:
    """Whether two supervised tokens come in a row: an anchor, and a token to draft after it."""
    return (True, True) in pairwise(document.supervised)
