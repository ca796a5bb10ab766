"""Draw acceptance length against training time, from the figures that `benchmarks.quality --json` wrote.

Runs whose flags differ only in --steps or --epochs make one curve. For each curve, the shortest run that reaches the
peer's final acceptance length is printed. Nothing is interpolated.

pip install matplotlib
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Runs = list[dict[str, Any]]


def group_by_recipe(runs: Runs) -> dict[str, Runs]:
    curves: dict[str, Runs] = {}
    for run in sorted(runs, key=lambda run: run["training_s"]):
        flags = re.sub(r"--(steps|epochs)[ =]+\S+", "", run["flags"]).split()
        curves.setdefault(" ".join(["draftline", *flags]), []).append(run)
    return curves


def compare(runs: Runs, peer: dict[str, Any]) -> str:
    goal = f"the peer's {peer['all_prompts']}"
    if not (run := next((run for run in runs if run["all_prompts"] >= peer["all_prompts"]), None)):
        return f"no run reaches {goal}"
    return (
        f"{run['all_prompts']} in {run['training_s']} s, {run['training_s'] / peer['training_s']:.1%} of the "
        f"{peer['training_s']} s for {goal} (warm-up apart: {run['warm_up_and_saving_s']} s and {peer['warm_up_s']} s)"
    )


def draw(curves: dict[str, Runs], peer: Runs, card: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in (curves | {"SpecForge, the paper's recipe": peer}).items():
        style = {"color": "grey", "marker": "s"} if runs is peer else {"marker": "o"}
        axes.plot([run["training_s"] for run in runs], [run["all_prompts"] for run in runs], label=name, **style)
    axes.axhline(peer[-1]["all_prompts"], color="grey", linestyle=":")
    axes.set(xscale="log", xlabel=f"Seconds of training on one {card}, without warm-up", ylabel="Acceptance length")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path, help="a .png or .svg file to write")
    arguments = parser.parse_args()
    figures = json.loads(arguments.figures.read_text())
    if not (figures.get("draftline") and figures.get("specforge")):
        parser.error(f"{arguments.figures} lacks one side. Run benchmarks.quality with NAME=FLAGS and --peer-steps.")
    curves = group_by_recipe(list(figures["draftline"].values()))
    for name, runs in curves.items():
        print(f"{name}: {compare(runs, figures['specforge'][-1])}")
    draw(curves, figures["specforge"], figures["card"]).savefig(arguments.picture, dpi=130)


if __name__ == "__main__":
    main()
