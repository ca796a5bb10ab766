"""Tokenise the user's files once, on all cores, into a store of documents."""

from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from draftline.data import cache, store
from draftline.data.chunks import Chunk, read_chunks, share_out
from draftline.data.groups import count_duplicates
from draftline.data.naming import StoreNames, default_sources, name_store
from draftline.data.read.batches import DataReader
from draftline.data.read.ledger import RecordLedger, screen
from draftline.data.repeats import Repeat, find_repeats
from draftline.data.split import split_by_record
from draftline.data.tokenise import NO_ANCHOR, Job, Outcome, Tokeniser
from draftline.errors import InputError
from draftline.system.files import new_folder
from draftline.system.hardware import count_cores
from draftline.system.progress import advance, log

_TASK = "Tokenising"
_CHUNK_RECORDS = 500
_CHUNKS_WITHOUT_WORKERS = 4  # starting a worker takes about as long as these
_MAX_LAYOUTS = 20
_MAX_UNUSED_FIELDS = 100
_MAX_FIELD_NAME_CHARACTERS = 100


@dataclass
class Prepared:
    """A verified store, and the account of the records that went into it."""

    folder: Path
    digest: str  # of the documents
    ledger: RecordLedger
    # `tokens`, `supervised_tokens`, and the kept records that are `cut`, `unanswered`, `duplicates` of an earlier one
    # or have `lost_reasoning`
    totals: Counter[str]
    layouts: Counter[str]  # kept records, by the columns that they were read from
    unused_fields: Counter[str] = field(default_factory=Counter)  # kept records, by each field that was not used

    def counts(self) -> dict[str, Any]:
        """The counts that a run records."""
        return {
            "records": self.ledger.records,
            "kept": self.ledger.kept,
            "dropped": dict(self.ledger.dropped),
            "cut": self.totals["cut"],
            "tokens": self.totals["tokens"],
            "supervised_tokens": self.totals["supervised_tokens"],
            "duplicates": self.totals["duplicates"],
        }

    def log_counts(self, max_length: int) -> None:
        """Tell the user how much data there is, and warn of what was lost."""
        ledger = self.ledger
        totals = self.totals
        log.info(
            f"Data: {ledger.kept:,} of {ledger.records:,} records, {totals['tokens']:,} tokens, "
            f"{totals['supervised_tokens']:,} supervised."
        )
        if totals["duplicates"]:
            log.info(f"{totals['duplicates']:,} records are duplicates of earlier ones.")
        if totals["cut"]:
            log.warning(f"{totals['cut']:,} records were cut at --max-length {max_length}.")
        if totals["lost_reasoning"]:
            log.warning(f"{totals['lost_reasoning']:,} records have reasoning that the chat template leaves out.")
        if ledger.dropped:
            log.warning(f"Dropped records. {ledger.describe_dropped()}.")


def prepare(files: Sequence[Path], tokeniser: Tokeniser, parent: Path, *, is_lenient: bool = False) -> Prepared:
    """The store of `files`, a folder within `parent`. It is made unless a sound one is there or in the user's cache.

    `is_lenient` accepts data that could not be trained on, so that it can be looked at.
    """
    names = name_store(files, tokeniser)
    prepared = _reuse_store(parent, names, files, is_lenient)
    if prepared is None:
        folder = parent / names.current
        index = cache.restore(folder)
        if index is None:
            reader = DataReader(files, tokeniser.columns)
            screen(files, tokeniser.columns, tokeniser.tokenise, is_lenient, reader)
            index = _write_store(folder, reader, tokeniser, RecordLedger(files, is_lenient))
        prepared = _from_index(folder, index, files, is_lenient)
    _check_usable(prepared.ledger)  # a store that `inspect` made may hold what `train` refuses
    return prepared


def _reuse_store(parent: Path, names: StoreNames, files: Sequence[Path], is_lenient: bool) -> Prepared | None:
    """A sound store that is already in `parent`, if there is one.

    One made under earlier rules comes first, because a stopped run must resume on the documents that it began with.
    """
    warnings = []
    for name in (*names.earlier, names.current):
        folder = parent / name
        if not folder.exists():
            continue
        try:
            prepared = _from_index(folder, store.verify(folder), files, is_lenient)
        except store.DamagedStore as damage:
            warnings.append(f"The documents in {folder} are damaged ({damage}), so they are made again.")
            continue
        if name == names.current:
            return prepared
        documents = store.Documents(folder)
        if documents.has_anchor(split_by_record(documents).training):  # earlier rules let data without any through
            prepared.totals["duplicates"] = count_duplicates(documents)
            return prepared
    for warning in warnings:
        log.warning(warning)
    return None


def _from_index(folder: Path, index: dict[str, Any], files: Sequence[Path], is_lenient: bool) -> Prepared:
    try:
        ledger = RecordLedger.from_json(index["ledger"], files, is_lenient)
        ledger.describe_dropped()  # the first release's index has no checksum, so only use shows its damage
        totals = Counter(index["totals"])
        unused_fields = Counter[str](index.get("unused_fields", {}))  # earlier rules did not note them
        return Prepared(folder, index["content"], ledger, totals, Counter(index["layouts"]), unused_fields)
    except (LookupError, TypeError, ValueError) as error:
        raise store.DamagedStore("the account of its records cannot be read") from error


def _check_usable(ledger: RecordLedger) -> None:
    """Refuse data that is mostly bad, or that leaves nothing to train on."""
    if ledger.dropped[NO_ANCHOR] and not ledger.kept and not ledger.is_lenient:
        raise InputError(
            f"There is nothing to draft in {', '.join(map(str, ledger.files[:3]))}: a drafter learns the tokens that "
            f"follow an answer's first. Dropped records. {ledger.describe_dropped()}. Give longer answers, or raise "
            "--max-length or --max-new-tokens if that cut them. A loss mask must have two supervised tokens in a row."
        )
    ledger.close()


class _Tally:
    """What the index will say of the records, gathered while their documents are written."""

    def __init__(self, ledger: RecordLedger) -> None:
        self.ledger = ledger
        self.totals: Counter[str] = Counter()
        self.layouts: Counter[str] = Counter()
        self.unused_fields: Counter[str] = Counter()
        self.sources = store.Sources()
        self._default_sources = default_sources(ledger.files)

    def count(self, outcome: Outcome) -> store.Piece:
        """Account for a chunk, and pass its documents on."""
        for line, fault in outcome.verdicts:
            if fault is None:
                self.ledger.keep(outcome.file)
            else:
                self.ledger.drop(outcome.file, line, fault)
        self.totals.update(outcome.totals)
        for layout, count in outcome.layouts.items():
            if layout not in self.layouts and len(self.layouts) >= _MAX_LAYOUTS:
                layout = "others"
            self.layouts[layout] += count
        for name, count in outcome.unused_fields.items():
            name = name[:_MAX_FIELD_NAME_CHARACTERS].encode(errors="replace").decode()
            if name in self.unused_fields or len(self.unused_fields) < _MAX_UNUSED_FIELDS:
                self.unused_fields[name] += count
        for source in outcome.sources:
            self.sources.append(source or self._default_sources[outcome.file])
        advance(_TASK, self.ledger.records, None)
        return outcome.piece


def _write_store(folder: Path, reader: DataReader, tokeniser: Tokeniser, ledger: RecordLedger) -> dict[str, Any]:
    """Tokenise the ledger's files into a new store, offer that to the cache, and return its index."""
    tally = _Tally(ledger)
    try:
        with new_folder(folder) as draft, closing(_tokenise_all(reader, tokeniser)) as outcomes:
            content = store.write_arrays(draft, map(tally.count, outcomes))
            _check_usable(ledger)
            if ledger.kept:
                tally.totals["duplicates"] = count_duplicates(store.Documents(draft))
            index = {"content": content, "ledger": ledger.to_json(), "totals": tally.totals, "layouts": tally.layouts}
            index["unused_fields"] = tally.unused_fields
            store.write_index(draft, tally.sources, **index)
    except OSError as error:
        raise InputError(f"Cannot write documents to {folder.parent}: {error.strerror}. Make room there.") from error
    advance(_TASK, ledger.records, ledger.records)
    cache.keep(folder, ledger.records)
    return index


def _tokenise_all(reader: DataReader, tokeniser: Tokeniser) -> Generator[Outcome, None, None]:
    """Each chunk's outcome, in order. A first, much quicker pass finds the history that a log repeats."""
    repeats = find_repeats(reader, tokeniser.columns, count_cores())
    jobs = (_make_job(chunk, repeats) for chunk in read_chunks(reader, _CHUNK_RECORDS))
    yield from share_out(tokeniser, jobs, count_cores(), _CHUNKS_WITHOUT_WORKERS)


def _make_job(chunk: Chunk, repeats: dict[int, Repeat]) -> Job:
    numbers = range(chunk.first_number, chunk.first_number + len(chunk.records))
    return Job(chunk, {number: repeats[number] for number in numbers if number in repeats})
