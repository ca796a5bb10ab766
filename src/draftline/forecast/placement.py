"""Choose a run's layout or, when none fits, find the fewest changes to its options with which one would."""

from dataclasses import replace
from itertools import combinations
from typing import Any

from draftline.config import flag
from draftline.distributed.layout import Layout
from draftline.errors import InputError
from draftline.forecast.engines import make_estimator
from draftline.forecast.estimate import Estimator, recommend
from draftline.forecast.precision import with_hardware_defaults
from draftline.run.recipe import choose_recipe
from draftline.system.progress import log

_MIN_TOKEN_BUDGET = 2048
_MAX_LOAD_TO_TRY = 1.1  # the forecast is not exact enough to refuse a load below this


def choose_layout(estimator: Estimator) -> Layout:
    """Return the layout to train with, or refuse a run that clearly cannot fit."""
    estimates = estimator.candidates()
    if best := recommend(estimates):
        return best.layout
    nearest = min(estimates, key=lambda estimate: estimate.load)
    if nearest.load > _MAX_LOAD_TO_TRY:
        shortfall = estimator.shortfall(estimates, nearest_options(estimator))
        raise InputError(f"{shortfall} `draftline plan` tries options without loading anything.")
    log.warning(f"The run may not fit: it is forecast to take {nearest.load:.0%} of the memory.")
    return nearest.layout


def nearest_options(estimator: Estimator) -> list[str]:
    """Return flags to add to the command, or none if no such change helps."""
    changes = _possible_changes(estimator)
    for count in range(1, len(changes) + 1):
        for chosen in combinations(changes, count):
            options = {name: value for change in chosen for name, value in change.items()}
            if flags := _try_options(estimator, options):
                return flags
    return []


def _possible_changes(estimator: Estimator) -> list[dict[str, Any]]:
    """Those that change least of what is learnt come first. A later token budget replaces an earlier one."""
    config = estimator.config
    recipe = estimator.recipe
    changes: list[dict[str, Any]] = []
    if config.target_ranks is not None or config.drafter_ranks is not None:
        changes.append({"target_ranks": None, "drafter_ranks": None})
    if config.target_precision != "fp8":
        changes.append({"target_precision": "fp8"})
    budget = recipe.token_budget // 2
    while budget >= _MIN_TOKEN_BUDGET:
        change = {"token_budget": budget, "anchors": max(1, recipe.anchors * budget // recipe.token_budget)}
        if config.max_length and config.max_length > budget:
            change["max_length"] = budget
        changes.append(change)
        budget //= 2
    changes += [{"layers": layers} for layers in (3, 1) if layers < recipe.layers]
    return changes


def _try_options(estimator: Estimator, options: dict[str, Any]) -> list[str]:
    """Return `options` as flags, with the ranks that go with them, if the run then fits."""
    source = estimator.source
    cluster = estimator.cluster._replace(num_devices=estimator.candidates()[0].layout.size)
    try:
        config = with_hardware_defaults(replace(estimator.config, **options), source, cluster.device)
        recipe, spec = choose_recipe(config, source, cluster.device.is_gpu)
    except InputError:  # the GPU has no FP8, say, or the initial checkpoint fixes the depth
        return []
    batches = estimator.batches._replace(longest_document=min(estimator.batches.longest_document, recipe.max_length))
    best = recommend(make_estimator(config, source, recipe, spec, cluster, batches).candidates())
    if best is None:
        return []
    if "target_ranks" in options:
        options = options | {"target_ranks": best.layout.num_targets, "drafter_ranks": best.layout.num_drafters}
    return [f"{flag(name)} {value}" for name, value in options.items() if value is not None]
