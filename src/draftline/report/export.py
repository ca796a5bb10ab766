"""What `export` returns and prints, and the model card of what it wrote."""

import json
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from draftline.drafter.spec import DrafterSpec
from draftline.engine.families import ENGINES
from draftline.report.card import model_card
from draftline.report.run import Run

_SECTION = "\n## "


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    """Where an export is, and how to serve it."""

    path: Path
    format: str
    url: str | None  # of the repository, with --push
    serve_commands: dict[str, str]  # by engine; only those that draft as the drafter was trained to


def describe_export(result: ExportResult) -> str:
    """Write where the export is, and end with the commands that serve it."""
    lines = [f"Drafter: {result.path}"]
    if result.url:
        lines.append(f"Uploaded to: {result.url}")
    for engine, commands in result.serve_commands.items():
        lines += ["", f"Serve it with {engine}:", textwrap.indent(commands, "  ")]
    return "\n".join(lines)


def export_card(spec: DrafterSpec, run: Run | None, public_target: str | None, commands: dict[str, str]) -> str:
    """A model card with these serving commands, and with the figures of the run if there is one."""
    if run is None:
        sections = [_introduction(spec, public_target)]
    else:
        if public_target:
            run = replace(run, config=replace(run.config, target=public_target))
        # The run's own commands are those for the z-lab layout.
        sections = [section for section in model_card(run).split(_SECTION) if not _is_about_an_engine(section)]
    for engine, command in commands.items():
        sections.append(f"{engine}\n\n{textwrap.indent(command, '    ')}\n")
    return _SECTION.join(sections)


def _is_about_an_engine(section: str) -> bool:
    title = section.partition("\n")[0]
    return title in ENGINES


def _introduction(spec: DrafterSpec, public_target: str | None) -> str:
    """What can be said of a drafter without its run."""
    metadata = ["tags: [dflash, speculative-decoding, draftline]"]
    title = f"# A {spec.architecture.title} drafter"
    if public_target:
        metadata.append(f"base_model: {json.dumps(public_target)}")
        title += f" for {public_target}"
    summary = (
        f"It has {len(spec.patterns)} layers and proposes {spec.num_drafts} tokens at a time, which its target "
        "verifies. It borrows the target's embedding and head, and is of no use without them."
    )
    return "\n".join(["---", *metadata, "---", "", title, "", summary, ""])
