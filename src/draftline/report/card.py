"""The export's model card. It may be published, so it has no path, no name from the data and none of its text."""

import json
import textwrap
from pathlib import Path

from draftline.engine.serving import serve_commands
from draftline.report.run import Run


def model_card(run: Run) -> str:
    config, held_out = run.config, run.validation
    public = None if Path(config.target).is_absolute() else config.target  # a resolved config's folders are absolute
    lines = ["---", "tags: [dflash, speculative-decoding, draftline]"]
    lines += [f"base_model: {json.dumps(public)}"] * bool(public)
    lines += [
        "---",
        "",
        f"# A {'DFlash2' if config.architecture == 'dflash2' else 'DFlash'} drafter" + f" for {public}" * bool(public),
        "",
        f"It has {config.layers} layers and proposes blocks of {config.block_size} tokens, which its target verifies. "
        "It borrows the target's embedding and head, and is of no use without them.",
        "",
        "| | |",
        "|---|---|",
    ]
    if run.measured is not None:
        lines.append(f"| Acceptance length, by greedy decoding of held-out prompts | {run.measured:.3f} |")
    if held_out:
        lines += [
            f"| Acceptance length on held-out answers ({held_out['rounds']:,} rounds) "
            f"| {held_out['acceptance_length']:.3f} |",
            f"| Rounds that got past slot 1, 2, ... | {' '.join(f'{share:.0%}' for share in held_out['by_slot'])} |",
        ]
    lines += [
        f"| Data | {run.counts['kept']:,} records, {run.counts['tokens']:,} tokens |",
        f"| Steps | {held_out.get('step', run.step):,} of {config.steps:,}"
        f"{', from another drafter' * bool(config.init_from)} |",
        f"| Recipe | {config.optimizer}, {config.loss} loss, {config.slot_weights} slot weights, {config.precision} |",
        "",
        "Acceptance length is the tokens produced for each verification. It varies with the prompts.",
    ]
    for engine, commands in serve_commands(public or "TARGET", Path("DRAFTER"), config.block_size or 0).items():
        lines += ["", f"## {engine}", "", textwrap.indent(commands, "    ")]
    return "\n".join(lines) + "\n"
