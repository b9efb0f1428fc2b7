"""Plots one `Panel` on its Matplotlib axes."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import matplotlib
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from curiobench.reports.render.panels import Heatmap, Panel, Row, Series
from curiobench.reports.render.styles import ArmStyle, ArmStyles
from curiobench.reports.render.text_layout import LINE_HEIGHT, TextLayout

Y_TICK_LABEL_WIDTH = 0.36  # inches
_REFERENCE_LINE_COLOUR = "0.35"
_MARKERS_PER_LINE = 4


def draw_panel(
    axes: Axes, panel: Panel, row_indices: Mapping[str, int], arm_styles: ArmStyles, text_layout: TextLayout
) -> None:
    """Plot `panel` on `axes`. `row_indices` maps row names to y positions, which adjacent panels share."""
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    if panel.log_scale:
        axes.set(xscale="log", yscale="log")
    if panel.image is not None:
        # White is reserved for bins that no seed visited.
        colormap = sns.color_palette("crest", as_cmap=True).with_extremes(under="white")
        image_kwargs: dict[str, Any] = {"origin": "lower", "aspect": "auto", "interpolation": "none"}
        axes.imshow(panel.image.T, colormap, vmin=1e-9, vmax=1, extent=panel.extent, **image_kwargs)
        axes.grid(False)
    if panel.heatmap:
        _plot_heatmap(axes, panel.heatmap, (width, height), text_layout)
    for series_index, series in enumerate(panel.series):
        _plot_series(axes, panel, series_index, arm_styles[series.label])
    for row in panel.rows:
        _plot_row(axes, row, row_indices[row.name], arm_styles[row.label])
    if panel.reference_value is not None:
        (axes.axvline if panel.rows else axes.axhline)(
            panel.reference_value, color=_REFERENCE_LINE_COLOUR, ls=":", lw=0.8, zorder=1
        )

    axes.autoscale_view()
    if panel.is_fraction:
        axes.set_ylim(-0.03, 1.03)
    if panel.log_scale:
        low, high = axes.dataLim.y0, axes.dataLim.y1 * 1.1
        axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    _set_ticks(axes.xaxis, panel.xticks, width, text_layout)
    if panel.rows:
        axes.set(yticks=[], ylim=(len(row_indices) - 0.5, -0.5))
        axes.hlines(
            range(len(row_indices)),
            0,
            1,
            transform=axes.get_yaxis_transform(),
            color="0.94",
            lw=0.5,
            zorder=0,
        )
    else:
        _set_ticks(axes.yaxis, panel.yticks, height, text_layout)


def _plot_series(axes: Axes, panel: Panel, series_index: int, arm_style: ArmStyle) -> None:
    """Plot the line, markers and interval of `panel.series[series_index]`."""
    series, series_count = panel.series[series_index], len(panel.series)
    marks_every_point = panel.plot_type in ("points", "scatter") or len(series.x) == 1
    # Arms that stay at the minimum return have identical lines. Lower lines are wider, so that all are visible.
    covering_count = (
        0
        if marks_every_point
        else sum(_is_covering(other, series) for other in panel.series[series_index + 1 :])
    )
    line_kwargs = arm_style.line_kwargs
    line_kwargs["lw"] = 0 if panel.plot_type == "scatter" else 1 + 0.7 * min(covering_count, 2)
    line_kwargs["drawstyle"] = "steps-post" if panel.plot_type == "steps" else "default"
    axes.add_line(Line2D(series.x, series.y, markevery=None if marks_every_point else [], **line_kwargs))
    if not marks_every_point:
        # Offset each arm's markers along x, so that they do not overlap.
        x_fractions = (np.arange(_MARKERS_PER_LINE) + (series_index + 0.5) / series_count) / _MARKERS_PER_LINE
        x = series.x[0] + x_fractions * (series.x[-1] - series.x[0])
        step_values = series.y[np.searchsorted(series.x, x, "right") - 1]
        y = step_values if panel.plot_type == "steps" else np.interp(x, series.x, series.y)
        line_kwargs["ls"] = ""
        axes.add_line(Line2D(x, y, zorder=3, **line_kwargs))
    if series.low is None or series.high is None or np.isnan(series.low).all():
        return
    if marks_every_point:
        axes.vlines(series.x, series.low, series.high, color=arm_style.colour, lw=0.8, zorder=1.5)
    else:
        step: Literal["post"] | None = "post" if panel.plot_type == "steps" else None
        # Lower the opacity when many bands overlap, and for fractions, whose intervals are wide.
        alpha = (0.06 if step else 0.15) * min(1, math.sqrt(5 / series_count))
        axes.fill_between(
            series.x, series.low, series.high, step=step, color=arm_style.colour, alpha=alpha, lw=0
        )


def _is_covering(upper: Series, lower: Series) -> bool:
    """Return whether the line of `upper` would cover the line of `lower`."""
    return np.array_equal(upper.y, lower.y) and (np.array_equal(upper.x, lower.x) or not np.ptp(lower.y))


def _plot_row(axes: Axes, row: Row, row_index: int, arm_style: ArmStyle) -> None:
    """Plot the estimate, interval and per-seed values of `row` at y = `row_index`."""
    value, low, high = row.estimate
    if row.seeds is not None:
        seed_y = row_index + np.linspace(-0.3, 0.3, len(row.seeds))
        axes.plot(row.seeds, seed_y, "o", color=arm_style.colour, ms=2, alpha=0.45, mew=0)
    axes.plot([low, high], [row_index] * 2, color=arm_style.colour, lw=1.5, solid_capstyle="butt")
    edge_colour = arm_style.colour if row.seeds is None else "black"  # for contrast with the seeds' dots
    axes.plot(
        [value],
        [row_index],
        "o",
        mec=edge_colour,
        mew=0.8,
        mfc="white" if row.hollow else arm_style.colour,
        ms=4.5,
    )


def _plot_heatmap(
    axes: Axes, heatmap: Heatmap, size_inches: tuple[float, float], text_layout: TextLayout
) -> None:
    """Plot `heatmap`, with its annotations if they fit in axes of `size_inches`."""
    darkest, lightest = heatmap.colour_limits
    lightness = (
        (heatmap.values - darkest) / (lightest - darkest) if lightest != darkest else heatmap.values * 0 + 0.5
    )
    column_count, row_count = lightness.shape
    edges = np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5
    # The lightness of cividis is linear, so it also works in greyscale.
    axes.pcolormesh(*edges, lightness.T, cmap=matplotlib.colormaps["cividis"], vmin=0, vmax=1)
    axes.grid(False)
    max_text_width = max(
        text_layout.measure_width(annotation) for column in heatmap.annotations for annotation in column
    )
    if max_text_width * column_count < size_inches[0] and LINE_HEIGHT * row_count < size_inches[1]:
        for (x, y), cell_lightness in np.ndenumerate(lightness):
            axes.text(
                x,
                y,
                heatmap.annotations[x][y],
                ha="center",
                va="center",
                color="white" if cell_lightness < 0.5 else "black",
            )


def _set_ticks(
    axis: Axis, tick_labels: Mapping[float, str] | None, axis_inches: float, text_layout: TextLayout
) -> None:
    """Set as many of `tick_labels` (by default, round values) as fit in `axis_inches`.

    The ticks are fixed, or every pass over the axis would recompute them and also build those outside the view.
    """
    axis.set_minor_locator(NullLocator())
    ticks = list((tick_labels or _compute_default_ticks(axis, axis_inches)).items())
    is_x_axis = axis is axis.axes.xaxis
    min_spacing = (
        min(0.6, max((text_layout.measure_width(label) for _, label in ticks), default=0)) + 0.04
        if is_x_axis
        else LINE_HEIGHT
    )
    ticks = ticks[:: max(1, math.ceil(len(ticks) * min_spacing / (axis_inches + min_spacing / 2)))]
    max_label_width = (
        max(min_spacing, axis_inches / max(len(ticks), 1)) - 0.04 if is_x_axis else Y_TICK_LABEL_WIDTH
    )
    axis.set_ticks(
        [value for value, _ in ticks],
        [text_layout.fit_label(label, max_label_width) if tick_labels else label for _, label in ticks],
    )


def _compute_default_ticks(axis: Axis, axis_inches: float) -> dict[float, str]:
    """Map round values in the view interval of `axis` to their labels."""
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log":
        ticks = 10.0 ** np.arange(math.ceil(math.log10(low)), math.log10(high) + 1e-6)
    else:
        bin_count = 5 if axis_inches > 1.15 else 3
        ticks = np.asarray(MaxNLocator(bin_count, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))
    return {value: _format_tick(value) for value in ticks.tolist() if low <= value <= high}


def _format_tick(value: float) -> str:
    """Format `value` with up to four significant digits and a k, M or G suffix."""
    for magnitude, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if magnitude <= abs(value) < 1e12:
            return f"{value / magnitude:.4g}{suffix}"
    return f"{round(value, 14) + 0.0:.4g}"
