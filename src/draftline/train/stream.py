"""The order in which a run goes through its training and validation batches."""

import math
from collections.abc import Iterator
from itertools import groupby

from draftline.data.schedule import Batch
from draftline.data.split import split_by_record
from draftline.data.store import Documents
from draftline.distributed.layout import WorkItem
from draftline.run.recipe import Recipe

_VALIDATION_TOKENS = 32768


_MOST_VALIDATION_BATCHES = 8


class WorkStream:
    """Each step's training batches, now and then followed by the validation batches."""

    def __init__(self, recipe: Recipe, documents: Documents, validate_every: int) -> None:
        self.recipe, self.documents, self.validate_every = recipe, documents, validate_every
        self._training, self._validation = recipe.schedules(documents, split_by_record(documents))
        most = min(_MOST_VALIDATION_BATCHES, math.ceil(_VALIDATION_TOKENS / recipe.token_budget))
        self.num_validation_batches = min(self._validation.count_batches(1), most)

    def batch(self, item: WorkItem) -> Batch:
        return (self._validation if item.is_validation else self._training).batch(item.number)

    def sources(self, item: WorkItem) -> list[str]:
        """Of a validation batch's documents."""
        return self.documents.sources(self._validation.epoch(0)[item.number])

    def training(self, step: int) -> list[WorkItem]:
        """Steps count from 1. Step 0 has no batches, but a seeded drafter is validated there."""
        if step == 0:
            return []
        first = (step - 1) * self.recipe.batches_per_step
        shift = ((step - 1) // self.validate_every + bool(self.recipe.init_from)) * self.num_validation_batches
        return [
            WorkItem(number + shift, False, number) for number in range(first, first + self.recipe.batches_per_step)
        ]

    def validation(self, step: int) -> list[WorkItem]:
        is_due = step % self.validate_every == 0 or step == self.recipe.steps if step else self.recipe.init_from
        if not is_due:
            return []
        first = self.training(step)[-1].serial + 1 if step else 0
        return [WorkItem(first + number, True, number) for number in range(self.num_validation_batches)]

    def rounds(self, steps_done: int, size: int) -> Iterator[list[WorkItem]]:
        """What is left of the run. The first and the last round may be short."""
        steps = range(steps_done + 1 if steps_done else 0, self.recipe.steps + 1)
        items = (item for step in steps for item in (*self.training(step), *self.validation(step)))
        return (list(group) for _, group in groupby(items, lambda item: item.serial // size))
