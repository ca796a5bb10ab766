"""The results of `eval --engine vllm` in words and table rows, for the terminal, the report and the model card."""

from typing import NamedTuple

from draftline.evaluate.result import EngineComparison, Trial
from draftline.report.served import ServedFigures
from draftline.report.text import optional

SPEED_HEADER = ("Drafting", "Concurrency", "Tokens/s", "ms/token", "ms/step", "Speed-up", "95% interval", "Same text")


class Verdict(NamedTuple):
    """What is fastest at one or more concurrencies."""

    sentence: str
    trial: Trial


def describe_setting(engine: EngineComparison) -> str:
    """Say where and how the servers ran."""
    device = engine.device
    if engine.tensor_parallel > 1:
        device = f"{engine.tensor_parallel} x {device}"
    sampling = "greedy"
    if engine.temperature:
        sampling = f"at temperature {engine.temperature:g}"
    return (
        f"vLLM {engine.version} on {device}, {sampling}, up to {engine.max_new_tokens:,} new tokens, "
        "without prefix caching."
    )


def describe_stored_setting(figures: ServedFigures) -> str:
    """The same for a run's figures, whose reader did not see the command."""
    setting = f"{describe_setting(figures.engine)} There were {figures.prompts:,} prompts."
    if figures.has_engine_args:
        setting += " Every server had further flags from --engine-args."
    return setting


def speed_rows(engine: EngineComparison) -> list[list[str]]:
    """A row under `SPEED_HEADER` for each concurrency and trial."""
    rows = []
    for column in range(len(engine.best)):
        for trial in engine.trials:
            speed = trial.speeds[column]
            row = [
                trial.label,
                str(speed.concurrency),
                f"{speed.tokens_per_second:,.1f}",
                optional(speed.ms_per_token, ".2f"),
                optional(speed.ms_per_step, ".2f"),
            ]
            if trial.num_drafts:
                interval = f"{speed.speedup_low:.2f} to {speed.speedup_high:.2f}"
                row += [f"{speed.speedup:.2f}x", interval, optional(speed.same_text, ".0%")]
            else:
                row += ["-", "-", "-"]
            rows.append(row)
    return rows


def verdicts(engine: EngineComparison) -> list[Verdict]:
    """One for each trial that is the best somewhere."""
    columns_by_trial: dict[int, list[int]] = {}
    for column, best in enumerate(engine.best):
        columns_by_trial.setdefault(best.trial, []).append(column)
    return [_verdict(engine.trials[index], columns) for index, columns in columns_by_trial.items()]


def _verdict(trial: Trial, columns: list[int]) -> Verdict:
    speeds = [trial.speeds[column] for column in columns]
    where = "At concurrency " + ", ".join(str(speed.concurrency) for speed in speeds)
    gains = ", ".join(f"{speed.speedup:.2f}x" for speed in speeds)
    if trial.drafter:
        return Verdict(f"{where}, the fastest is {trial.label} ({gains}).", trial)
    if trial.num_drafts:
        return Verdict(f"{where}, a free baseline wins: {trial.label} ({gains}), which needs no training.", trial)
    return Verdict(f"{where}, nothing is clearly faster than no drafter.", trial)
