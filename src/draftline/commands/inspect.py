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
_UNLIMITED_LENGTH = 1 << 20  # for a target whose config states no limit


def inspect(config: InspectConfig) -> Inspection:
    """Tokenise the data as `train` would, into a temporary store, and describe the result."""
    check_inputs(config.data)
    source = Source.open(config)
    chat = source.chat.with_options(config.template_variables())
    max_length = config.max_length or getattr(source.text, "max_position_embeddings", None) or _UNLIMITED_LENGTH
    tokeniser = Tokeniser(chat, Columns(config.prompt_column, config.answer_column), max_length)

    lengths = np.zeros(0, int)
    samples = []
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        prepared = prepare(find_files(config.data), tokeniser, Path(scratch), is_lenient=True)
        if prepared.ledger.kept:
            documents = Documents(prepared.folder)
            lengths = np.array(documents.lengths)
            samples = _sample_documents(chat, documents, config.samples)

    return Inspection(
        records=prepared.ledger.records,
        kept=prepared.ledger.kept,
        dropped=dict(prepared.ledger.dropped.most_common()),
        dropped_at=prepared.ledger.dropped_at(),
        layouts=dict(prepared.layouts.most_common()),
        unanswered=prepared.totals["unanswered"],
        cut=prepared.totals["cut"],
        lost_reasoning=prepared.totals["lost_reasoning"],
        duplicates=prepared.totals["duplicates"],
        unused_fields=dict(sorted(prepared.unused_fields.items())),
        max_length=max_length,
        documents=len(lengths),
        tokens=prepared.totals["tokens"],
        supervised_tokens=prepared.totals["supervised_tokens"],
        lengths=_percentiles(lengths),
        histogram=_histogram(lengths),
        samples=samples,
    )


def _percentiles(lengths: np.ndarray) -> dict[str, int]:
    if not len(lengths):
        return {}
    return {name: int(np.percentile(lengths, percent)) for name, percent in _PERCENTILES.items()}


def _histogram(lengths: np.ndarray) -> list[tuple[int, int]]:
    """Each power of two from the shortest document's to the longest's, with the count of those that round up to it."""
    if not len(lengths):
        return []
    powers = np.ceil(np.log2(lengths)).astype(int)
    counts = np.bincount(powers)
    return [(1 << power, int(counts[power])) for power in range(powers.min(), len(counts))]


def _sample_documents(chat: Chat, documents: Documents, num_samples: int) -> list[list[Span]]:
    """Documents from evenly spaced places, as text."""
    numbers = np.linspace(0, len(documents) - 1, min(num_samples, len(documents))).astype(int)
    return [_to_spans(chat, documents.tokens(number), documents.supervised(number)) for number in numbers]


def _to_spans(chat: Chat, tokens: np.ndarray, supervised: np.ndarray) -> list[Span]:
    """A document's text, cut wherever its loss mask changes."""
    spans = []
    start = 0
    for is_supervised, run in groupby(supervised.tolist()):
        end = start + len(list(run))
        spans.append(Span(chat.template.decode(tokens[start:end].tolist()), is_supervised))
        start = end
    return spans
