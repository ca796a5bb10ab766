"""How much work the data makes: its tokens and batches, with the answers that are yet to be written."""

import math
from dataclasses import dataclass

import numpy as np

from draftline.config import TrainConfig
from draftline.data.prepare import Prepared
from draftline.data.split import split_by_content
from draftline.data.store import Documents
from draftline.forecast.estimate import BatchStats
from draftline.run.recipe import DEFAULT_EPOCHS, Recipe


@dataclass(frozen=True)
class Workload:
    """The data of a run, in the figures that its cost depends on."""

    tokens: int
    num_batches: int  # in the whole run, unless --steps is given
    batches_per_epoch: int
    tokens_per_batch: float
    batches: BatchStats


def count_workload(config: TrainConfig, recipe: Recipe, prepared: Prepared, answer_length: int) -> Workload:
    """Count the prepared data, as if each prompt without an answer had one of `answer_length` tokens."""
    documents = Documents(prepared.folder)
    training, _ = recipe.schedules(documents, split_by_content(documents))
    epochs = config.epochs or DEFAULT_EPOCHS
    lengths = documents.lengths.astype(np.int64)
    num_supervised = prepared.totals["supervised_tokens"]
    num_batches = training.count_batches(epochs)
    batches_per_epoch = training.count_batches(1)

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
    )
