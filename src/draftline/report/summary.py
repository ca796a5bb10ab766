"""The words that a command ends with."""

import textwrap

from draftline.evaluate.local import Score
from draftline.evaluate.result import Evaluation
from draftline.evaluate.served import Served
from draftline.generate.task import Regeneration
from draftline.report.text import table
from draftline.run.result import TrainResult


def describe_training(result: TrainResult) -> str:
    lines = [f"Drafter: {result.drafter}", f"Report: {result.report}"]
    if result.acceptance_length is not None:
        lines.append(f"Acceptance length: {result.acceptance_length:.3f}")
    for engine, commands in result.serve_commands.items():
        lines += ["", f"Serve it with {engine}:", textwrap.indent(commands, "  ")]
    return "\n".join(lines)


def describe_evaluation(result: Evaluation) -> str:
    parts = [f"Prompts: {result.prompts:,}"]
    parts += [_describe_scores(result.drafters)] if result.drafters else []
    parts += [_describe_served(result.served)] if result.served else []
    return "\n\n".join(parts)


def _describe_scores(scores: list[Score]) -> str:
    sources = [name if name.isprintable() else ascii(name) for name in scores[0].by_source]
    rows = [
        [
            score.drafter,
            str(score.block_size),
            *("-" if one is None else f"{one:.3f}" for one in (score.acceptance_length, *score.by_source.values())),
            f"{score.speedup:.2f}x",
            {True: "yes", False: "NO", None: "-"}[score.lossless],
        ]
        for score in scores
    ]
    lines = [table(["Drafter", "Block", "Acceptance length", *sources, "In-process speed-up", "Same text"], rows), ""]
    for score in scores:
        which = f" ({score.drafter}, block {score.block_size})" * (len(scores) > 1)
        lines.append(f"Accepted by slot{which}: " + " ".join(f"{share:.0%}" for share in score.by_slot))
    lines.append("The speed-up is that of a plain loop in this process. --server measures an engine's.")
    if scores[0].precision != "fp32" and any(score.lossless is False for score in scores):
        lines.append(f"{scores[0].precision} rounding can flip a near tie; --precision fp32 tells that from a fault.")
    return "\n".join(lines)


def _describe_served(results: list[Served]) -> str:
    rows = [
        [
            str(one.concurrency),
            f"{one.requests:,}",
            f"{one.tokens_per_second:,.1f}",
            f"{one.baseline_tokens_per_second:,.1f}",
            f"{one.speedup:.2f}x",
            "-" if one.same_text is None else f"{one.same_text:.0%}",
        ]
        for one in results
    ]
    return table(["Concurrency", "Requests", "Tokens/s", "Baseline tokens/s", "Served speed-up", "Same text"], rows)


def describe_regeneration(result: Regeneration) -> str:
    lines = [f"Wrote {result.kept:,} of {result.records:,} records to {result.out}."]
    if result.cut:
        lines.append(f"{result.cut:,} end in an answer that was cut at the length limit (see --max-new-tokens).")
    if result.without_token_ids:
        lines.append(
            f"{result.without_token_ids:,} have no token ids from the server, and will be tokenised from text."
        )
    for reason, count in result.dropped.items():
        lines.append(f"Dropped {count:,}: {reason}. The first is {result.dropped_at[reason][0]}.")
    return "\n".join(lines)
