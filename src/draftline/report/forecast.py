"""What `draftline plan` prints."""

from draftline.forecast.result import Forecast, LayoutForecast
from draftline.report.text import duration, table

_MOST_ROWS = 10


def describe_forecast(forecast: Forecast) -> str:
    best, disk = forecast.recommended, dict(forecast.disk_gib)
    rates = ", ".join(f"{rate:g} in {precision}" for precision, rate in forecast.card_tflops.items())
    devices = f"{forecast.gpus} x {forecast.card}" if forecast.gpus else forecast.card
    fastest = sorted(forecast.layouts, key=lambda one: (one != best, not one.fits, -one.tokens_per_second))
    shown = [one for one in forecast.layouts if not one.target_ranks or one in fastest[: _MOST_ROWS - 1]]
    lines = [
        f"Hardware: {devices}, {forecast.card_memory_gib:g} GiB; "
        f"TFLOP/s {'measured here' if forecast.is_measured else 'from nominal figures'}: {rates}",
        f"Drafter: {forecast.drafter_weights / 1e6:,.1f}M weights in {forecast.precision}; "
        f"the target runs in {forecast.target_precision}",
        f"Data: {forecast.tokens:,} tokens, {forecast.epochs:g} epochs",
        f"Disk: {disk.pop('total'):g} GiB ({', '.join(f'{name} {size:.2f}' for name, size in disk.items())})",
        "",
        table(
            ["Layout", "Target GiB", "Drafter GiB", "Steps", "Step", "Tokens/s", "Time", "GPU-hours", ""],
            [_row(one, is_best=one == best) for one in shown],
        ),
        "",
    ]
    if len(shown) < len(forecast.layouts):
        lines.append(f"--json lists all {len(forecast.layouts)} layouts.")
    if best:
        cost = f", {best.gpu_hours:,g} GPU-hours" if forecast.gpus else ""
        lines.append(
            f"Recommended: --target-ranks {best.target_ranks} --drafter-ranks {best.drafter_ranks}: "
            f"{duration(3600 * best.hours)}{cost}. Downloads, start-up, validation and saving come on top."
        )
    return "\n".join([*lines, *forecast.notes])


def _row(one: LayoutForecast, is_best: bool) -> list[str]:
    return [
        f"{one.target_ranks} + {one.drafter_ranks}" if one.target_ranks else f"{one.drafter_ranks} colocated",
        "-" if one.target_memory_gib is None else f"{one.target_memory_gib:.1f}",
        f"{one.drafter_memory_gib:.1f}",
        f"{one.steps:,}",
        f"{one.step_seconds:g} s",
        f"{one.tokens_per_second:,.0f}",
        duration(3600 * one.hours),
        f"{one.gpu_hours:,g}",
        "recommended" if is_best else "" if one.fits else "does not fit",
    ]
