"""Tokenise the user's files once into a store of documents, and account for every record."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from draftline.data import store
from draftline.data.chat import Chat, Document
from draftline.data.conversations import Unusable, parse, read_lines
from draftline.errors import InputError
from draftline.files import new_folder
from draftline.progress import advance, log

_TASK = "Tokenising"
_RECORDS_BEFORE_JUDGING = 1000


@dataclass
class Counts:
    records: int = 0
    kept: int = 0
    cut: int = 0  # kept records that lost tokens to the length limit
    tokens: int = 0
    supervised_tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)  # reason to count
    first_dropped: dict[str, str] = field(default_factory=dict)  # reason to file and line

    def drop(self, reason: str, place: str) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self.first_dropped.setdefault(reason, place)

    def reasons(self) -> str:
        return "; ".join(f"{why}: {n:,} (first at {self.first_dropped[why]})" for why, n in self.dropped.items())


def prepare(paths: Sequence[str], chat: Chat, max_length: int, cache: Path) -> tuple[Path, str]:
    """The store of `paths` within the folder `cache`, made unless it is there, and a digest of its documents."""
    folder = cache / _digest_inputs(paths, chat, max_length)[:16]
    index = store.read_index(folder)
    if index is None:
        counts = Counts()
        with new_folder(folder) as draft:
            content = store.write_arrays(draft, _tokenise(paths, chat, max_length, counts))
            store.write_index(draft, content=content, counts=asdict(counts))
    else:
        counts, content = Counts(**index["counts"]), index["content"]
    log.info(
        f"Data: {counts.kept:,} of {counts.records:,} records, {counts.tokens:,} tokens, "
        f"{counts.supervised_tokens:,} supervised."
    )
    if counts.cut:
        log.warning(f"{counts.cut:,} records were cut at --max-length {max_length}.")
    if counts.dropped:
        log.warning(f"Dropped records. {counts.reasons()}")
    return folder, content


def _digest_inputs(paths: Sequence[str], chat: Chat, max_length: int) -> str:
    tokenizer = chat.tokenizer
    parts = [max_length, sorted(chat.stop_tokens), tokenizer.chat_template, sorted(tokenizer.get_vocab().items())]
    for path in paths:
        with Path(path).open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _tokenise(paths: Sequence[str], chat: Chat, max_length: int, counts: Counts) -> Iterator[tuple[int, Document]]:
    for path in paths:
        for place, line in read_lines(path):
            counts.records += 1
            try:
                whole = chat.documents(parse(line))
                documents = _cut(whole, max_length)
            except Unusable as reason:
                counts.drop(str(reason), place)
            else:
                counts.kept += 1
                counts.cut += any(len(document.tokens) > max_length for document in whole)
                for document in documents:
                    counts.tokens += len(document.tokens)
                    counts.supervised_tokens += sum(document.supervised)
                    yield counts.kept - 1, document
            if counts.records % _RECORDS_BEFORE_JUDGING == 0:
                _refuse_if_mostly_bad(counts, paths)
                advance(_TASK, counts.records, None)
    _refuse_if_mostly_bad(counts, paths)
    advance(_TASK, counts.records, counts.records)


def _cut(documents: list[Document], max_length: int) -> list[Document]:
    cut = [Document(document.tokens[:max_length], document.supervised[:max_length]) for document in documents]
    kept = [document for document in cut if any(document.supervised)]
    if not kept:
        raise Unusable(f"no answer within --max-length {max_length}")
    return kept


def _refuse_if_mostly_bad(counts: Counts, paths: Sequence[str]) -> None:
    if counts.kept == 0 or 2 * counts.kept < counts.records:
        raise InputError(
            f"Only {counts.kept:,} of {counts.records:,} records in {', '.join(paths)} can be used. "
            f"{counts.reasons() or 'It is empty'}. Each line should read "
            '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.'
        )
