"""The options that decide what a run learns, with every default worked out. A resumed run must keep them all."""

import math
from dataclasses import dataclass, fields
from typing import Any

from draftline.config import TrainConfig, flag
from draftline.data.plan import Plan, split
from draftline.data.store import Documents
from draftline.drafter.spec import Sight
from draftline.errors import InputError
from draftline.target.source import Source

DEFAULT_EPOCHS = 3
_WARM_UP_SHARE = 0.04
_FINAL_RATE_SHARE = 0.02


@dataclass(frozen=True)
class Recipe:
    steps: int  # 0 until the data has been counted
    seed: int
    learning_rate: float
    token_budget: int
    anchors: int
    batches_per_step: int
    max_length: int
    layers: int
    block_size: int
    window: int
    full_layers: int
    causal: bool

    def sights(self) -> tuple[Sight, ...]:
        windows = [self.window or None] * (self.layers - self.full_layers) + [None] * self.full_layers
        return tuple(Sight(window, self.causal) for window in windows)

    def plans(self, documents: Documents) -> tuple[Plan, Plan]:
        """The training and the validation batches."""
        training, held_out = split(documents)
        return (
            Plan(documents, training, self.token_budget, self.anchors, self.seed),
            Plan(documents, held_out, self.token_budget, self.anchors, seed=0),
        )

    def rate_at(self, step: int) -> float:
        """Linear warm-up, then a cosine. Steps count from 1."""
        warm_up = math.ceil(_WARM_UP_SHARE * self.steps)
        if step <= warm_up:
            return self.learning_rate * step / warm_up
        cosine = (1 + math.cos(math.pi * (step - warm_up) / (self.steps - warm_up + 1))) / 2
        return self.learning_rate * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine)


def given_options(config: TrainConfig) -> dict[str, Any]:
    values = {declared.name: getattr(config, declared.name) for declared in fields(Recipe)}
    return {name: value for name, value in values.items() if value is not None}


def choose_recipe(config: TrainConfig, source: Source, on_gpu: bool, num_drafters: int) -> Recipe:
    """A CPU gets a small drafter and small batches, so that a few hundred steps take minutes and still teach it."""
    hidden_size = source.text.hidden_size
    is_large = hidden_size >= 2048
    usual_budget, tokens_per_anchor = ((16384, 8) if is_large else (4096, 4)) if on_gpu else (1024, 8)
    budget = config.token_budget or max(usual_budget, config.max_length or 0)
    positions = getattr(source.text, "max_position_embeddings", None) or budget
    defaults: dict[str, Any] = {
        "steps": 0,
        # The paper's 6e-4 is for a width of 4,096; narrower drafters bear more.
        "learning_rate": float(f"{min(6e-4 * math.sqrt(4096 / hidden_size), 3e-3):.1e}"),
        "token_budget": budget,
        "anchors": max(1, budget // tokens_per_anchor),
        "batches_per_step": num_drafters,
        "max_length": min(budget, positions),
        "layers": 5 if on_gpu else 2,
        "block_size": 16 if on_gpu else 8,
        "window": 2048,
        "full_layers": 0,
        "causal": True,
    }
    recipe = Recipe(**(defaults | given_options(config)))
    for name, limit, what in (
        ("full_layers", recipe.layers, "the drafter's layers"),
        ("max_length", positions, "the target's positions"),
        ("anchors", budget, "the tokens in a batch"),
        ("block_size", budget, "the tokens in a batch"),
    ):
        if getattr(recipe, name) > limit:
            raise InputError(f"{flag(name)} {getattr(recipe, name)} is more than {what}. Give at most {limit}.")
    return recipe
