"""Builds the `Chart` descriptions of training results, which `figure_export` renders."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.curves import COLUMNS
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.results import Results
from curiobench.reports.render.panels import Chart, Panel, Row, Series
from curiobench.reports.statistics import estimates
from curiobench.reports.statistics.estimates import Floats

_RETURN_LABELS = {"eval_return": "evaluation return", "train_return": "training return"}
BANDS_CAPTION = (
    "Lines are interquartile means over seeds; bands are 95% bootstrap intervals, given 5 seeds or more."
)
_LOSS_COLUMNS = ["policy_loss", "value_loss", "td_loss", "entropy"]
_CURIOSITY_COLUMNS = [
    "extrinsic_reward",
    "intrinsic_reward",
    "forward_loss",
    "inverse_accuracy",
    "feature_spread",
]
_CURIOSITY_COLUMNS += ["bonus_loss", "raw_bonus", "first_visits"]
# These follow from a schedule or repeat another panel. They stay in `Results.curves`.
_UNPLOTTED_COLUMNS = ["episode_length", "epsilon", "best_return", "q_value", "approx_kl", "inverse_loss"]


def _pivot_column(cell_result: CellResult, column: str) -> tuple[Floats, Floats, list[int]]:
    """Return the steps, a [seeds, steps] array of `column`, and the seeds: those with a result, else all."""
    curves = cell_result.curves[["seed", "steps", column]].to_numpy(dtype=float)
    seeds = [run.seed for run in cell_result.final_runs] or np.unique(curves[:, 0]).astype(int).tolist()
    curves = curves[np.isin(curves[:, 0], seeds) & ~np.isnan(curves[:, 2])]
    steps, step_indices = np.unique(curves[:, 1], return_inverse=True)
    table = np.full((len(seeds), len(steps)), np.nan)
    table[np.searchsorted(seeds, curves[:, 0]), step_indices] = curves[:, 2]
    return steps, table, seeds


def compute_curve(cell_result: CellResult, column: str) -> Series | None:
    """Return the interquartile mean of `column` against steps, or None if it has no data.

    The curve ends with the shortest run, so that it never shows a biased subset of the seeds.
    """
    if column not in cell_result.curves:
        return None
    steps, table, seeds = _pivot_column(cell_result, column)
    diverged = np.isin(seeds, [run.seed for run in cell_result.runs if run.diverged])
    if np.isnan(table).any():
        # A long episode leaves log points empty. Forward-fill them, but not past the run's last value.
        table = pd.DataFrame(table.T).ffill(limit_area="inside").to_numpy(copy=True).T
    if column in _RETURN_LABELS:
        after_run_end = np.isnan(table[:, ::-1]).cumprod(axis=1)[:, ::-1].astype(bool)
        table[after_run_end & diverged[:, None]] = cell_result.worst
    elif not diverged.all():
        table = table[~diverged]  # a loss has no worst value to substitute
    complete_steps = ~np.isnan(table).any(axis=0)
    if not complete_steps.any():
        return None
    return Series(
        cell_result.label, steps[complete_steps], *estimates.compute_iqm_band(table[:, complete_steps])
    )


def compute_column_curves(cell_results: Iterable[CellResult], column: str) -> list[Series]:
    """Return the curve of `column` for each of `cell_results` that has one."""
    return [series for cell_result in cell_results if (series := compute_curve(cell_result, column))]


def _select_return_column(cell_result: CellResult) -> str:
    """Return the cell's return column, or "train_return" if it is empty: evaluations are written when a stack ends."""
    column = cell_result.cell.curve
    return column if cell_result.curves[column].notna().any() else "train_return"


def _compute_wall_clock_curve(cell_result: CellResult, column: str) -> Series | None:
    """Return the curve of `column` against seconds of training."""
    series = compute_curve(cell_result, column)
    if series is None:
        return None
    steps, seconds, _ = _pivot_column(cell_result, "seconds")
    return series._replace(x=np.interp(series.x, steps, np.nanmean(seconds, axis=0)))


def plot_learning_curves(results: Results) -> Chart:
    """Return the chart of return against steps, with a panel for each task."""
    groups = group_by(
        results.non_tuning_results, lambda cell_result: (cell_result.task, _select_return_column(cell_result))
    )
    panels = (
        Panel(
            task,
            "steps",
            _RETURN_LABELS[column],
            compute_column_curves(cell_results, column),
            reference_value=cell_results[0].cell.scores.threshold,
        )
        for (task, column), cell_results in groups.items()
    )
    caption = f"Return against steps. {BANDS_CAPTION}"
    if any(cell_result.cell.scores.threshold is not None for cell_result in results.non_tuning_results):
        caption += " The grey dotted line is the task's threshold."
    return Chart("learning-curves", caption, panels, max_panels=60)  # enough for all 57 Atari games


def _group_by_timing_conditions(results: Results) -> Iterator[tuple[str, list[CellResult]]]:
    """Yield a panel title and the cell results of each task that were timed under the same conditions."""
    timed = [cell_result for cell_result in results.non_tuning_results if cell_result.throughput["hardware"]]
    has_one_machine = len({cell_result.throughput["hardware"] for cell_result in timed}) == 1
    groups = group_by(timed, lambda cell_result: (cell_result.task, cell_result.conditions))
    for (task, conditions), cell_results in groups.items():
        hardware = cell_results[0].throughput["hardware"]
        subtitle = conditions.removeprefix(f"{hardware}; ") if has_one_machine else conditions
        yield f"{task}\n{subtitle}", cell_results


def plot_wall_clock_curves(results: Results) -> Chart:
    """Return the chart of return against seconds of training."""
    panels = (
        Panel(
            title,
            "seconds of training",
            _RETURN_LABELS[column],
            [
                series
                for cell_result in cell_results
                if (series := _compute_wall_clock_curve(cell_result, column))
            ],
            reference_value=cell_results[0].cell.scores.threshold,
        )
        for title, timed in _group_by_timing_conditions(results)
        for column, cell_results in group_by(timed, _select_return_column).items()
    )
    caption = (
        "Return against seconds of training after warm-up. The seeds of a stack share one clock, so arms "
        "share a panel only where hardware, stack size and concurrency match."
    )
    return Chart("wall-clock", caption, panels)


def _compute_reached_fraction(cell_result: CellResult, measure: str) -> Series:
    """Return the fraction of seeds whose `measure`, a step count, is at most each step, with Wilson intervals."""
    event_steps = np.sort(cell_result.get_scores(measure))
    steps = np.unique([0, *event_steps, cell_result.cell.steps])
    reached_counts = np.searchsorted(event_steps, steps, "right")
    interval = estimates.compute_wilson_interval(reached_counts, len(cell_result.final_runs))
    return Series(cell_result.label, steps, *interval)


def _generate_fraction_panels(results: Results, measure: str, ylabel: str) -> Iterator[Panel]:
    """Yield a panel of the fraction of seeds that reached `measure`, for each task where any seed did."""
    for task, cell_results in results.by_task.items():
        if any(len(cell_result.get_scores(measure)) for cell_result in cell_results):
            series = [
                _compute_reached_fraction(cell_result, measure)
                for cell_result in cell_results
                if cell_result.final_runs
            ]
            yield Panel(task, "steps", ylabel, series, plot_type="steps", is_fraction=True)


def plot_solved_fraction(results: Results) -> Chart:
    """Return the chart of the fraction of seeds that reached the threshold, against steps."""
    caption = (
        "The share of seeds that have reached the task's threshold. Bands are 95% Wilson intervals. Tasks "
        "that no seed solved are left out."
    )
    if any(cell_result.unconfirmed for cell_result in results.non_tuning_results):
        caption += " Some crossings are unconfirmed, as the results table shows."
    return Chart(
        "share-solved", caption, _generate_fraction_panels(results, "steps_to_threshold", "share solved")
    )


def make_final_row(cell_result: CellResult, measure: str = "final_return") -> Row:
    """Return a `Row` with the interquartile mean of `measure` and its value for each seed."""
    scores = cell_result.get_scores(measure)
    return Row(cell_result.label, estimates.estimate_iqm(scores), scores)


def plot_rewards(results: Results) -> Chart:
    """Return the chart that compares each algorithm's reward types and bonuses on each task."""

    def generate_panels() -> Iterator[Panel]:
        scored = [
            cell_result
            for cell_result in results.non_tuning_results
            if len(cell_result.get_scores("final_return"))
        ]
        groups = group_by(scored, lambda cell_result: (cell_result.task, cell_result.cell.algo))
        for (task, algo), cell_results in groups.items():
            if len({(cell_result.cell.reward, cell_result.cell.bonus) for cell_result in cell_results}) < 2:
                continue
            title = f"{algo} on {task}"
            rows = [make_final_row(cell_result) for cell_result in cell_results]
            yield Panel(title, "final return", rows=rows, group=algo)
            measure = "steps_to_first_success" if task in results.tasks_with_success else "steps_to_threshold"
            if any(len(cell_result.get_scores(measure)) for cell_result in cell_results):
                rows = [
                    Row(
                        cell_result.label,
                        estimates.estimate_mean(cell_result.get_capped_steps(measure)),
                        cell_result.get_capped_steps(measure),
                    )
                    for cell_result in cell_results
                ]
                yield Panel(title, measure.replace("_", " "), rows=rows, group=algo)

    caption = (
        "Each learner's rewards side by side. Small dots are seeds; the large dot and bar are the "
        "interquartile mean of returns, or the mean of steps capped at the budget, and its 95% interval."
    )
    return Chart("rewards", caption, generate_panels())


def _generate_metric_panels(results: Results, columns: Sequence[str], *, with_bands: bool) -> Iterator[Panel]:
    """Yield a panel for each task and each of `columns` that has data. `with_bands` includes the intervals."""
    for (task, cell_results), column in itertools.product(results.by_task.items(), columns):
        if column == "intrinsic_reward":  # the mean of a centred bonus is only rounding error
            cell_results = [
                cell_result
                for cell_result in cell_results
                if not cell_result.cell.settings.get("center_bonus")
            ]
        series = [
            curve if with_bands else curve._replace(low=None, high=None)
            for curve in compute_column_curves(cell_results, column)
        ]
        if (
            column == "extrinsic_reward"
            and series
            and not np.ptp(np.concatenate([curve.y for curve in series]))
        ):
            # Many tasks have a constant reward per step, so only the episode return can change.
            column = "train_return"
            series = [
                curve._replace(low=None, high=None) for curve in compute_column_curves(cell_results, column)
            ]
        if series:
            yield Panel(task, "steps", column.replace("_", " "), series)


def plot_exploration(results: Results) -> Chart:
    """Return the chart of first successes, maximum position and state coverage against steps."""
    panels = itertools.chain(
        _generate_fraction_panels(results, "steps_to_first_success", "share with a success"),
        _generate_metric_panels(results, ["max_position", "coverage"], with_bands=True),
    )
    caption = (
        "Exploration against steps. The share of seeds that have had a first success has 95% Wilson "
        "intervals; the furthest position and the share of states covered are interquartile means with 95% "
        "intervals."
    )
    return Chart("exploration", caption, panels)


def compute_visit_fractions(cell_result: CellResult) -> Floats | None:
    """Return the fraction of seeds that visited each bin of the first two coverage axes, or None without data."""
    shape = [axis.bins for axis in cell_result.cell.coverage_axes]
    grids = [run.visited for run in cell_result.final_runs if len(run.visited) == np.prod(shape)]
    if len(shape) < 2 or not grids:
        return None
    visited = np.frombuffer("".join(grids).encode("ascii", "replace"), dtype=np.uint8) == ord("1")
    return np.asarray(visited.reshape(len(grids), *shape[:2], -1).any(axis=-1).mean(axis=0))


def plot_coverage_maps(results: Results) -> Chart:
    """Return the chart of visited states, with an image for each cell result."""

    def generate_panels() -> Iterator[Panel]:
        for cell_result in results.non_tuning_results:
            if (fractions := compute_visit_fractions(cell_result)) is not None:
                x, y = cell_result.cell.coverage_axes[:2]
                extent = x.low, x.high, y.low, y.high
                yield Panel(
                    f"{cell_result.task}\n{cell_result.label}",
                    x.name,
                    y.name,
                    image=fractions,
                    extent=extent,
                    group=cell_result.task,
                )

    caption = "States visited in training. White: by no seed. Pale green to dark blue: by few seeds to all."
    return Chart("coverage-map", caption, generate_panels())


def plot_losses(results: Results) -> Chart:
    """Return the chart of losses and user-defined metrics against steps."""
    builtin_columns = {
        *COLUMNS,
        *_LOSS_COLUMNS,
        *_CURIOSITY_COLUMNS,
        *_UNPLOTTED_COLUMNS,
        "coverage",
        "max_position",
    }
    custom_columns = dict.fromkeys(
        name
        for cell_result in results.cell_results
        for name in cell_result.curves
        if name not in builtin_columns
    )
    caption = (
        "Losses and other training measures. Lines are interquartile means over seeds that did not diverge."
    )
    return Chart(
        "losses",
        caption,
        _generate_metric_panels(results, [*_LOSS_COLUMNS, *map(str, custom_columns)], with_bands=False),
    )


def plot_curiosity(results: Results) -> Chart:
    """Return the chart of rewards and bonus metrics, for tasks where some arm uses a bonus."""
    bonus_tasks = {
        cell_result.task
        for cell_result in results.non_tuning_results
        if cell_result.cell.reward != "extrinsic"
    }
    subset = Results(
        [cell_result for cell_result in results.cell_results if cell_result.task in bonus_tasks], [], []
    )
    caption = (
        "The task's reward over time and, where they were logged, the bonus and its health. An inverse accuracy at "
        "chance, or a feature spread near 0, means that the features say little about what the agent controls."
    )
    return Chart("curiosity", caption, _generate_metric_panels(subset, _CURIOSITY_COLUMNS, with_bands=False))


def plot_speed_against_efficiency(results: Results) -> Chart:
    """Return the chart of sample efficiency against throughput."""

    def generate_panels() -> Iterator[Panel]:
        for title, cell_results in _group_by_timing_conditions(results):
            # Capped at a small budget, an arm that never learns would look the most efficient of all.
            solved_results = [
                cell_result
                for cell_result in cell_results
                if 2 * len(cell_result.get_scores("steps_to_threshold")) > len(cell_result.final_runs)
            ]
            uses_threshold = len(solved_results) > 1
            points = []
            for cell_result in solved_results if uses_threshold else cell_results:
                if uses_threshold:
                    scores = cell_result.get_capped_steps("steps_to_threshold")
                else:
                    scores = cell_result.get_scores("mean_return")
                steps_per_second = cell_result.throughput["steps_per_second"]
                point = np.array([steps_per_second, *estimates.estimate_mean(scores)])
                if np.isfinite(point[:2]).all():
                    points.append(Series(cell_result.label, *point[:, None]))
            if len(points) > 1:
                ylabel = "steps to threshold" if uses_threshold else "mean return in training"
                yield Panel(title, "steps per second, all seeds", ylabel, points, plot_type="points")

    caption = (
        "Throughput against sample efficiency. Points are means over seeds, with 95% intervals. Steps to "
        "threshold are shown only for arms that most seeds solved."
    )
    return Chart("speed-against-efficiency", caption, generate_panels())
