"""The export's model card. It may be published, so it has no path, no name from the data and none of its text."""

import json
import textwrap
from pathlib import Path

from draftline.drafter.arch import ARCHITECTURES, DEFAULT_ARCHITECTURE
from draftline.report.run import Run
from draftline.report.served import ServedFigures
from draftline.report.serving import caveats, commands_for
from draftline.report.speeds import SPEED_HEADER, describe_stored_setting, speed_rows, verdicts


def model_card(run: Run) -> str:
    """The text of the README.md beside a run's drafter."""
    config = run.config
    public_target = _public_name(config.target)
    adapter = None
    if config.adapter:
        adapter = _public_name(config.adapter) or "ADAPTER"
    lines = [
        *_heading(run, public_target),
        "",
        f"It has {config.layers} layers and proposes blocks of {config.block_size} tokens, which its target verifies. "
        "It borrows the target's embedding and head, and is of no use without them.",
        "",
        *_table(run),
        "",
        "Acceptance length is the tokens produced for each verification. It varies with the prompts.",
    ]
    for caveat in caveats(run):
        lines += ["", caveat]
    if run.served:
        lines += _served_section(run.served)
    for engine, commands in commands_for(run, public_target or "TARGET", Path("DRAFTER"), adapter).items():
        lines += ["", f"## {engine}", "", textwrap.indent(commands, "    ")]
    return "\n".join(lines) + "\n"


def _public_name(name: str | None) -> str | None:
    """`name` if it is a Hugging Face name. A resolved config's folders are absolute."""
    if name is None or Path(name).is_absolute():
        return None
    return name


def _heading(run: Run, public_target: str | None) -> list[str]:
    """The metadata that the Hugging Face Hub reads, and the title."""
    architecture = ARCHITECTURES[run.config.architecture or DEFAULT_ARCHITECTURE.name]
    metadata = ["tags: [dflash, speculative-decoding, draftline]"]
    title = f"# A {architecture.title} drafter"
    if public_target:
        metadata.append(f"base_model: {json.dumps(public_target)}")
        title += f" for {public_target}"
        if public_adapter := _public_name(run.config.adapter):
            title += f" with the adapter {public_adapter}"
    return ["---", *metadata, "---", "", title]


def _served_section(figures: ServedFigures) -> list[str]:
    """What `eval --engine vllm` measured."""
    rows = [SPEED_HEADER, ["---"] * len(SPEED_HEADER), *speed_rows(figures.engine)]
    table = [f"| {' | '.join(row)} |" for row in rows]
    sentences = [verdict.sentence for verdict in verdicts(figures.engine)]
    return ["", "## Served speed", "", describe_stored_setting(figures), "", *table, "", " ".join(sentences)]


def _table(run: Run) -> list[str]:
    """The drafter's results and how it was trained."""
    config = run.config
    held_out = run.validation
    rows = {}
    if run.measured is not None:
        rows["Acceptance length, by greedy decoding of held-out prompts"] = f"{run.measured:.3f}"
    if interval := run.measured_interval:
        rows["Its 95% interval over the prompts"] = f"{interval.low:.2f} to {interval.high:.2f}"
    if run.measured_ngram is not None:
        rows["Prompt lookup (n-gram) on the same prompts"] = f"{run.measured_ngram:.3f}"
    if held_out:
        label = f"Acceptance length on held-out answers ({held_out['rounds']:,} rounds)"
        rows[label] = f"{held_out['acceptance_length']:.3f}"
        rows["Rounds that got past slot 1, 2, ..."] = " ".join(f"{share:.0%}" for share in held_out["by_slot"])
    rows["Data"] = f"{run.counts['kept']:,} records, {run.counts['tokens']:,} tokens"
    rows["Steps"] = f"{held_out.get('step', run.step):,} of {config.steps:,}"
    if config.init_from:
        rows["Steps"] += ", from another drafter"
    rows["Recipe"] = f"{config.optimizer}, {config.loss} loss, {config.slot_weights} slot weights, {config.precision}"
    return ["| | |", "|---|---|", *(f"| {label} | {value} |" for label, value in rows.items())]
