"""How much work the data makes: its tokens and batches, with the answers that are yet to be written."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from draftline.config import TrainConfig, longest_answer
from draftline.data.prepare import Prepared, prepare
from draftline.data.read.inputs import check_inputs, find_files
from draftline.data.read.layouts import Columns
from draftline.data.sample import select_records
from draftline.data.split import Split, split_by_content
from draftline.data.store import Documents
from draftline.data.tokenise import Tokeniser
from draftline.forecast.estimate import BatchStats
from draftline.generate.cost import AnswerWork, typical_answer_tokens
from draftline.run.recipe import DEFAULT_EPOCHS, Recipe
from draftline.target.source import Source

_SAMPLE_SIZE = 2000


@dataclass(frozen=True)
class Workload:
    """The data of a run, in the figures that its cost depends on."""

    tokens: int
    num_batches: int  # in the whole run, unless --steps is given
    batches_per_epoch: int
    tokens_per_batch: float
    batches: BatchStats
    answers: AnswerWork


@contextmanager
def tokenised_as_given(config: TrainConfig, source: Source, max_length: int) -> Iterator[Prepared]:
    """Tokenise the data into a temporary store, without writing any answer."""
    chat = source.chat.with_options(config.template_variables())
    columns = Columns(config.prompt_column, config.answer_column, ignores_answers=config.regenerate)
    check_inputs(config.validation_data or ())
    with (
        tempfile.TemporaryDirectory(prefix="draftline-") as scratch,
        select_records(find_files(config.data), columns, config.max_records, config.seed, Path(scratch)) as selection,
    ):
        yield prepare(selection.files, Tokeniser(chat, columns, max_length), Path(scratch))


def count_workload(config: TrainConfig, recipe: Recipe, prepared: Prepared, on_gpu: bool) -> Workload:
    """Count the prepared data, as if each prompt without an answer had one of the typical length."""
    documents = Documents(prepared.folder)
    training, _ = recipe.schedules(documents, _split(config, documents))
    epochs = config.epochs or DEFAULT_EPOCHS
    lengths = documents.lengths.astype(np.int64)
    num_supervised = prepared.totals["supervised_tokens"]
    num_batches = training.count_batches(epochs)
    batches_per_epoch = training.count_batches(1)

    max_answer = min(longest_answer(config, on_cpu=not (on_gpu or config.server)), recipe.max_length)
    answer_length = typical_answer_tokens(max_answer)
    answers = _count_answers(config, prepared, documents, max_answer)

    if num_unanswered := prepared.totals["unanswered"]:
        lengths = np.minimum(lengths + answer_length * num_unanswered // len(lengths), recipe.max_length)
        num_supervised += int(lengths.sum()) - prepared.totals["tokens"]
        batches_per_epoch = max(batches_per_epoch, math.ceil(lengths.sum() / recipe.token_budget))
        num_batches = math.ceil(epochs * batches_per_epoch)

    batches = BatchStats(
        num_anchors=max(1, num_supervised / batches_per_epoch),
        context=float((lengths * lengths).sum() / lengths.sum() / 2),
        longest_document=int(lengths.max()),
    )
    return Workload(
        tokens=int(lengths.sum()),
        num_batches=num_batches,
        batches_per_epoch=batches_per_epoch,
        tokens_per_batch=float(lengths[training.numbers].sum() / batches_per_epoch),
        batches=batches,
        answers=answers,
    )


def _split(config: TrainConfig, documents: Documents) -> Split:
    """With --validation-data, all of --data is counted: a forecast does not look for conversations in both."""
    if config.validation_data:
        return Split(np.arange(len(documents)), np.zeros(0, np.int64))
    return split_by_content(documents)


def _count_answers(config: TrainConfig, prepared: Prepared, documents: Documents, max_answer: int) -> AnswerWork:
    """Under --regenerate, each present answer is taken to be replaced by one that is as long."""
    num_answers = prepared.totals["unanswered"]
    num_tokens = float(num_answers * typical_answer_tokens(max_answer))
    num_supervised = prepared.totals["supervised_tokens"]
    if config.regenerate and num_supervised:
        num_replaced = _count_present_answers(documents)
        num_answers += num_replaced
        num_tokens += min(num_supervised, num_replaced * max_answer)
    prompt_tokens = (prepared.totals["tokens"] - num_supervised) / len(documents)
    return AnswerWork(num_answers, prompt_tokens, num_tokens / max(1, num_answers), max_answer)


def _count_present_answers(documents: Documents) -> int:
    """An answer is a run of supervised tokens. They are counted in a sample of the documents."""
    sample = np.linspace(0, len(documents) - 1, min(len(documents), _SAMPLE_SIZE)).astype(int)
    num_runs = 0
    for number in sample:
        mask = documents.supervised(number)
        num_runs += int(np.count_nonzero(mask[1:] & ~mask[:-1]))
    return max(1, round(num_runs * len(documents) / len(sample)))
