"""What `draftline plan` prints, and `train` before it starts."""

from draftline.forecast.result import AnswersForecast, Forecast, LayoutForecast, StageForecast
from draftline.report.text import duration, optional, table

_MAX_ROWS = 10
_WRITERS = {"vllm": "vLLM", "builtin": "the built-in writer", "server": "your server"}
_HEADER = ["Layout", "Target GiB", "Drafter GiB", "Steps", "Step", "Tokens/s", "Time", "GPU-hours", ""]


def describe_forecast(forecast: Forecast) -> str:
    """Write the hardware, the size of the job, a table of layouts and the recommendation."""
    shown = _best_layouts(forecast)
    rows = [_row(layout, is_recommended=layout == forecast.recommended) for layout in shown]
    lines = [_describe_hardware(forecast), *_describe_job(forecast), "", table(_HEADER, rows), ""]
    if len(shown) < len(forecast.layouts):
        lines.append(f"--json lists all {len(forecast.layouts)} layouts.")
    if forecast.recommended:
        lines.append(_describe_recommendation(forecast.recommended))
    lines += ["", describe_bill(forecast)]
    if forecast.served:
        lines += ["", _describe_serving(forecast)]
    return "\n".join([*lines, "", *forecast.notes]).rstrip()


def describe_bill(forecast: Forecast) -> str:
    """Write the hours of each stage, and their sum."""
    assert forecast.stages
    answers = forecast.stages.answers
    stages = {"Features": forecast.stages.features, "Training": forecast.stages.training}
    if answers.answers:
        stages = {f"Answers ({_WRITERS[answers.writer]})": answers, **stages}
    rows = [_stage_row(name, stage) for name, stage in stages.items()]
    if answers.hours is not None:
        gpu_hours = sum(stage.gpu_hours or 0 for stage in stages.values())
        hours = answers.hours + (forecast.stages.training.hours or 0)
        rows.append(_stage_row("All", StageForecast(float(f"{gpu_hours:.3g}"), hours)))
    lines = [table(["Stage", "Time", "GPU-hours"], rows)]
    if answers.answers and forecast.gpus:
        lines.append(_compare_writers(answers))
    lines.append("Features and training go on together. Downloads, start-up, validation and saving come on top.")
    if saving := forecast.fp8_saving:
        lines.append(f"{' '.join(saving.options)} would save about {saving.share:.0%} of features and training.")
    return "\n".join(lines)


def _stage_row(name: str, stage: StageForecast) -> list[str]:
    if stage.hours is None:
        return [name, "does not fit", "-"]
    return [name, duration(3600 * stage.hours), optional(stage.gpu_hours, ",g")]


def _compare_writers(answers: AnswersForecast) -> str:
    parts = []
    for writer, gpu_hours in (("vllm", answers.gpu_hours_with_vllm), ("builtin", answers.gpu_hours_builtin)):
        cost = "does not fit" if gpu_hours is None else f"takes {gpu_hours:,g} GPU-hours"
        parts.append(f"{_WRITERS[writer]} {cost}")
    return f"For the answers, {' and '.join(parts)}."


def _describe_serving(forecast: Forecast) -> str:
    """A row for each shape of drafter, and a column for each concurrency."""
    rows: dict[str, list[str]] = {}
    for served in forecast.served:
        flags = f"--layers {served.layers} --block-size {served.block_size}"
        rows.setdefault(flags, [flags]).append(f"{served.break_even:.2f}")
    concurrencies = dict.fromkeys(served.concurrency for served in forecast.served)
    header = ["Break-even acceptance length", *(f"At concurrency {count}" for count in concurrencies)]
    first = forecast.served[0]
    return (
        f"{table(header, list(rows.values()))}\n"
        "In vLLM, the speed-up is the acceptance length over that figure. The first row is this run's: at an "
        f"acceptance length of 3, it gives {3 / first.break_even:.1f}x for one request."
    )


def _describe_hardware(forecast: Forecast) -> str:
    devices = forecast.card
    if forecast.gpus:
        devices = f"{forecast.gpus} x {devices}"
    origin = "measured here" if forecast.is_measured else "from nominal figures"
    rates = ", ".join(f"{rate:g} in {precision}" for precision, rate in forecast.card_tflops.items())
    return f"Hardware: {devices}, {forecast.card_memory_gib:g} GiB; TFLOP/s {origin}: {rates}"


def _describe_job(forecast: Forecast) -> list[str]:
    disk_parts = ", ".join(f"{name} {size:.2f}" for name, size in forecast.disk_gib.items() if name != "total")
    return [
        f"Drafter: {forecast.drafter_weights / 1e6:,.1f}M weights in {forecast.precision}; "
        f"the target runs in {forecast.target_precision}",
        f"Data: {forecast.tokens:,} tokens, {forecast.epochs:g} epochs",
        f"Disk: {forecast.disk_gib['total']:g} GiB ({disk_parts})",
    ]


def _describe_recommendation(best: LayoutForecast) -> str:
    cost = duration(3600 * best.hours)
    if best.gpu_hours:
        cost += f", {best.gpu_hours:,g} GPU-hours"
    return f"Recommended: --target-ranks {best.target_ranks} --drafter-ranks {best.drafter_ranks}: {cost}."


def _best_layouts(forecast: Forecast) -> list[LayoutForecast]:
    """The colocated layout, the recommended one, and the fastest that fit, in their order in the forecast."""

    def rank(layout: LayoutForecast) -> tuple[bool, bool, float]:
        return layout != forecast.recommended, not layout.fits, -layout.tokens_per_second

    best = sorted(forecast.layouts, key=rank)[: _MAX_ROWS - 1]
    return [layout for layout in forecast.layouts if not layout.target_ranks or layout in best]


def _row(layout: LayoutForecast, is_recommended: bool) -> list[str]:
    name = f"{layout.drafter_ranks} colocated"
    if layout.target_ranks:
        name = f"{layout.target_ranks} + {layout.drafter_ranks}"
    verdict = ""
    if is_recommended:
        verdict = "recommended"
    elif not layout.fits:
        verdict = "does not fit"
    return [
        name,
        optional(layout.target_memory_gib, ".1f"),
        f"{layout.drafter_memory_gib:.1f}",
        f"{layout.steps:,}",
        f"{layout.step_seconds:g} s",
        f"{layout.tokens_per_second:,.0f}",
        duration(3600 * layout.hours),
        f"{layout.gpu_hours:,g}",
        verdict,
    ]
