"""The geometry of line charts. Coordinates are percentages, so that a chart stretches and its text does not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_MAX_POINTS = 300
_MAX_DOTS = 40


class Line(NamedTuple):
    """One series of a chart."""

    name: str
    points: list[tuple[float, float]]  # from the left, and from the top

    @property
    def dots(self) -> list[tuple[float, float]]:
        """The points to mark: all of them, if they are few."""
        if len(self.points) > _MAX_DOTS:
            return []
        return self.points


@dataclass(frozen=True)
class Chart:
    """Lines over the steps of a run, and the place and label of each tick."""

    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(rows: Sequence[Mapping[str, Any]], names: Mapping[str, str], floor: float | None = None) -> Chart | None:
    """Draw a line for each key of `names` that the rows have. The scale reaches down to `floor`, if there is one."""
    series = {}
    for key, name in names.items():
        pairs = [(row["step"], row[key]) for row in rows if row.get(key) is not None]
        if pairs:
            series[name] = _downsample(np.array(pairs))
    if not series:
        return None

    values = np.concatenate(list(series.values()))[:, 1]
    y_values = _ticks(values.min() if floor is None else floor, values.max())
    last_step = max(1, rows[-1]["step"])
    x_values = [step for step in _ticks(0, last_step) if step <= last_step and step == int(step)]

    def x_of(step: float) -> float:
        return round(float(100 * step / last_step), 2)

    def y_of(value: float) -> float:
        return round(float(100 * (y_values[-1] - value) / (y_values[-1] - y_values[0])), 2)

    lines = []
    for name, points in series.items():
        lines.append(Line(name, [(x_of(step), y_of(value)) for step, value in points]))
    return Chart(
        lines=lines,
        x_ticks=[(x_of(step), _label(step)) for step in x_values],
        y_ticks=[(y_of(value), _label(value)) for value in y_values],
    )


def _downsample(pairs: np.ndarray) -> np.ndarray:
    """Average neighbouring (step, value) pairs [n, 2] until there are few enough to draw."""
    groups = np.array_split(pairs, min(len(pairs), _MAX_POINTS))
    return np.array([group.mean(0) for group in groups])


def _ticks(low: float, high: float) -> list[float]:
    """Choose about five round numbers that enclose `low` and `high`."""
    rough_gap = (high - low) / 5 if high > low else 1
    power = 10.0 ** math.floor(math.log10(rough_gap))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_gap)
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap))
    return [gap * index for index in range(first, last + 1)]


def _label(value: float) -> str:
    if value >= 1000:
        return f"{value / 1000:g}k"
    return f"{value:g}"
