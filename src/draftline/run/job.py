"""Settle what a run is before any weights load: its recipe, its documents, and whether it may continue its folder."""

import json
import math
import shutil
from dataclasses import asdict, dataclass, replace
from typing import Any

from draftline.config import TrainConfig, flag, to_toml
from draftline.data.split import split_by_record
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats.zlab import from_config, to_config
from draftline.run.documents import gather_documents, repeatable_data
from draftline.run.folder import RunFolder
from draftline.run.recipe import DEFAULT_EPOCHS, Recipe, choose_recipe, fit_documents, given_options
from draftline.system.files import check_version, write_json, write_text
from draftline.system.hub import repeatable_name
from draftline.system.progress import log
from draftline.target.fingerprint import format_1_fingerprint
from draftline.target.source import Source

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Job:
    """All that a rank needs to know."""

    config: TrainConfig
    recipe: Recipe
    spec: DrafterSpec
    layout: Layout
    documents: str  # the store's folder

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose outputs make up a batch's features: the drafter's, and the teacher's last."""
        return self.spec.taps + (self.spec.num_target_layers - 1,) * self.recipe.loss_options.needs_teacher

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"spec": to_config(self.spec)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        parts = json.loads(text)
        config, recipe, layout = TrainConfig(**parts["config"]), Recipe(**parts["recipe"]), Layout(**parts["layout"])
        return cls(config, recipe, from_config(parts["spec"]), layout, parts["documents"])


def find_recipe(config: TrainConfig, source: Source, on_gpu: bool) -> tuple[Recipe, DrafterSpec]:
    """When a run resumes, options left open keep the values that it began with."""
    folder = RunFolder(config.out)
    if not (earlier := _read_identity(folder)):
        return choose_recipe(config, source, on_gpu)
    recipe = Recipe(**earlier["recipe"])
    changed = {name: value for name, value in given_options(config).items() if value != getattr(recipe, name)}
    if changed:
        raise _refusal(folder, ", ".join(f"{flag(n)} was {getattr(recipe, n)} and is {v}" for n, v in changed.items()))
    return recipe, from_config(earlier["drafter"])


def resolve_job(config: TrainConfig, source: Source, layout: Layout, on_gpu: bool) -> Job:
    """Call with the run folder locked."""
    folder, (recipe, spec) = RunFolder(config.out), find_recipe(config, source, on_gpu)
    earlier, target = _read_identity(folder), format_1_fingerprint(source)
    if earlier and target != earlier["target"]:
        raise _refusal(folder, f"--target {config.target} has other weights than {earlier['target_name']} had")
    prepared = gather_documents(config, source, recipe.max_length, folder)
    store, data = prepared.folder, prepared.digest
    if earlier and data != earlier["data"]:
        shutil.rmtree(store)
        raise _refusal(folder, f"--data gives other documents than {', '.join(earlier['data_names'])} gave")
    recipe = fit_documents(recipe, Documents(store), may_shrink=not (earlier or on_gpu or config.token_budget))
    recipe = replace(recipe, batches_per_step=recipe.batches_per_step or layout.num_drafters)
    if config.epochs or not recipe.steps:
        batches = recipe.schedules(Documents(store), split_by_record(Documents(store)))[0].count_batches(
            config.epochs or DEFAULT_EPOCHS
        )
        steps = max(1, math.ceil(batches / recipe.batches_per_step))
        if earlier and steps != recipe.steps:
            raise _refusal(folder, f"--steps was {recipe.steps}, and --epochs {config.epochs} makes {steps}")
        recipe = replace(recipe, steps=steps)
    if recipe.batches_per_step % layout.num_drafters:
        log.warning(
            f"--batches-per-step {recipe.batches_per_step} does not divide among {layout.num_drafters} drafter ranks, "
            "so some of them idle in every step."
        )

    config = replace(
        config,
        **asdict(recipe),
        validate_every=config.validate_every or max(100, recipe.steps // 20),
        epochs=None,
        out=str(folder.path),
        target=repeatable_name(config.target),
        data=repeatable_data(config),
        target_ranks=layout.num_targets,
        drafter_ranks=layout.num_drafters,
    )
    identity = {"recipe": asdict(recipe), "drafter": to_config(spec), "target": target, "data": data}
    names = {"target_name": config.target, "data_names": config.data, "counts": prepared.counts()}
    write_json(folder.identity, {"format_version": FORMAT_VERSION, **identity, **names})
    write_text(folder.config, to_toml(config))
    for other in set(folder.documents.iterdir()) - {store}:
        shutil.rmtree(other, ignore_errors=True)
    return Job(config, recipe, spec, layout, str(store))


def _read_identity(folder: RunFolder) -> dict[str, Any] | None:
    """What the folder's run was started with. A run that has saved nothing yet binds nobody."""
    if not folder.has_results():
        return None
    try:
        identity = json.loads(folder.identity.read_bytes())
        version = identity["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder.identity} is missing or damaged, so the run there cannot be resumed. "
            "Restore it, or choose another --out."
        ) from error
    check_version(version, FORMAT_VERSION, folder.identity)
    return identity


def _refusal(folder: RunFolder, difference: str) -> InputError:
    return InputError(
        f"Cannot resume the run in {folder.path}: {difference}. "
        f"Repeat it with --config {folder.config}, or start a new one with another --out."
    )
