"""report.html: one file with no script, which fetches nothing. The template escapes all that it is given."""

from importlib import resources
from typing import NamedTuple

import jinja2

from draftline.engine.serving import serve_commands
from draftline.report.charts import chart
from draftline.report.run import Run
from draftline.report.text import duration

_RATES = {
    "tokens_per_second": "whole run",
    "target_tokens_per_second": "target alone",
    "drafter_tokens_per_second": "drafter alone",
}


class Bar(NamedTuple):
    label: str
    width: float  # percent
    figure: str
    note: str = ""


def render_page(run: Run) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(duration=duration, count="{:,.0f}".format)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    config, held_out = run.config, run.validation
    start = {key.removeprefix("start_"): value for row in run.rows[:1] for key, value in row.items() if "start_" in key}
    rows = [start | {"step": 0}, *run.rows]
    page = template.render(
        run=run,
        last=rows[-1],
        loss=chart(rows, {"loss": "training", "validation_loss": "held out"}),
        acceptance=chart(rows, {"validation_acceptance_length": "held out"}, floor=1),
        rates=chart(rows, _RATES, floor=0),
        by_slot=[
            Bar(str(slot), 100 * share, f"{share:.0%}") for slot, share in enumerate(held_out.get("by_slot", ()), 1)
        ],
        by_source=_bars({name or "no source": group for name, group in held_out.get("by_source", {}).items()}),
        by_context=_bars({f"up to {int(bound):,}": group for bound, group in held_out.get("by_context", {}).items()}),
        commands=serve_commands(config.target, run.folder.drafter, config.block_size or 0),
    )
    return page.encode(errors="xmlcharrefreplace").decode()  # a file's name need not be Unicode


def _bars(groups: dict[str, dict[str, float]]) -> list[Bar]:
    lengths = {label: group["acceptance_length"] for label, group in groups.items()}
    return [
        Bar(label, 100 * length / max(lengths.values()), f"{length:.2f}", f"{groups[label]['rounds']:,} rounds")
        for label, length in lengths.items()
    ]
