"""Figures of swept and searched settings."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from curiobench.reports.data import labels
from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.render.document import Picture
from curiobench.reports.render.panels import Chart, Heatmap, Panel, Series
from curiobench.reports.sections.contrasts import MEASURES
from curiobench.reports.statistics import estimates
from curiobench.reports.statistics.estimates import Estimate

_ESTIMATES_CAPTION = "interquartile means of returns, or means of steps capped at the budget"


def plot_sweeps(results: Results) -> list[Chart]:
    """Return a chart with a panel for each swept setting, and one of heat maps for arms that sweep a grid."""
    candidates = [
        cell_result
        for cell_result in results.cell_results
        if cell_result.entry.role != "selected" and cell_result.final_runs
    ]
    arms = group_by(
        candidates,
        lambda cell_result: (
            cell_result.task,
            cell_result.entry.arm,
            cell_result.entry.role,
            *cell_result.entry.swept,
        ),
    ).values()
    non_grid_results = group_by(
        (cell_result for arm_results in arms if not _is_grid(arm_results) for cell_result in arm_results),
        lambda cell_result: cell_result.task,
    )
    return [
        Chart(
            "sweeps",
            f"The effect of each swept setting. Points are {_ESTIMATES_CAPTION}, with 95% intervals.",
            (
                panel
                for cell_results in non_grid_results.values()
                for panel in _generate_setting_panels(cell_results)
            ),
        ),
        Chart(
            "sweep-maps",
            f"Each pair of swept values. Numbers are {_ESTIMATES_CAPTION}. Lighter is better.",
            (
                panel
                for arm_results in arms
                if _is_grid(arm_results)
                for panel in _generate_heatmap_panels(arm_results)
            ),
        ),
    ]


def add_stored_pictures(results: Results, rendered: Sequence[Picture]) -> list[Picture]:
    """Return `rendered` and, if all their arms are shown, the unfilterable figures of removed tuning runs."""
    selected = {
        (cell_result.entry.arm, cell_result.cell.id)
        for cell_result in results.cell_results
        if cell_result.entry.role == "selected"
    }
    figures_by_png = {
        png: figure
        for record in results.removed_tuning
        if all((search.arm, search.selected_cell) in selected for search in record.searches)
        for figure, png in record.figures
    }
    pictures = {picture.name: picture for picture in rendered}
    for png, figure in figures_by_png.items():
        name = figure.name
        while name in pictures:
            name += "-stored"
        pictures[name] = Picture(name, figure.caption, png, None, figure.inches, None)
    return list(pictures.values())


def _format_swept_value(cell_result: CellResult, key: str) -> str:
    return labels.format_setting(cell_result.entry.swept[key])


def _list_swept_values(cell_results: Sequence[CellResult], key: str) -> list[str]:
    """Return the distinct formatted values of the setting `key`, sorted if they are all numbers."""
    values = [cell_result.entry.swept[key] for cell_result in cell_results]
    if all(isinstance(value, int | float) for value in values):
        values.sort()
    return list(dict.fromkeys(map(labels.format_setting, values)))


def _find_varied_settings(arm_results: Sequence[CellResult]) -> list[str]:
    return labels.find_differing_keys([cell_result.entry.swept for cell_result in arm_results])


def _is_grid(arm_results: Sequence[CellResult]) -> bool:
    """Return whether `arm_results` fill over half of a grid of two or more settings, which a search's do not."""
    keys = _find_varied_settings(arm_results)
    return len(keys) > 1 and 2 * len(arm_results) > math.prod(
        len(_list_swept_values(arm_results, key)) for key in keys
    )


def _estimate_measure(cell_result: CellResult, measure: str) -> Estimate:
    """Estimate `measure`: the interquartile mean of final returns, or the mean of capped steps."""
    if measure == "final_return":
        return estimates.estimate_iqm(cell_result.get_scores(measure))
    return estimates.estimate_mean(cell_result.get_capped_steps(measure))


def _list_available_measures(cell_results: Sequence[CellResult]) -> list[str]:
    """Return the `MEASURES` that any of `cell_results` has a score for."""
    return [
        measure
        for measure in MEASURES
        if any(len(cell_result.get_scores(measure)) for cell_result in cell_results)
    ]


def _format_panel_title(cell_results: Sequence[CellResult]) -> str:
    has_tuning = any(cell_result.entry.role == "tuning" for cell_result in cell_results)
    return cell_results[0].task + (" (tuning seeds)" if has_tuning else "")


def _build_tick_labels(values: Sequence[str]) -> dict[float, str]:
    """Map each index of `values` to its label. Long numbers, as a search proposes, get three significant digits."""

    def shorten_value(value: str) -> str:
        try:
            return value if len(value) < 8 else f"{float(value):.3g}"
        except ValueError:
            return value

    return {float(index): shorten_value(value) for index, value in enumerate(values)}


def _generate_setting_panels(task_results: Sequence[CellResult]) -> Iterator[Panel]:
    """Yield a panel for each swept setting and measure of one task's `task_results`."""
    for key in dict.fromkeys(key for cell_result in task_results for key in cell_result.entry.swept):
        cell_results = [cell_result for cell_result in task_results if key in cell_result.entry.swept]
        values = _list_swept_values(cell_results, key)
        arms = group_by(cell_results, lambda cell_result: (cell_result.entry.arm, cell_result.entry.role))
        # A line would suggest that nothing else changes from point to point.
        varies_one_setting = all(len(_find_varied_settings(arm_results)) < 2 for arm_results in arms.values())
        for measure in _list_available_measures(cell_results) if len(values) > 1 else ():
            series = []
            for (arm, _), arm_results in arms.items():
                points = sorted(
                    (
                        values.index(_format_swept_value(cell_result, key)),
                        *_estimate_measure(cell_result, measure),
                    )
                    for cell_result in arm_results
                )
                series.append(Series(arm, *np.array(points).T))
            yield Panel(
                _format_panel_title(cell_results),
                key,
                MEASURES[measure],
                series,
                plot_type="points" if varies_one_setting else "scatter",
                xticks=_build_tick_labels(values),
            )


def _generate_heatmap_panels(arm_results: Sequence[CellResult]) -> Iterator[Panel]:
    """Yield heat maps of `arm_results` over the two settings with the most values.

    Each combination of the other settings gets a map. The maps of one measure share a colour scale.
    """
    x_key, y_key, *other_keys = sorted(
        _find_varied_settings(arm_results), key=lambda key: -len(_list_swept_values(arm_results, key))
    )
    x_values, y_values = _list_swept_values(arm_results, x_key), _list_swept_values(arm_results, y_key)
    for measure in _list_available_measures(arm_results):
        scores = {cell_result: _estimate_measure(cell_result, measure).value for cell_result in arm_results}
        low, high = np.nanmin(list(scores.values())), np.nanmax(list(scores.values()))
        formatter = text.format_number if measure == "final_return" else text.format_count
        colour_limits = (low, high) if measure == "final_return" else (high, low)
        groups = group_by(
            arm_results,
            lambda cell_result: tuple(f"{key}={_format_swept_value(cell_result, key)}" for key in other_keys),
        )
        for fixed_settings, cell_results in groups.items():
            values = np.full((len(x_values), len(y_values)), np.nan)
            for cell_result in cell_results:
                x_index = x_values.index(_format_swept_value(cell_result, x_key))
                y_index = y_values.index(_format_swept_value(cell_result, y_key))
                values[x_index, y_index] = scores[cell_result]
            arm_label = labels.append_details(arm_results[0].entry.arm, fixed_settings)
            title = (
                f"{_format_panel_title(arm_results)}\n{arm_label}\n"
                f"{MEASURES[measure]}, {formatter(low)} to {formatter(high)}"
            )
            heatmap = Heatmap(values, [list(map(formatter, column)) for column in values], colour_limits)
            yield Panel(
                title,
                x_key,
                y_key,
                heatmap=heatmap,
                xticks=_build_tick_labels(x_values),
                yticks=_build_tick_labels(y_values),
            )
