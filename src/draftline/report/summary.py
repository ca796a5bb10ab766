"""The words that a command ends with."""

import textwrap

from draftline.evaluate import Evaluation
from draftline.regenerate import Regeneration
from draftline.train import TrainResult


def describe_training(result: TrainResult) -> str:
    lines = [f"Drafter: {result.drafter}"]
    if result.acceptance_length is not None:
        lines.append(f"Acceptance length: {result.acceptance_length:.3f}")
    for engine, commands in result.serve_commands.items():
        lines += ["", f"Serve it with {engine}:", textwrap.indent(commands, "  ")]
    return "\n".join(lines)


def describe_evaluation(result: Evaluation) -> str:
    same = {True: "yes", False: "NO", None: "not compared when sampling"}[result.lossless]
    if result.lossless is False and result.precision != "fp32":
        same += f" ({result.precision} rounding can flip a near tie; --precision fp32 tells that from a fault)"
    return "\n".join(
        [
            f"Acceptance length: {result.acceptance_length:.3f} "
            f"({result.tokens:,} tokens in {result.rounds:,} rounds, {result.prompts:,} prompts)",
            *(f"  {name}: {length:.3f}" for name, length in result.by_source.items() if length is not None),
            "Accepted by slot: " + " ".join(f"{share:.0%}" for share in result.by_slot),
            f"Speed-up in this process: {result.speedup:.2f}x (an engine's will differ)",
            f"Same text as without the drafter: {same}",
        ]
    )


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
