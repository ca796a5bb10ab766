"""The order in which a run goes through its training and validation batches."""

import math
from collections.abc import Iterator
from itertools import groupby

from draftline.data.augmentation import WordSwaps
from draftline.data.schedule import Batch
from draftline.data.split import Split
from draftline.data.store import Documents
from draftline.distributed.layout import WorkItem
from draftline.run.extension import final_steps
from draftline.run.recipe import Recipe

_VALIDATION_TOKENS = 32768
_MAX_VALIDATION_BATCHES = 8


class WorkStream:
    """Each step's training batches, now and then followed by the validation batches.

    Steps count from 1. Step 0 has no training batches, but an initial checkpoint is validated there.
    """

    def __init__(
        self, recipe: Recipe, documents: Documents, split: Split, validate_every: int, swaps: WordSwaps | None = None
    ) -> None:
        self.recipe = recipe
        self.documents = documents
        self.validate_every = validate_every
        # Validations that are out of turn: of an initial checkpoint, and wherever the run ends or once ended.
        self._extra_validations = {step for step in final_steps(recipe) if step % validate_every}
        if recipe.init_from:
            self._extra_validations.add(0)
        self._training, self._validation = recipe.schedules(documents, split, swaps)
        self.num_validation_batches = min(
            self._validation.count_batches(1),
            math.ceil(_VALIDATION_TOKENS / recipe.token_budget),
            _MAX_VALIDATION_BATCHES,
        )

    def batch(self, item: WorkItem) -> Batch:
        if item.is_validation:
            return self._validation.batch(item.number)
        return self._training.batch(item.number)

    def sources(self, item: WorkItem) -> list[str]:
        """The source of each document in a validation batch."""
        return self.documents.sources(self._validation.epoch(0)[item.number])

    def training(self, step: int) -> list[WorkItem]:
        """The batches that `step` trains on."""
        if step == 0:
            return []
        num_earlier_validations = (step - 1) // self.validate_every
        num_earlier_validations += sum(extra < step for extra in self._extra_validations)
        shift = num_earlier_validations * self.num_validation_batches
        first = (step - 1) * self.recipe.batches_per_step
        numbers = range(first, first + self.recipe.batches_per_step)
        return [WorkItem(serial=number + shift, is_validation=False, number=number) for number in numbers]

    def validation(self, step: int) -> list[WorkItem]:
        """The batches that are validated after `step`: none unless that is due."""
        if not self._is_validation_due(step):
            return []
        first_serial = 0
        if step > 0:
            first_serial = self.training(step)[-1].serial + 1
        numbers = range(self.num_validation_batches)
        return [WorkItem(serial=first_serial + number, is_validation=True, number=number) for number in numbers]

    def _is_validation_due(self, step: int) -> bool:
        is_regular = step > 0 and step % self.validate_every == 0
        return is_regular or step in self._extra_validations

    def rounds(self, steps_done: int, size: int, lacks_validation: bool) -> Iterator[list[WorkItem]]:
        """What is left of the run, in the exchange's rounds. The first and the last round may be short.

        With `lacks_validation`, it begins with the validation of the last step done, if one was due there.
        """
        items = self._remaining(steps_done, lacks_validation)
        for _, group in groupby(items, lambda item: item.serial // size):
            yield list(group)

    def _remaining(self, steps_done: int, lacks_validation: bool) -> Iterator[WorkItem]:
        if lacks_validation:
            yield from self.validation(steps_done)
        for step in range(steps_done + 1, self.recipe.steps + 1):
            yield from self.training(step)
            yield from self.validation(step)
