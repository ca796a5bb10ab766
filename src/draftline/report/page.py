"""report.html: one file with no script, which fetches nothing. The template escapes all that it is given."""

from importlib import resources
from typing import Any, NamedTuple

import jinja2

from draftline.report.charts import chart
from draftline.report.run import Run
from draftline.report.serving import caveats, commands_for
from draftline.report.speeds import SPEED_HEADER, describe_stored_setting, speed_rows, verdicts
from draftline.report.text import context_label, duration

_RATES = {
    "tokens_per_second": "whole run",
    "target_tokens_per_second": "target alone",
    "drafter_tokens_per_second": "drafter alone",
}


class Bar(NamedTuple):
    """One row of a bar chart."""

    label: str
    width: float  # percent
    figure: str
    note: str = ""


def render_page(run: Run) -> str:
    """Render the report of a run, finished or not."""
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(duration=duration, count="{:,.0f}".format)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))

    rows = [_row_of_step_zero(run), *run.rows]
    by_slot = run.validation.get("by_slot", [])
    by_source = run.validation.get("by_source", {})
    by_context = run.validation.get("by_context", {})
    page = template.render(
        run=run,
        last=rows[-1],
        loss=chart(rows, {"loss": "training", "validation_loss": "held out"}),
        acceptance=chart(rows, {"validation_acceptance_length": "held out"}, floor=1),
        rates=chart(rows, _RATES, floor=0),
        by_slot=[Bar(str(slot), 100 * share, f"{share:.0%}") for slot, share in enumerate(by_slot, 1)],
        by_source=_acceptance_bars({name or "no source": group for name, group in by_source.items()}),
        by_context=_context_bars(by_context),
        decoded_by_context=_context_bars(run.measured_by_context),
        served=_served_section(run),
        commands=commands_for(run, run.config.target, run.folder.drafter),
        caveats=caveats(run),
    )
    return page.encode(errors="xmlcharrefreplace").decode()  # a file's name need not be Unicode


def _served_section(run: Run) -> dict[str, Any] | None:
    if run.served is None:
        return None
    engine = run.served.engine
    return {
        "setting": describe_stored_setting(run.served),
        "header": SPEED_HEADER,
        "rows": speed_rows(engine),
        "verdicts": verdicts(engine),
    }


def _row_of_step_zero(run: Run) -> dict[str, Any]:
    """An initial checkpoint's validation is stored in the first row, under keys that begin with `start_`."""
    first_row = run.rows[0] if run.rows else {}
    row = {key.removeprefix("start_"): value for key, value in first_row.items() if key.startswith("start_")}
    return row | {"step": 0}


def _context_bars(groups: dict[str, dict[str, float]]) -> list[Bar]:
    return _acceptance_bars({context_label(bound): group for bound, group in groups.items()})


def _acceptance_bars(groups: dict[str, dict[str, float]]) -> list[Bar]:
    longest = max((group["acceptance_length"] for group in groups.values()), default=1)
    bars = []
    for label, group in groups.items():
        length = group["acceptance_length"]
        bars.append(Bar(label, 100 * length / longest, f"{length:.2f}", f"{group['rounds']:,} rounds"))
    return bars
