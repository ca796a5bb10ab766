"""The options that decide what a run learns, with every default worked out. A resumed run must keep them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict

from draftline.config import PlanConfig, TrainConfig, flag
from draftline.data.augmentation import WordSwaps
from draftline.data.schedule import BatchSchedule
from draftline.data.split import Split
from draftline.data.store import Documents
from draftline.drafter.arch import ARCHITECTURES, DEFAULT_ARCHITECTURE
from draftline.drafter.arch.protocol import Architecture
from draftline.drafter.objective import LossOptions
from draftline.drafter.spec import NARROW_BELOW, AttentionPattern, DrafterSpec, design
from draftline.errors import InputError
from draftline.formats.warm_start import check_borrows_vocabulary, read_initial_spec
from draftline.system.hub import repeatable_name
from draftline.target.source import Source

DEFAULT_EPOCHS = 3
_DEFAULT_WINDOW = 2048
DEFAULT_OPTIMIZER = "muon"
DEFAULT_MOMENTUM = 0.9
_FOREIGN_DEFAULTS = {"loss": "kl", "labels": "argmax"}
_MIN_CPU_BUDGET = 384  # between these two, a CPU's batches are as small as the longest document allows
_MAX_CPU_BUDGET = 2048
_CPU_ANCHORS = 48
_WARM_UP_SHARE = 0.04  # of the steps
_FINAL_RATE_SHARE = 0.02  # of the peak learning rate
_STEADY_ANCHORS = 1024  # with fewer in a batch, an initial checkpoint needs a lower learning rate


class Extension(TypedDict):
    """One use of --extend."""

    after_step: int  # the checkpoint that it went on from
    former_steps: int  # the run's length until then


@dataclass(frozen=True)
class Recipe:
    """The settled values of the `TrainConfig` options of the same names."""

    steps: int  # 0 until the data has been counted
    seed: int
    learning_rate: float
    token_budget: int
    anchors: int
    batches_per_step: int  # 0 until the layout is known
    max_length: int
    layers: int
    block_size: int
    window: int | None  # these three are None where the initial checkpoint's own attention stays
    full_layers: int | None
    causal: bool | None
    architecture: str
    init_from: str | None
    optimizer: str
    loss: str
    slot_weights: str
    labels: str
    answers: str = "own"  # these defaults are what a run.json without them means
    feature_scaling: bool = False
    momentum: float = 0.95
    augment: bool = False
    extensions: Sequence[Extension] = ()  # oldest first; the one field that is no option

    @property
    def loss_options(self) -> LossOptions:
        options = LossOptions(self.loss, self.slot_weights, self.labels, self.answers)
        return options.for_architecture(ARCHITECTURES[self.architecture])

    def schedules(
        self, documents: Documents, split: Split, swaps: WordSwaps | None = None
    ) -> tuple[BatchSchedule, BatchSchedule]:
        """The training batches, and the validation batches, which have every anchor that they can."""
        training, held_out = split
        return (
            BatchSchedule(documents, training, self.token_budget, self.anchors, self.seed, swaps),
            BatchSchedule(documents, held_out, self.token_budget, self.token_budget, seed=0),
        )

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 1: linear warm-up, then linear decay."""
        if self.extensions:
            return self._extended_rate_at(step)
        warm_up_steps = math.ceil(_WARM_UP_SHARE * self.steps)
        if step <= warm_up_steps:
            return self.learning_rate * step / warm_up_steps
        remaining = 1 - (step - warm_up_steps) / (self.steps - warm_up_steps + 1)
        return self.learning_rate * (_FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * remaining)

    def _extended_rate_at(self, step: int) -> float:
        """Added steps warm up from the last learning rate to the schedule of a run that had the new length at once.

        So the rate rises in proportion to what is added, and a short extension does not undo the run's final decay.
        """
        latest = self.extensions[-1]
        former = replace(self, steps=latest["former_steps"], extensions=self.extensions[:-1])
        start = latest["after_step"]
        if step <= start:
            return former.rate_at(step)
        warm_up_steps = math.ceil(_WARM_UP_SHARE * (self.steps - start))
        progress = min(1, (step - start) / warm_up_steps)
        return (1 - progress) * former.rate_at(start) + progress * replace(self, extensions=()).rate_at(step)


def given_options(config: TrainConfig) -> dict[str, Any]:
    """The recipe's options that `config` sets."""
    values = {option.name: getattr(config, option.name) for option in fields(Recipe) if option.name != "extensions"}
    if values["init_from"]:
        values["init_from"] = repeatable_name(values["init_from"])
    return {name: value for name, value in values.items() if value is not None}


def choose_recipe(config: TrainConfig, source: Source, on_gpu: bool) -> tuple[Recipe, DrafterSpec]:
    """Fill in the options that `config` leaves open, and shape the drafter of a new run."""
    given = given_options(config)
    defaults = _defaults(config, source, on_gpu)
    if config.answers == "foreign":
        defaults |= _FOREIGN_DEFAULTS
    if config.augment:  # the target did not write the variants, and only its own distribution says what it would
        defaults["loss"] = "kl"
    spec = None
    if "init_from" in given:
        spec = read_initial_spec(given["init_from"], source)
        anchors = given.get("anchors", defaults["anchors"])
        defaults |= _defaults_from_checkpoint(spec, defaults["learning_rate"], anchors)
    recipe = Recipe(**(defaults | given))
    _check_limits(recipe, source)
    if spec is None:
        spec = design(source, (AttentionPattern(None, True),) * recipe.layers, recipe.block_size)
    spec = _apply_recipe(recipe, spec)
    if recipe.init_from and not isinstance(config, PlanConfig):  # a plan downloads no weights
        check_borrows_vocabulary(recipe.init_from, source)
    return recipe, spec


def fit_documents(recipe: Recipe, documents: Documents, may_shrink: bool) -> Recipe:
    """Check that every document fits a batch and, with `may_shrink`, make the batches as small as they allow.

    That is for a CPU, where many small steps teach more than a few large ones in the same time.
    """
    longest = int(documents.lengths.max())
    if longest > recipe.token_budget:
        raise InputError(
            f"A document of {longest:,} tokens does not fit a batch of --token-budget {recipe.token_budget}. "
            "Raise that, or lower --max-length."
        )
    if not may_shrink:
        return recipe
    min_budget = max(_MIN_CPU_BUDGET, longest, recipe.anchors, recipe.block_size)
    return replace(recipe, token_budget=min(min_budget, recipe.token_budget))


def _defaults(config: TrainConfig, source: Source, on_gpu: bool) -> dict[str, Any]:
    """The value of each option for a run from random weights."""
    hidden_size = source.text.hidden_size
    sizes = _gpu_sizes(config, hidden_size) if on_gpu else _cpu_sizes(config)
    budget = sizes["token_budget"]
    return sizes | {
        "steps": 0,
        "learning_rate": _default_learning_rate(config.optimizer or DEFAULT_OPTIMIZER, hidden_size),
        "batches_per_step": 0,
        "max_length": min(budget, _max_positions(source, budget)),
        "window": _DEFAULT_WINDOW,
        "full_layers": 0,
        "causal": True,
        "architecture": DEFAULT_ARCHITECTURE.name,
        "init_from": None,
        "optimizer": DEFAULT_OPTIMIZER,
        "momentum": DEFAULT_MOMENTUM,
        "feature_scaling": True,
        "loss": "ce",
        "slot_weights": "dpace",
        "labels": "recorded",
    }


def _gpu_sizes(config: TrainConfig, hidden_size: int) -> dict[str, Any]:
    if hidden_size >= NARROW_BELOW:
        usual_budget = 16384
        tokens_per_anchor = 8
    else:
        usual_budget = 4096
        tokens_per_anchor = 4
    budget = config.token_budget or max(usual_budget, config.max_length or 0)
    return {"token_budget": budget, "anchors": max(1, budget // tokens_per_anchor), "layers": 5, "block_size": 16}


def _cpu_sizes(config: TrainConfig) -> dict[str, Any]:
    """A small drafter and small batches, so that a few hundred steps take minutes and still teach it."""
    budget = config.token_budget or max(_MAX_CPU_BUDGET, config.max_length or 0)
    return {"token_budget": budget, "anchors": min(budget, _CPU_ANCHORS), "layers": 2, "block_size": 8}


def _default_learning_rate(optimizer: str, hidden_size: int) -> float:
    """The DFlash paper's 6e-4 for AdamW is for a width of 4,096. Narrower drafters bear more, and so does Muon."""
    learning_rate = 6e-4 * math.sqrt(4096 / max(hidden_size, 256))
    if optimizer == "muon":
        learning_rate *= 2
    return float(f"{learning_rate:.0e}")


def _defaults_from_checkpoint(spec: DrafterSpec, usual_learning_rate: float, anchors: int) -> dict[str, Any]:
    """The defaults that an initial checkpoint changes.

    It has much to lose: at a learning rate that suits random weights, the noise of small batches undoes its training.
    """
    learning_rate = usual_learning_rate / 2 * min(1, anchors / _STEADY_ANCHORS)
    return {
        "learning_rate": float(f"{learning_rate:.2g}"),
        "layers": len(spec.patterns),
        "block_size": spec.block_size,
        "architecture": spec.architecture.name,
        "window": None,
        "full_layers": None,
        "causal": None,
        "feature_scaling": False,
    }


def _max_positions(source: Source, token_budget: int) -> int:
    return getattr(source.text, "max_position_embeddings", None) or token_budget


def _check_limits(recipe: Recipe, source: Source) -> None:
    for name, limit, what in (
        ("full_layers", recipe.layers, "the drafter's layers"),
        ("max_length", _max_positions(source, recipe.token_budget), "the target's positions"),
        ("anchors", recipe.token_budget, "the tokens in a batch"),
        ("block_size", recipe.token_budget, "the tokens in a batch"),
    ):
        value = getattr(recipe, name)
        if value is not None and value > limit:
            raise InputError(f"{flag(name)} {value} is more than {what}. Give at most {limit}.")


def _apply_recipe(recipe: Recipe, spec: DrafterSpec) -> DrafterSpec:
    """Give `spec` the recipe's architecture, blocks and attention. Trained weights can adapt to those, not to depth."""
    if recipe.layers != len(spec.patterns):
        raise InputError(
            f"--layers is {recipe.layers}, but {recipe.init_from} has {len(spec.patterns)}. Leave --layers out."
        )
    architecture = _choose_architecture(recipe, spec)
    return replace(spec, patterns=_patterns(recipe, spec), block_size=recipe.block_size, architecture=architecture)


def _choose_architecture(recipe: Recipe, spec: DrafterSpec) -> Architecture:
    """The recipe's architecture, with sizes that suit `spec`: the initial checkpoint's, or a new backbone's."""
    wanted = ARCHITECTURES[recipe.architecture]
    if not recipe.init_from:
        return wanted.for_backbone(spec)
    architecture = wanted.starting_from(spec)
    if architecture is None:
        raise InputError(
            f"{recipe.init_from} is a {spec.architecture.title} drafter, and a {wanted.title} drafter cannot start "
            "from it. Leave --architecture out."
        )
    if spec.architecture.needs.whole_blocks and recipe.block_size != spec.block_size:
        raise InputError(
            f"--block-size is {recipe.block_size}, but the weights of {recipe.init_from} are made for blocks of "
            f"{spec.block_size}. Leave --block-size out."
        )
    return architecture


def _patterns(recipe: Recipe, spec: DrafterSpec) -> tuple[AttentionPattern, ...]:
    """Each layer's attention: as the recipe says and, where it is silent, as in `spec`."""
    windows = [pattern.window for pattern in spec.patterns]
    if recipe.window is not None or recipe.full_layers is not None:
        window = recipe.window
        if window is None:
            window = next(filter(None, windows), _DEFAULT_WINDOW)
        num_full = recipe.full_layers or 0
        windows = [window or None] * (recipe.layers - num_full) + [None] * num_full

    causal = [pattern.causal for pattern in spec.patterns]
    if recipe.causal is not None:
        causal = [recipe.causal] * recipe.layers
    # A config can say that all layers are causal, that none is, or that the sliding ones are.
    slides = [window is not None for window in windows]
    if len(set(causal)) > 1 and causal != slides:
        raise InputError(
            f"{recipe.init_from} is causal in its sliding layers only. With other windows, add --causal or --no-causal."
        )
    return tuple(map(AttentionPattern, windows, causal))
