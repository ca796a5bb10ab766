"""`draftline inspect`: what `train` would make of the data, without loading any weights."""

import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from draftline.config import InspectConfig
from draftline.data.chat import Chat
from draftline.data.inputs import check_inputs, find_files
from draftline.data.layouts import Columns
from draftline.data.prepare import prepare
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from draftline.target.source import Source

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Span:
    text: str
    supervised: bool


@dataclass(frozen=True)
class Inspection:
    records: int
    kept: int
    dropped: dict[str, int]  # reason to count; with `kept`, they add up to `records`
    dropped_at: dict[str, list[str]]  # reason to the files and lines of its first hundred records
    layouts: dict[str, int]  # kept records, by the columns that they were read from
    unanswered: int  # kept records that are prompts, which `train` has the target answer
    cut: int  # kept records that lost supervised tokens to `max_length`
    lost_reasoning: int  # kept records with reasoning that the chat template leaves out
    max_length: int
    documents: int
    tokens: int
    supervised_tokens: int
    lengths: dict[str, int]  # of documents: min, median, p90, p99 and max
    histogram: list[tuple[int, int]]  # a power of two, and how many documents are over half of it and within it
    samples: list[list[Span]]


def inspect(config: InspectConfig) -> Inspection:
    check_inputs(config.data)
    source = Source.open(config)
    chat = source.chat.with_options(config.template_variables())
    max_length = config.max_length or getattr(source.text, "max_position_embeddings", None) or 1 << 20
    tokeniser = Tokeniser(chat, Columns(config.prompt_column, config.answer_column), max_length)
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        prepared = prepare(find_files(config.data), tokeniser, Path(scratch), is_lenient=True)
        lengths, samples = np.zeros(0, int), []
        if prepared.ledger.kept:
            documents = Documents(prepared.folder)
            lengths = np.array(documents.lengths)
            spread = np.linspace(0, len(documents) - 1, min(config.samples, len(documents))).astype(int)
            samples = [_spans(chat, documents, number) for number in spread]
    ledger, totals = prepared.ledger, prepared.totals
    bins = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    return Inspection(
        records=ledger.records,
        kept=ledger.kept,
        dropped=dict(ledger.dropped.most_common()),
        dropped_at=ledger.dropped_at(),
        layouts=dict(prepared.layouts.most_common()),
        unanswered=totals["unanswered"],
        cut=totals["cut"],
        lost_reasoning=totals["lost_reasoning"],
        max_length=max_length,
        documents=len(lengths),
        tokens=totals["tokens"],
        supervised_tokens=totals["supervised_tokens"],
        lengths={name: int(np.percentile(lengths, share)) for name, share in _PERCENTILES.items() if len(lengths)},
        histogram=[(1 << power, int(count)) for power, count in enumerate(bins) if bins[: power + 1].any()],
        samples=samples,
    )


def _spans(chat: Chat, documents: Documents, number: int) -> list[Span]:
    pairs = zip(documents.tokens(number).tolist(), documents.supervised(number).tolist(), strict=True)
    return [
        Span(chat.template.decode([token for token, _ in run]), is_supervised)
        for is_supervised, run in groupby(pairs, key=lambda pair: pair[1])
    ]
