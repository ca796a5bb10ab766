"""`draftline inspect`: what `train` would make of the data, without loading any weights."""

import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np

from draftline.config import InspectConfig
from draftline.data.chat.tokens import Chat
from draftline.data.inspection import Inspection, Span
from draftline.data.prepare import prepare
from draftline.data.read.inputs import check_inputs, find_files
from draftline.data.read.layouts import Columns
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from draftline.target.source import Source

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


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
