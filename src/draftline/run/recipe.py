"""The options that decide what a run learns, with every default worked out. A resumed run must keep them all."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from draftline.config import TrainConfig, flag
from draftline.data.schedule import BatchSchedule
from draftline.data.split import Split
from draftline.data.store import Documents
from draftline.drafter.objective import LossOptions
from draftline.drafter.spec import AttentionPattern, Dflash2, DrafterSpec, design
from draftline.errors import InputError
from draftline.formats.warm_start import read_initial_spec
from draftline.system.hub import repeatable_name
from draftline.target.source import Source

DEFAULT_EPOCHS = 3
_WINDOW = 2048
_CPU_BUDGETS = (384, 2048)  # as small as the longest document allows
_WARM_UP_SHARE = 0.04
_FINAL_RATE_SHARE = 0.02
_STEADY_ANCHORS = 1024


@dataclass(frozen=True)
class Recipe:
    steps: int  # 0 until the data has been counted
    seed: int
    learning_rate: float
    token_budget: int
    anchors: int
    batches_per_step: int  # 0 until the layout is known
    max_length: int
    layers: int
    block_size: int
    window: int | None  # these three are None where the seed's own attention stays
    full_layers: int | None
    causal: bool | None
    architecture: str
    init_from: str | None
    optimizer: str
    loss: str
    slot_weights: str
    labels: str

    @property
    def loss_options(self) -> LossOptions:
        return LossOptions(self.loss, self.slot_weights, self.labels)

    def schedules(self, documents: Documents, split: Split) -> tuple[BatchSchedule, BatchSchedule]:
        """The training batches, and the validation batches, which have every anchor that they can."""
        training, held_out = split
        return (
            BatchSchedule(documents, training, self.token_budget, self.anchors, self.seed),
            BatchSchedule(documents, held_out, self.token_budget, self.token_budget, seed=0),
        )

    def rate_at(self, step: int) -> float:
        """Linear warm-up, then linear decay. Steps count from 1."""
        warm_up = math.ceil(_WARM_UP_SHARE * self.steps)
        if step <= warm_up:
            return self.learning_rate * step / warm_up
        left = 1 - (step - warm_up) / (self.steps - warm_up + 1)
        return self.learning_rate * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * left)


def given_options(config: TrainConfig) -> dict[str, Any]:
    values = {declared.name: getattr(config, declared.name) for declared in fields(Recipe)}
    if values["init_from"]:
        values["init_from"] = repeatable_name(values["init_from"])
    return {name: value for name, value in values.items() if value is not None}


def choose_recipe(config: TrainConfig, source: Source, on_gpu: bool) -> tuple[Recipe, DrafterSpec]:
    """A CPU gets a small drafter and small batches, so that a few hundred steps take minutes and still teach it."""
    hidden_size = source.text.hidden_size
    usual_budget, tokens_per_anchor = (16384, 8) if hidden_size >= 2048 else (4096, 4)
    budget = config.token_budget or max(usual_budget if on_gpu else _CPU_BUDGETS[1], config.max_length or 0)
    positions = getattr(source.text, "max_position_embeddings", None) or budget
    defaults: dict[str, Any] = {
        "steps": 0,
        "learning_rate": _usual_rate(config.optimizer or "muon", hidden_size),
        "token_budget": budget,
        "anchors": max(1, budget // tokens_per_anchor) if on_gpu else min(budget, 48),
        "batches_per_step": 0,
        "max_length": min(budget, positions),
        "layers": 5 if on_gpu else 2,
        "block_size": 16 if on_gpu else 8,
        "window": _WINDOW,
        "full_layers": 0,
        "causal": True,
        "architecture": "dflash",
        "init_from": None,
        "optimizer": "muon",
        "loss": "ce",
        "slot_weights": "dpace",
        "labels": "recorded",
    }
    given = given_options(config)
    seed = read_initial_spec(given["init_from"], source) if "init_from" in given else None
    if seed:
        defaults |= {"layers": len(seed.patterns), "block_size": seed.block_size, "architecture": _architecture(seed)}
        defaults |= {"window": None, "full_layers": None, "causal": None}
        defaults["learning_rate"] = _seeded_rate(defaults["learning_rate"], (defaults | given)["anchors"])
    recipe = Recipe(**(defaults | given))
    for name, limit, what in (
        ("full_layers", recipe.layers, "the drafter's layers"),
        ("max_length", positions, "the target's positions"),
        ("anchors", budget, "the tokens in a batch"),
        ("block_size", budget, "the tokens in a batch"),
    ):
        if (getattr(recipe, name) or 0) > limit:
            raise InputError(f"{flag(name)} {getattr(recipe, name)} is more than {what}. Give at most {limit}.")
    return recipe, _shape(
        recipe, seed or design(source, (AttentionPattern(None, True),) * recipe.layers, recipe.block_size)
    )


def _usual_rate(optimizer: str, hidden_size: int) -> float:
    """The paper's 6e-4 for AdamW is for a width of 4,096. Narrower drafters bear more, and so does Muon."""
    rate = 6e-4 * math.sqrt(4096 / max(hidden_size, 256)) * (2 if optimizer == "muon" else 1)
    return float(f"{rate:.0e}")


def _seeded_rate(usual_rate: float, anchors: int) -> float:
    """A seed has much to lose: at a rate that suits random weights, the noise of small batches undoes its training."""
    return float(f"{usual_rate / 2 * min(1, anchors / _STEADY_ANCHORS):.2g}")


def fit_documents(recipe: Recipe, documents: Documents, may_shrink: bool) -> Recipe:
    """`may_shrink` is for a CPU, where many small steps teach more than a few large ones in the same time."""
    if (longest := int(documents.lengths.max())) > recipe.token_budget:
        raise InputError(
            f"A document of {longest:,} tokens does not fit a batch of --token-budget {recipe.token_budget}. "
            "Raise that, or lower --max-length."
        )
    least = max(_CPU_BUDGETS[0], longest, recipe.anchors, recipe.block_size)
    return replace(recipe, token_budget=min(least, recipe.token_budget)) if may_shrink else recipe


def _architecture(spec: DrafterSpec) -> str:
    return "dflash2" if spec.dflash2 else "dflash"


def _shape(recipe: Recipe, spec: DrafterSpec) -> DrafterSpec:
    """`spec` with the recipe's blocks and attention, which a seed's weights can adapt to, unlike its depth."""
    if recipe.layers != len(spec.patterns):
        raise InputError(
            f"--layers is {recipe.layers}, but {recipe.init_from} has {len(spec.patterns)}. Leave --layers out."
        )
    if spec.dflash2 and recipe.architecture != "dflash2":
        raise InputError(
            f"{recipe.init_from} is a DFlash2 drafter, and cannot seed a plain one. Leave --architecture out."
        )
    windows = [pattern.window for pattern in spec.patterns]
    if recipe.window is not None or recipe.full_layers is not None:
        window = next(filter(None, windows), _WINDOW) if recipe.window is None else recipe.window
        num_full = recipe.full_layers or 0
        windows = [window or None] * (recipe.layers - num_full) + [None] * num_full
    causal = [pattern.causal if recipe.causal is None else recipe.causal for pattern in spec.patterns]
    if len(set(causal)) > 1 and causal != [window is not None for window in windows]:
        raise InputError(
            f"{recipe.init_from} is causal in its sliding layers only. With other windows, add --causal or --no-causal."
        )
    sizes = spec.dflash2 or Dflash2(conv_group_size=math.gcd(16, spec.hidden_size))
    return replace(
        spec,
        patterns=tuple(map(AttentionPattern, windows, causal)),
        block_size=recipe.block_size,
        dflash2=sizes if recipe.architecture == "dflash2" else None,
    )
