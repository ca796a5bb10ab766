"""Tokenise the user's files once, on all cores, into a store of documents."""

import hashlib
import json
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from draftline.data import cache, store
from draftline.data.read.inputs import digest_files
from draftline.data.read.layouts import Columns
from draftline.data.read.ledger import RecordLedger, screen
from draftline.data.read.records import read_records
from draftline.data.tokenise import Chunk, Outcome, Tokeniser
from draftline.errors import InputError
from draftline.system.files import new_folder
from draftline.system.hardware import count_cores
from draftline.system.progress import advance, log
from draftline.system.workers import map_in_workers

# Raise this with any change that gives other documents for the same files, or cached stores will hide it.
_RULES_VERSION = 2
_TASK = "Tokenising"
_CHUNK_RECORDS = 500
_CHUNK_CHARACTERS = 1 << 20
_CHUNKS_WITHOUT_WORKERS = 4  # starting a worker takes about as long as these
_MOST_LAYOUTS = 20
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}


@dataclass
class Prepared:
    folder: Path
    digest: str  # of the documents
    ledger: RecordLedger
    # `tokens`, `supervised_tokens`, and the kept records that are `cut`, `unanswered` or have `lost_reasoning`
    totals: Counter[str]
    layouts: Counter[str]  # kept records, by the columns that they were read from

    def counts(self) -> dict[str, Any]:
        totals = {name: self.totals[name] for name in ("cut", "tokens", "supervised_tokens")}
        return {
            "records": self.ledger.records,
            "kept": self.ledger.kept,
            "dropped": dict(self.ledger.dropped),
            **totals,
        }

    def log_counts(self, max_length: int) -> None:
        ledger, totals = self.ledger, self.totals
        log.info(
            f"Data: {ledger.kept:,} of {ledger.records:,} records, {totals['tokens']:,} tokens, "
            f"{totals['supervised_tokens']:,} supervised."
        )
        if totals["cut"]:
            log.warning(f"{totals['cut']:,} records were cut at --max-length {max_length}.")
        if totals["lost_reasoning"]:
            log.warning(f"{totals['lost_reasoning']:,} records have reasoning that the chat template leaves out.")
        if ledger.dropped:
            log.warning(f"Dropped records. {ledger.describe_dropped()}.")


def prepare(files: Sequence[Path], tokeniser: Tokeniser, parent: Path, *, is_lenient: bool = False) -> Prepared:
    """The store of `files`, a folder within `parent`. It is made unless it is there or in the user's cache."""
    settings = [store.FORMAT_VERSION, _RULES_VERSION, tokeniser.max_length, astuple(tokeniser.columns)]
    key = json.dumps([settings, tokeniser.chat.digest(), digest_files(files), _stand_ins(files)])
    folder = parent / hashlib.sha256(key.encode()).hexdigest()[:24]
    if store.read_index(folder) is None:
        cache.restore(folder)
    if store.read_index(folder) is None:
        screen(files, tokeniser.columns, tokeniser.tokenise, is_lenient)
        _write_store(folder, tokeniser, RecordLedger(files, is_lenient))
    index = store.read_index(folder)
    assert index is not None
    ledger = RecordLedger.from_json(index["ledger"], files, is_lenient)
    ledger.close()  # a store that `inspect` made may hold what `train` refuses
    return Prepared(folder, index["content"], ledger, Counter(index["totals"]), Counter(index["layouts"]))


def _stand_ins(files: Sequence[Path]) -> list[str]:
    """The source of each file's records that name none."""
    return [path.name for path in files] if len(files) > 1 else [""]


def _write_store(folder: Path, tokeniser: Tokeniser, ledger: RecordLedger) -> None:
    totals: Counter[str] = Counter()
    layouts: Counter[str] = Counter()
    sources, stand_ins = store.Sources(), _stand_ins(ledger.files)

    def count(outcomes: Iterator[Outcome]) -> Iterator[store.Piece]:
        for outcome in outcomes:
            for line, fault in outcome.faults:
                if fault:
                    ledger.drop(outcome.file, line, fault)
                else:
                    ledger.keep(outcome.file)
            totals.update(outcome.totals)
            for layout, number in outcome.layouts.items():
                layouts[layout if layout in layouts or len(layouts) < _MOST_LAYOUTS else "others"] += number
            sources.extend(name or stand_ins[outcome.file] for name in outcome.sources)
            advance(_TASK, ledger.records, None)
            assert outcome.piece is not None
            yield outcome.piece

    try:
        with new_folder(folder) as draft, closing(_tokenise_all(ledger.files, tokeniser)) as outcomes:
            content = store.write_arrays(draft, count(outcomes))
            ledger.close()
            store.write_index(draft, sources, content=content, ledger=ledger.to_json(), totals=totals, layouts=layouts)
    except OSError as error:
        raise InputError(f"Cannot write documents to {folder.parent}: {error.strerror}. Make room there.") from error
    advance(_TASK, ledger.records, ledger.records)
    cache.keep(folder, ledger.records)


def _tokenise_all(files: Sequence[Path], tokeniser: Tokeniser) -> Generator[Outcome, None, None]:
    chunks, num_cores = _chunks(files, tokeniser.columns), count_cores()
    yield from map(tokeniser, islice(chunks, _CHUNKS_WITHOUT_WORKERS if num_cores > 1 else None))
    yield from map_in_workers(tokeniser, chunks, [_ONE_THREAD] * num_cores)


def _chunks(files: Sequence[Path], columns: Columns) -> Iterator[Chunk]:
    for file, path in enumerate(files):
        records, size = [], 0
        for record in read_records(path, columns):
            records.append(record)
            size += len(record.value if isinstance(record.value, str) else str(record.value))
            if len(records) == _CHUNK_RECORDS or size > _CHUNK_CHARACTERS:
                yield Chunk(file, records)
                records, size = [], 0
        if records:
            yield Chunk(file, records)
