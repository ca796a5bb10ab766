"""What `train`, `eval` and `regenerate` print when they end."""

import textwrap

from draftline.evaluate.local import Score
from draftline.evaluate.result import Evaluation
from draftline.evaluate.served import Served
from draftline.generate.task import Regeneration
from draftline.report.text import optional, table
from draftline.run.result import TrainResult


def describe_training(result: TrainResult) -> str:
    """Write where the drafter is, how good it is, and how to serve it."""
    lines = [f"Drafter: {result.drafter}", f"Report: {result.report}"]
    if result.acceptance_length is not None:
        lines.append(f"Acceptance length: {result.acceptance_length:.3f}")
    for engine, commands in result.serve_commands.items():
        lines += ["", f"Serve it with {engine}:", textwrap.indent(commands, "  ")]
    return "\n".join(lines)


def describe_evaluation(result: Evaluation) -> str:
    """Write a table for the drafters that were decoded in this process, and one for the servers."""
    parts = [f"Prompts: {result.prompts:,}"]
    if result.drafters:
        parts.append(_describe_scores(result.drafters))
    if result.served:
        parts.append(_describe_served(result.served))
    return "\n\n".join(parts)


def _describe_scores(scores: list[Score]) -> str:
    sources = [name if name.isprintable() else ascii(name) for name in scores[0].by_source]
    header = ["Drafter", "Block", "Acceptance length", *sources, "In-process speed-up", "Same text"]
    lines = [table(header, [_score_row(score) for score in scores]), ""]
    for score in scores:
        label = "Accepted by slot"
        if len(scores) > 1:
            label += f" ({score.drafter}, block {score.block_size})"
        shares = " ".join(f"{share:.0%}" for share in score.by_slot)
        lines.append(f"{label}: {shares}")
    lines.append("The speed-up is that of a plain loop in this process. --server measures an engine's.")
    if scores[0].precision != "fp32" and any(score.lossless is False for score in scores):
        lines.append(f"{scores[0].precision} rounding can flip a near tie; --precision fp32 tells that from a fault.")
    return "\n".join(lines)


def _score_row(score: Score) -> list[str]:
    same_text = "-"
    if score.lossless is not None:
        same_text = "yes" if score.lossless else "NO"
    return [
        score.drafter,
        str(score.block_size),
        f"{score.acceptance_length:.3f}",
        *(optional(length, ".3f") for length in score.by_source.values()),
        f"{score.speedup:.2f}x",
        same_text,
    ]


def _describe_served(results: list[Served]) -> str:
    rows = [
        [
            str(result.concurrency),
            f"{result.requests:,}",
            f"{result.tokens_per_second:,.1f}",
            f"{result.baseline_tokens_per_second:,.1f}",
            f"{result.speedup:.2f}x",
            optional(result.same_text, ".0%"),
        ]
        for result in results
    ]
    return table(["Concurrency", "Requests", "Tokens/s", "Baseline tokens/s", "Served speed-up", "Same text"], rows)


def describe_regeneration(result: Regeneration) -> str:
    """Write how many records were answered, and what became of the others."""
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
