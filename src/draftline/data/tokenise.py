"""From records to documents: the work that `prepare` shares out. Workers import this, so it must not import PyTorch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from draftline.data import store
from draftline.data.chat.tokens import Chat, Tokenised
from draftline.data.read.conversations import Document
from draftline.data.read.faults import Unusable
from draftline.data.read.layouts import Columns, recognise
from draftline.data.read.records import Record


class Chunk(NamedTuple):
    file: int
    records: list[Record]


@dataclass
class Outcome:
    file: int
    faults: list[tuple[int, Unusable | None]] = field(default_factory=list)  # for each record, with its line
    totals: Counter[str] = field(default_factory=Counter)
    layouts: Counter[str] = field(default_factory=Counter)
    sources: list[str | None] = field(default_factory=list)  # for each kept record
    piece: store.Piece | None = None


@dataclass(frozen=True)
class Tokeniser:
    """All that decides a record's documents."""

    chat: Chat
    columns: Columns
    max_length: int

    def tokenise(self, value: Any) -> tuple[Tokenised, str, str | None]:
        """A record's documents, layout and source. A prompt without an answer gives one with nothing supervised."""
        content, layout = recognise(value, self.columns)
        limit = self.max_length
        if isinstance(content, Document):
            if not all(0 <= token < self.chat.vocabulary_size for token in content.tokens):
                raise Unusable("token ids outside the target's vocabulary")
            cut = Document(content.tokens[:limit], content.supervised[:limit])
            result = Tokenised([cut] if any(cut.supervised) else [], any(content.supervised[limit:]))
        elif content.is_unanswered():
            prompt = self.chat.prompt_tokens(content)
            result = (
                Tokenised([Document(prompt, [False] * len(prompt))]) if len(prompt) < limit else Tokenised([], True)
            )
        else:
            result = self.chat.tokenise(content, limit)
        if not result.documents:
            raise Unusable(f"no answer within --max-length {limit}" if result.is_cut else "nothing to supervise")
        return result, layout, None if isinstance(content, Document) else content.source

    def __call__(self, chunk: Chunk) -> Outcome:
        outcome, kept = Outcome(chunk.file), []
        for line, value in chunk.records:
            try:
                result, layout, source = self.tokenise(value)
            except Unusable as fault:
                outcome.faults.append((line, fault))
                continue
            kept.append(result.documents)
            outcome.faults.append((line, None))
            outcome.sources.append(source)
            outcome.layouts[layout] += 1
            outcome.totals["cut"] += result.is_cut
            outcome.totals["lost_reasoning"] += result.lost_reasoning
            outcome.totals["unanswered"] += not any(result.documents[0].supervised)
        outcome.piece = store.to_piece(kept)
        outcome.totals.update(tokens=len(outcome.piece.tokens), supervised_tokens=int(outcome.piece.supervised.sum()))
        return outcome
