"""Settle what a run is before any weights load: its recipe, its documents, and whether it may continue its folder."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from draftline.config import TrainConfig, to_toml
from draftline.data.held_out import split_as_given
from draftline.data.split import FORMER_MAX_HELD_OUT, Split, split_by_content, split_by_record
from draftline.data.store import Documents
from draftline.distributed.layout import Layout
from draftline.drafter.spec import DrafterSpec
from draftline.errors import InputError
from draftline.formats.zlab import from_config, to_config
from draftline.run import checkpoints, exported, extension, outputs, ownership, resume
from draftline.run.adoption import adopt
from draftline.run.documents import Announce, RunData, gather_documents, repeatable_names
from draftline.run.folder import RunFolder
from draftline.run.identity import FORMAT_VERSION, Identity, SplitRule, find_identity, write_identity
from draftline.run.launches import describe_launch
from draftline.run.recipe import DEFAULT_EPOCHS, Recipe, choose_recipe, fit_documents
from draftline.run.secrets import without_secrets
from draftline.system.hub import repeatable_name
from draftline.system.progress import log
from draftline.target.fingerprint import fingerprint
from draftline.target.source import Source


@dataclass(frozen=True)
class Job:
    """All that a rank needs to know."""

    config: TrainConfig
    recipe: Recipe
    spec: DrafterSpec
    layout: Layout
    documents: str  # the store's folder
    split: SplitRule = "content-256"
    first_held_out_record: int = 0  # under the rule "given"
    target_fingerprint: str = ""  # on the main rank's node
    sound_checkpoint: int = 0  # the step of one that has just been verified
    launch: dict[str, Any] = field(default_factory=dict)  # its record for run.json

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config.out)

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose outputs make up a batch's features: the drafter's, and the teacher's last."""
        if self.recipe.loss_options.needs_teacher:
            return (*self.spec.taps, self.spec.num_target_layers - 1)
        return self.spec.taps

    def split_documents(self, documents: Documents) -> Split:
        return _split(documents, self.split, self.first_held_out_record)

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"spec": to_config(self.spec)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Job":
        parts = json.loads(text)
        parts["config"] = TrainConfig(**parts["config"])
        parts["recipe"] = Recipe(**parts["recipe"])
        parts["spec"] = from_config(parts["spec"])
        parts["layout"] = Layout(**parts["layout"])
        return cls(**parts)


def find_recipe(config: TrainConfig, source: Source, on_gpu: bool) -> tuple[Recipe, DrafterSpec]:
    """The recipe and the drafter's shape. When a run resumes, options left open keep the values that it began with."""
    folder = RunFolder(config.out)
    earlier = resume.find_run_to_resume(folder)
    if earlier is None:
        if config.extend:
            raise extension.no_run_to_extend(folder)
        return choose_recipe(config, source, on_gpu)
    recipe = Recipe(**earlier.recipe)
    resume.check_options(folder, recipe, config)
    resume.check_data_options(folder, earlier, config)
    extension.check_length(folder, recipe, config, config.steps or recipe.steps)
    return recipe, from_config(earlier.drafter)


def resolve_job(
    config: TrainConfig, source: Source, layout: Layout, on_gpu: bool, announce: Announce | None = None
) -> Job:
    """Make the documents, work out every open option, and write run.json and config.toml.

    Call with the run folder locked. Those two files are written last, so that a refusal leaves them as they were.
    """
    folder = RunFolder(config.out)
    earlier = resume.find_run_to_resume(folder)
    recipe, spec = find_recipe(config, source, on_gpu)
    if earlier:
        resume.check_target(folder, earlier, source)
    if not (folder.result.exists() and folder.drafter_weights.exists()):  # a finished run exports nothing
        exported.check_replaceable(folder)
    sound_checkpoint = checkpoints.find_newest(folder)
    target_fingerprint = fingerprint(source)
    split = _choose_split_rule(config, earlier)

    earlier_stores = ownership.find_stores(folder)
    try:
        run_data = gather_documents(config, source, recipe.max_length, folder, None if earlier else announce)
        if earlier:
            resume.check_documents(folder, earlier, run_data.data, run_data.validation)
        documents = Documents(run_data.folder)
        source.check_token(int(documents.all_tokens.max()))
        recipe = fit_documents(recipe, documents, may_shrink=not (earlier or on_gpu or config.token_budget))
        recipe = replace(recipe, batches_per_step=recipe.batches_per_step or layout.num_drafters)
        steps = config.steps or recipe.steps
        if config.epochs or not steps:
            steps = _count_steps(recipe, run_data, split, config.epochs or DEFAULT_EPOCHS)
        if earlier:
            recipe = extension.extend(folder, recipe, config, steps, steps_done=sound_checkpoint)
        else:
            recipe = replace(recipe, steps=steps)
    except InputError:
        ownership.remove_stores(folder, keep=earlier_stores)
        raise

    if recipe.batches_per_step % layout.num_drafters:
        log.warning(
            f"--batches-per-step {recipe.batches_per_step} does not divide among {layout.num_drafters} drafter ranks, "
            "so some of them idle in every step."
        )
    job = Job(
        config=_resolve_config(config, source, recipe, layout),
        recipe=recipe,
        spec=spec,
        layout=layout,
        documents=str(run_data.folder),
        split=split,
        first_held_out_record=run_data.first_held_out_record,
        target_fingerprint=target_fingerprint,
        sound_checkpoint=sound_checkpoint,
        launch=describe_launch(config, layout),
    )
    _write_down(job, run_data, earlier)
    return job


def _choose_split_rule(config: TrainConfig, earlier: Identity | None) -> SplitRule:
    if earlier:
        return earlier.split
    if config.validation_data:
        return "given"
    return "content-256"


def _split(documents: Documents, rule: SplitRule, first_held_out_record: int) -> Split:
    if rule == "given":
        return split_as_given(documents, first_held_out_record)
    if rule == "record":
        return split_by_record(documents)
    if rule == "content":
        return split_by_content(documents, FORMER_MAX_HELD_OUT)
    return split_by_content(documents)


def _count_steps(recipe: Recipe, run_data: RunData, rule: SplitRule, epochs: float) -> int:
    documents = Documents(run_data.folder)
    training, _ = recipe.schedules(documents, _split(documents, rule, run_data.first_held_out_record))
    return max(1, math.ceil(training.count_batches(epochs) / recipe.batches_per_step))


def _resolve_config(config: TrainConfig, source: Source, recipe: Recipe, layout: Layout) -> TrainConfig:
    """`config` with every value that the run has chosen, and with paths that hold in any working folder."""
    adapter = None
    if source.adapter is not None:
        adapter = repeatable_name(source.adapter.name)
    validation_data = None
    if config.validation_data:
        validation_data = repeatable_names(config.validation_data)
    target_ranks = layout.num_targets
    if layout.engine_gpus:  # the flag counts the engines' GPUs, and 0 gives them all that the ranks leave
        target_ranks = config.target_ranks or 0
    options = asdict(recipe)
    del options["extensions"]
    return replace(
        config,
        **options,
        validate_every=config.validate_every or max(100, extension.first_length(recipe) // 20),
        epochs=None,
        extend=False,
        out=str(RunFolder(config.out).path),
        target=repeatable_name(source.name),  # the base, if --target was an adapter
        adapter=adapter,
        data=repeatable_names(config.data),
        validation_data=validation_data,
        target_ranks=target_ranks,
        drafter_ranks=layout.num_drafters,
    )


def _write_down(job: Job, run_data: RunData, earlier: Identity | None) -> None:
    """Write run.json and config.toml, and remove the stores of documents that the run does not use."""
    folder = job.folder
    if present := find_identity(folder):
        adopt(folder, present)
    if earlier and job.recipe.steps != earlier.recipe["steps"]:
        # run.json makes the extension. Until it does, config.toml asks for it, so that it holds after any kill.
        _write_config(folder, replace(job.config, extend=True))
        outputs.discard(folder, folder.result)
    identity = Identity(
        format_version=FORMAT_VERSION,
        recipe=asdict(job.recipe),
        drafter=to_config(job.spec),
        target=job.target_fingerprint,
        data=run_data.data.digest,
        target_name=job.config.target,
        adapter_name=job.config.adapter,
        data_names=list(job.config.data),
        validation_data=run_data.validation.digest if run_data.validation else None,
        validation_names=list(job.config.validation_data or ()),
        max_records=job.config.max_records,
        counts=run_data.counts(),
        split=job.split,
        out=job.config.out,
        launches=earlier.launches if earlier else [],
    )
    write_identity(folder, identity)
    _write_config(folder, job.config)
    if not folder.documents.is_symlink():  # behind a link, other stores may be other runs'
        ownership.remove_stores(folder, keep=run_data.stores())


def _write_config(folder: RunFolder, config: TrainConfig) -> None:
    outputs.write(folder, folder.config, to_toml(without_secrets(config)))
