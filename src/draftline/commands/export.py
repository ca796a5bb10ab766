"""`draftline export`: write a drafter in an engine's format, and upload it if asked."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.config import ExportConfig, TargetOptions
from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import LLAMA_CPP, drafting_engines, serving_warning
from draftline.engine.model import ServedModel
from draftline.engine.serving import serve_commands
from draftline.errors import InputError
from draftline.formats.destination import check_destination, install
from draftline.formats.engines import differences
from draftline.formats.gguf_file import GgufFile, is_gguf, open_gguf
from draftline.formats.gguf_target import check_gguf_fit
from draftline.formats.reader import check_fit, load_as_stored, read_spec
from draftline.formats.upload import CARD, check_repository_name, upload
from draftline.formats.writers import FORMATS, Format
from draftline.report.export import ExportResult, export_card
from draftline.report.run import Run, read_run
from draftline.run.folder import RunFolder
from draftline.run.identity import find_identity
from draftline.run.outputs import is_edited
from draftline.system.files import write_text
from draftline.system.hub import repeatable_name
from draftline.system.progress import log
from draftline.target.serving import describe_served_model
from draftline.target.source import Source

_UNNAMED_TARGET = "TARGET"
_UNNAMED_ADAPTER = "ADAPTER"
_UNNAMED_GGUF_TARGET = "target.gguf"


def export(config: ExportConfig) -> ExportResult:
    """Write a drafter, or a run's, in another format, and upload it with `push`."""
    chosen = FORMATS[config.format]
    out = Path(config.out).expanduser().resolve()
    check_destination(out, is_folder=not chosen.is_gguf)
    if config.push:
        check_repository_name(config.push)
    spec = read_spec(config.drafter)
    run = _find_run(config.drafter)
    target = _open_target(config, run)
    spec = _fit_to(spec, target)
    if obstacles := chosen.obstacles(spec):
        raise InputError(
            f"{config.drafter} cannot be exported as {config.format}: {' and '.join(chosen.engines)} would not draft "
            f"as it was trained to, with {'; '.join(obstacles)}. Use --format z-lab."
        )
    serving = _plan_serving(chosen, spec, target, run)

    drafter = load_as_stored(config.drafter, spec)
    files = install(lambda path: chosen.write(drafter, target, path), out)
    if not chosen.is_gguf and not (out / CARD).exists():
        write_text(out / CARD, serving.card(run, "DRAFTER"))
    url = None
    if config.push:
        url = _push(config, serving, run, out, files)
    return ExportResult(path=out, format=config.format, url=url, serve_commands=serving.commands(out))


def _find_run(name: str) -> Run | None:
    """The run whose folder, or whose drafter/, is `name`."""
    path = Path(name).expanduser().absolute()
    if path.name == "drafter" and not (path / "run.json").exists():
        path = path.parent
    folder = RunFolder(path)
    if not folder.config.is_file() or find_identity(folder) is None:
        return None
    return read_run(folder)


def _open_target(config: ExportConfig, run: Run | None) -> Source | GgufFile | None:
    """--target, or else the run's. None if there is neither and the format can do without."""
    chosen = FORMATS[config.format]
    if config.target and is_gguf(config.target):
        if not chosen.is_gguf:
            raise InputError(f"--target is a file, which only --format gguf takes. Give {config.format} its folder.")
        return open_gguf(config.target)
    trust = config.trust_remote_code  # never the run's: its folder may come from someone else
    if config.target:
        return Source.open(TargetOptions(target=config.target, trust_remote_code=trust))
    if run is None:
        if chosen.needs_target:
            raise InputError(f"--format {config.format} needs the target, which only a run folder names. Add --target.")
        return None
    try:
        return Source.open(TargetOptions(target=run.config.target, adapter=run.config.adapter, trust_remote_code=trust))
    except InputError as error:
        if chosen.needs_target:
            raise InputError(f"{error} If the run's target has moved, give --target.") from error
        log.warning(f"{error} The commands lack the flags that depend on the target.")
        return None


def _fit_to(spec: DrafterSpec, target: Source | GgufFile | None) -> DrafterSpec:
    """Refuse the wrong target, and record the right one's depth, which not every drafter states."""
    if target is None:
        return spec
    if isinstance(target, GgufFile):
        return replace(spec, num_target_layers=check_gguf_fit(spec, target))
    check_fit(spec, target)
    return replace(spec, num_target_layers=target.text.num_hidden_layers)


@dataclass(frozen=True)
class _Serving:
    """Who can serve an export, with which target."""

    chosen: Format
    spec: DrafterSpec
    engines: list[str]
    target: str  # a Hugging Face name, an absolute folder or a placeholder
    gguf_target: str
    model: ServedModel | None
    adapter: str | None  # the target's

    def commands(self, drafter: Path) -> dict[str, str]:
        """Each engine's command for the export at `drafter`."""
        spec = self.spec
        commands = serve_commands(
            self.target,
            drafter,
            spec.block_size,
            self.model,
            architecture=spec.architecture.name,
            num_drafts=spec.num_drafts,
            adapter=self.adapter,
        )
        if self.chosen.is_gguf:
            models = ["-m", self.gguf_target, "-md", str(drafter)]
            drafting = ["--spec-type", "draft-dflash", "--spec-draft-n-max", str(spec.num_drafts)]  # any architecture
            commands[LLAMA_CPP] = shlex.join(["llama-server", *models, *drafting])
            if self.adapter:
                note = f"# {self.gguf_target} must have the adapter {self.adapter} merged in."
                commands[LLAMA_CPP] = f"{note}\n{commands[LLAMA_CPP]}"
        return {engine: commands[engine] for engine in self.engines}

    def card(self, run: Run | None, drafter: str) -> str:
        """The model card, which names no local path. `drafter` is what its commands call the export."""
        public_target = None
        if self.target != _UNNAMED_TARGET and not Path(self.target).is_absolute():
            public_target = self.target
        public = replace(self, target=public_target or _UNNAMED_TARGET, gguf_target=_UNNAMED_GGUF_TARGET)
        if self.adapter and Path(self.adapter).is_absolute():
            public = replace(public, adapter=_UNNAMED_ADAPTER)
        if self.model:  # its record of an adapter holds paths
            public = replace(public, model=replace(self.model, adapter=None))
        return export_card(self.spec, run, public_target, public.commands(Path(drafter)))


def _plan_serving(chosen: Format, spec: DrafterSpec, target: Source | GgufFile | None, run: Run | None) -> _Serving:
    """Leave out, with a warning, each engine that cannot serve this drafter for this target."""
    name = _UNNAMED_TARGET
    gguf_target = _UNNAMED_GGUF_TARGET
    model = None
    adapter = None
    engines = list(chosen.engines)
    if run:
        name = run.config.target
        adapter = run.config.adapter
    if isinstance(target, GgufFile):
        gguf_target = str(target.path)
    if isinstance(target, Source):
        name = repeatable_name(target.name)
        model = describe_served_model(target)
        if target.adapter:
            adapter = repeatable_name(target.adapter.name)
        engines = [engine for engine in engines if engine in drafting_engines(model.model_type)]
        if warning := serving_warning(model.model_type):
            log.warning(warning)
    for engine in list(engines):
        if found := differences(spec, engine):
            log.warning(f"{engine} would not draft as this drafter was trained to, with {'; '.join(found)}.")
            engines.remove(engine)
    return _Serving(chosen, spec, engines, name, gguf_target, model, adapter)


def _push(config: ExportConfig, serving: _Serving, run: Run | None, out: Path, files: list[Path]) -> str:
    """Upload the files of the export itself, whatever else lies beside them, and a new model card."""
    assert config.push is not None
    if run and is_edited(run.folder, run.folder.model_card):
        log.warning(f"Your edits to {run.folder.model_card} are not uploaded. `hf upload` can add that file.")
    contents: dict[str, Path | bytes] = {path.name: path for path in files}
    contents.update(serving.chosen.public_versions(out))

    def card(repository: str) -> str:
        if serving.chosen.is_gguf:  # llama.cpp is given the downloaded file
            return serving.card(run, out.name)
        return serving.card(run, repository)

    return upload(config.push, contents, card, config.public)
