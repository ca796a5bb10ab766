"""The geometry of line charts. Coordinates are percentages, so that a chart stretches and its text does not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_MOST_POINTS = 300
_MOST_DOTS = 40


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]  # from the left, and from the top

    @property
    def dots(self) -> list[tuple[float, float]]:
        return self.points if len(self.points) <= _MOST_DOTS else []


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(rows: Sequence[Mapping[str, Any]], names: Mapping[str, str], floor: float | None = None) -> Chart | None:
    """A line for each key of `names` that the rows have. The scale reaches down to `floor`, if there is one."""
    series = {
        name: _thinned(np.array(pairs))
        for key, name in names.items()
        if (pairs := [(row["step"], row[key]) for row in rows if row.get(key) is not None])
    }
    if not series:
        return None
    values, last = np.concatenate(list(series.values()))[:, 1], max(1, rows[-1]["step"])
    heights = _ticks(values.min() if floor is None else floor, values.max())

    def down(value: float) -> float:
        return round(float(100 * (heights[-1] - value) / (heights[-1] - heights[0])), 2)

    def along(step: float) -> float:
        return round(float(100 * step / last), 2)

    return Chart(
        [Line(name, [(along(step), down(value)) for step, value in pairs]) for name, pairs in series.items()],
        [(along(step), _label(step)) for step in _ticks(0, last) if step <= last and step == int(step)],
        [(down(value), _label(value)) for value in heights],
    )


def _thinned(pairs: np.ndarray) -> np.ndarray:
    return np.array([part.mean(0) for part in np.array_split(pairs, min(len(pairs), _MOST_POINTS))])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose both."""
    rough = (high - low) / 5 if high > low else 1
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * count for count in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _label(value: float) -> str:
    return f"{value / 1000:g}k" if value >= 1000 else f"{value:g}"
