"""Descriptions of chart data, independent of Matplotlib."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from curiobench.reports.statistics.estimates import Floats


class Series(NamedTuple):
    """One arm's data points in a panel. `low` and `high` are the bounds of the interval around `y`."""

    label: str
    x: Floats
    y: Floats
    low: Floats | None = None
    high: Floats | None = None


class Row(NamedTuple):
    """One arm's estimate and interval, and optionally the value of each seed."""

    label: str
    estimate: tuple[float, float, float]
    seeds: Floats | None = None
    hollow: bool = False
    display_name: str = ""  # if not empty, displayed instead of `label`

    @property
    def name(self) -> str:
        return self.display_name or self.label


class Heatmap(NamedTuple):
    """A value for each pair of x and y ticks."""

    values: Floats  # indexed [x, y]
    annotations: Sequence[Sequence[str]]  # `values` as text
    colour_limits: tuple[float, float]  # the values that are darkest and lightest


@dataclasses.dataclass(frozen=True)
class Panel:
    """One pair of axes, showing series, rows, an image or a heat map."""

    title: str
    xlabel: str
    ylabel: str = ""
    series: Sequence[Series] = ()
    rows: Sequence[Row] = ()
    image: Floats | None = None  # fractions, indexed [x, y]
    extent: tuple[float, float, float, float] = (0, 1, 0, 1)
    heatmap: Heatmap | None = None
    plot_type: Literal["line", "steps", "points", "scatter"] = "line"  # "scatter" has no line
    reference_value: float | None = None  # a dotted line at this value
    is_fraction: bool = False  # whether y runs from 0 to 1
    xticks: Mapping[float, str] | None = None
    yticks: Mapping[float, str] | None = None
    log_scale: bool = False  # both axes
    group: str = ""  # panels of different groups never share a figure

    @property
    def labels(self) -> list[str]:
        return [series.label for series in self.series]


class Chart(NamedTuple):
    name: str  # the stem of its files: never user input
    caption: str
    panels: Iterable[Panel]  # consumed lazily, up to `max_panels`
    max_panels: int = 24  # bounds the time that a report of many tasks takes
