"""Which batches a run goes through, and on which ranks. All of it is arithmetic, so ranks agree without talking."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from draftline.data.plan import Batch
from draftline.data.store import Documents
from draftline.train.recipe import Recipe

_VALIDATION_TOKENS = 32768
_MOST_VALIDATION_BATCHES = 8


@dataclass(frozen=True)
class Layout:
    """Target ranks come first, then drafter ranks. Without target ranks, each drafter rank runs its own target."""

    num_targets: int
    num_drafters: int

    @property
    def size(self) -> int:
        return self.num_targets + self.num_drafters

    @property
    def lead(self) -> int:
        """The first drafter rank, which writes what is written once."""
        return self.num_targets

    @property
    def round_size(self) -> int:
        return math.lcm(self.num_targets, self.num_drafters)

    def name(self, rank: int) -> str:
        return f"{'target' if rank < self.num_targets else 'drafter'} rank {rank}"

    def target_of(self, item: "Item") -> int:
        return item.serial % self.num_targets

    def drafter_of(self, item: "Item") -> int:
        return self.num_targets + item.serial % self.num_drafters


class Item(NamedTuple):
    """One batch in the stream of work."""

    serial: int  # its place in the whole run, so that resuming does not move a batch to another rank
    is_validation: bool
    number: int  # in its plan


class Stream:
    """Each step's training batches, now and then followed by the validation batches."""

    def __init__(self, recipe: Recipe, documents: Documents, validate_every: int) -> None:
        self.recipe, self.documents, self.validate_every = recipe, documents, validate_every
        self._training, self._validation = recipe.plans(documents)
        most = min(_MOST_VALIDATION_BATCHES, math.ceil(_VALIDATION_TOKENS / recipe.token_budget))
        self.num_validation_batches = min(self._validation.count_batches(1), most)

    def batch(self, item: Item) -> Batch:
        return (self._validation if item.is_validation else self._training).batch(item.number)

    def sources(self, item: Item) -> list[str]:
        """Of a validation batch's documents."""
        return self.documents.sources(self._validation.epoch(0)[item.number])

    def training(self, step: int) -> list[Item]:
        """Steps count from 1. Step 0 has no batches, but a seeded drafter is validated there."""
        if step == 0:
            return []
        first = (step - 1) * self.recipe.batches_per_step
        shift = ((step - 1) // self.validate_every + bool(self.recipe.init_from)) * self.num_validation_batches
        return [Item(number + shift, False, number) for number in range(first, first + self.recipe.batches_per_step)]

    def validation(self, step: int) -> list[Item]:
        is_due = step % self.validate_every == 0 or step == self.recipe.steps if step else self.recipe.init_from
        if not is_due:
            return []
        first = self.training(step)[-1].serial + 1 if step else 0
        return [Item(first + number, True, number) for number in range(self.num_validation_batches)]

    def rounds(self, steps_done: int, size: int) -> Iterator[list[Item]]:
        """What is left of the run. The first and the last round may be short."""
        steps = range(steps_done + 1 if steps_done else 0, self.recipe.steps + 1)
        items = (item for step in steps for item in (*self.training(step), *self.validation(step)))
        return (list(group) for _, group in groupby(items, lambda item: item.serial // size))
