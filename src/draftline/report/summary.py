"""What `train`, `eval` and `regenerate` print when they end."""

import textwrap

from draftline.engine.serving import runnable
from draftline.evaluate.figures import ByContext, ContextScore, Interval
from draftline.evaluate.local import NgramScore, Score
from draftline.evaluate.result import EngineComparison, Evaluation
from draftline.evaluate.served import Served
from draftline.generate.task import Regeneration
from draftline.report.run import read_run
from draftline.report.serving import caveats, eval_command
from draftline.report.speeds import SPEED_HEADER, describe_setting, speed_rows, verdicts
from draftline.report.text import context_label, optional, table
from draftline.run.folder import RunFolder
from draftline.run.result import TrainResult


def describe_training(result: TrainResult) -> str:
    """Write where the drafter is, how good it is, and how to serve it."""
    lines = [f"Drafter: {result.drafter}", f"Report: {result.report}"]
    if result.acceptance_length is not None:
        lines.append(f"Acceptance length: {result.acceptance_length:.3f}")
        lines += _qualify_acceptance(result)
    for engine, commands in runnable(result.serve_commands).items():
        lines += ["", f"Serve it with {engine}:", textwrap.indent(commands, "  ")]
    return "\n".join([*lines, *_next_steps(RunFolder(result.report.parent))])


def _qualify_acceptance(result: TrainResult) -> list[str]:
    """The lines on how sure the closing figure is, and on what it has to beat."""
    if result.acceptance_interval:
        lines = [f"  95% interval: {_describe_interval(result.acceptance_interval)}, over {result.prompts:,} prompts"]
    else:
        lines = ["  Too few prompts for an interval."]
    if result.ngram_acceptance_length is not None:
        lines.append(f"  Prompt lookup (n-gram), which needs no training: {result.ngram_acceptance_length:.3f}")
    if by_context := _describe_contexts({"Acceptance length": result.by_context}):
        lines += ["", textwrap.indent(by_context, "  ")]
    return lines


def _describe_contexts(columns: dict[str, ByContext]) -> str | None:
    """A table with a row for each context length and a column for each way to draft. None if there is one length."""
    bounds = sorted(set().union(*columns.values()), key=int)
    if len(bounds) < 2:
        return None
    rows = []
    for bound in bounds:
        groups = [by_context.get(bound) for by_context in columns.values()]
        num_prompts = max(group.prompts for group in groups if group)
        rows.append([context_label(bound), f"{num_prompts:,}", *map(_context_cell, groups)])
    return table(["Context length", "Prompts", *columns], rows)


def _context_cell(group: ContextScore | None) -> str:
    if group is None:
        return "-"
    if group.acceptance_interval is None:
        return f"{group.acceptance_length:.3f}"
    return f"{group.acceptance_length:.3f} ({_describe_interval(group.acceptance_interval)})"


def _describe_interval(interval: Interval | None) -> str:
    if interval is None:
        return "-"
    return f"{interval.low:.2f} to {interval.high:.2f}"


def _next_steps(folder: RunFolder) -> list[str]:
    """The lines on where the drafter cannot be served, and on how to measure it where it can."""
    try:
        run = read_run(folder)
    except (OSError, ValueError):  # writing the report has warned of this
        return []
    lines = []
    for caveat in caveats(run):
        lines += ["", caveat]
    if command := eval_command(run):
        lines += ["", "Measure the served speed-up, on a file of prompts that it was not trained on:", f"  {command}"]
    return lines


def describe_evaluation(result: Evaluation) -> str:
    """Write a table for the drafters that were decoded in this process, and one for the servers."""
    parts = [f"Prompts: {result.prompts:,}"]
    by_context = _describe_contexts(_context_columns(result))
    if result.engine:
        return "\n\n".join([*parts, *_describe_engine(result.engine, by_context)])
    if result.drafters:
        parts.append(_describe_scores(result.drafters, result.ngram))
    if by_context:
        parts.append(by_context)
    if result.served:
        parts.append(_describe_served(result.served))
    return "\n\n".join(parts)


def _context_columns(result: Evaluation) -> dict[str, ByContext]:
    columns = {f"{score.drafter}, block {score.block_size}": score.by_context for score in result.drafters}
    if result.ngram:
        columns["n-gram"] = result.ngram.by_context
    return columns


def _describe_engine(engine: EngineComparison, by_context: str | None) -> list[str]:
    """The paragraphs on our own servers. They end with what to deploy."""
    parts = [describe_setting(engine), table(SPEED_HEADER, speed_rows(engine)), _describe_acceptance(engine)]
    if by_context:
        parts.append(f"{by_context}\nvLLM does not count by context length, so these acceptance lengths are ours.")
    notes = [*engine.warnings, f"The servers' logs are in {engine.logs}."]
    speeds = [speed for trial in engine.trials for speed in trial.speeds]
    if any(speed.same_text not in (None, 1) for speed in speeds):
        notes.insert(0, "In 16 bits, rounding varies with the batch and can flip a near tie, so some texts differ.")
    parts.append("\n".join(notes))
    for verdict in verdicts(engine):
        parts.append(f"{verdict.sentence} Deploy it with:\n  {verdict.trial.command}")
    return parts


def _describe_acceptance(engine: EngineComparison) -> str:
    drafting = engine.trials[1:]
    rows = []
    for trial in drafting:
        lengths = (trial.acceptance_length, trial.teacher_forced_acceptance_length, trial.engine_acceptance_length)
        rows.append([trial.label, *(optional(length, ".3f") for length in lengths)])
    lines = [table(["Acceptance length", "Served", "Ours", "As vLLM logs it"], rows), ""]
    for trial in drafting:
        if trial.by_slot:
            shares = " ".join(f"{share:.0%}" for share in trial.by_slot)
            lines.append(f"Accepted by slot ({trial.label}): {shares}")
    lines.append("vLLM's own figure counts drafts past the end of an answer, and leaves out steps without a draft.")
    return "\n".join(lines)


def _describe_scores(scores: list[Score], ngram: NgramScore | None) -> str:
    sources = [name if name.isprintable() else ascii(name) for name in scores[0].by_source]
    header = ["Drafter", "Block", "Acceptance length", "95% interval", *sources, "In-process speed-up", "Same text"]
    rows = [_score_row(score) for score in scores]
    if ngram:
        rows.append(["n-gram (no training)", "-", *_acceptance_cells(ngram), "-", "-"])
    lines = [table(header, rows), ""]
    for score in scores:
        label = "Accepted by slot"
        if len(scores) > 1:
            label += f" ({score.drafter}, block {score.block_size})"
        shares = " ".join(f"{share:.0%}" for share in score.by_slot)
        lines.append(f"{label}: {shares}")
    lines.append("The speed-up is that of a plain loop in this process. --engine vllm measures an engine's.")
    if scores[0].precision != "fp32" and any(score.lossless is False for score in scores):
        lines.append(f"{scores[0].precision} rounding can flip a near tie; --precision fp32 tells that from a fault.")
    return "\n".join(lines)


def _score_row(score: Score) -> list[str]:
    same_text = "-"
    if score.lossless is not None:
        same_text = "yes" if score.lossless else "NO"
    return [score.drafter, str(score.block_size), *_acceptance_cells(score), f"{score.speedup:.2f}x", same_text]


def _acceptance_cells(score: Score | NgramScore) -> list[str]:
    by_source = [optional(length, ".3f") for length in score.by_source.values()]
    return [f"{score.acceptance_length:.3f}", _describe_interval(score.acceptance_interval), *by_source]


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
