"""Tables for publication: one measure each, with arms as rows and tasks as columns."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.render.document import Grid, GridEntry
from curiobench.reports.sections import arm_task_tables, findings, time_per_step
from curiobench.reports.sections.contrasts import (
    MEASURES,
    collect_samples,
    get_smallest_budget,
    is_measure_comparable,
    is_measure_reached,
)
from curiobench.reports.statistics import estimates, significance
from curiobench.reports.statistics.estimates import Bounds

_BOLD_CAPTION = (
    "Bold: the best on each task, and those not clearly worse (permutation tests at 5%, corrected for all pairs"
    " of arms)."
)


def build_section(results: Results) -> list[Grid]:
    """Return the tables of each of `MEASURES`, followed by those of training time."""
    return [
        grid for measure in MEASURES for grid in _build_score_tables(results, measure)
    ] + _build_time_tables(results)


def _build_score_tables(results: Results, measure: str) -> list[Grid]:
    """Return the tables of `measure`. They show means, not interquartile means, to match the tests for bold type."""
    results_by_task = {
        task: eligible
        for task, cell_results in results.by_task.items()
        if (eligible := _select_column_results(cell_results, measure))
    }
    grids = []
    for part_number, task_chunk in enumerate(arm_task_tables.split_task_columns(list(results_by_task)), 1):
        scores = [_collect_scaled_samples(results_by_task[task], measure) for task in task_chunk]
        formatters = text.make_column_formatters(
            [[upper_bounds.mean() for _, upper_bounds in task_scores.values()] for task_scores in scores]
        )
        columns = {
            task: _build_score_column(results_by_task[task], task_scores, measure, formatter)
            for task, task_scores, formatter in zip(task_chunk, scores, formatters, strict=True)
        }
        caption = " ".join(
            _generate_caption_sentences(
                measure, {task: results_by_task[task] for task in task_chunk}, columns
            )
        )
        name = f"paper-{measure.replace('_', '-')}"
        grids.append(arm_task_tables.build_grid(name, part_number, caption, ("Arm",), columns))
    return grids


def _select_column_results(cell_results: Sequence[CellResult], measure: str) -> Sequence[CellResult]:
    """Return the cell results of a task's column, or none if no run reached `measure` within the budget."""
    if measure != "final_return":
        # The random agent has a short budget, which would cap the learners' steps before they reach the measure.
        cap = get_smallest_budget(
            [cell_result for cell_result in cell_results if not cell_result.is_random_agent] or cell_results
        )
        cell_results = [cell_result for cell_result in cell_results if cell_result.cell.steps >= cap]
    return cell_results if is_measure_reached(cell_results, measure) else ()


def _collect_scaled_samples(cell_results: Sequence[CellResult], measure: str) -> dict[CellResult, Bounds]:
    """Map each of `cell_results` that has scores to its bounds of `measure`, with steps in thousands."""
    unit = 1 if measure == "final_return" else 1000
    samples = zip(cell_results, collect_samples(cell_results, measure), strict=True)
    return {cell_result: (low / unit, high / unit) for cell_result, (low, high) in samples if len(high)}


def _build_score_column(
    cell_results: Sequence[CellResult],
    scores: Mapping[CellResult, Bounds],
    measure: str,
    formatter: text.NumberFormatter,
) -> dict[arm_task_tables.RowHeader, GridEntry]:
    """Return one task's entries: mean and standard error, in bold unless significantly worse than the best."""
    means = [upper_bounds.mean() for _, upper_bounds in scores.values()]
    bold_mask = [False] * len(scores)
    if len(scores) > 1 and is_measure_comparable(list(scores), measure):
        best_index = np.argmax(means) if measure == "final_return" else np.argmin(means)
        bold_mask = significance.find_ties_with_best(list(scores.values()), int(best_index))
    column: dict[arm_task_tables.RowHeader, GridEntry] = {
        (cell_result.label,): GridEntry(text.MISSING_VALUE) for cell_result in cell_results
    }
    for (cell_result, (_, values)), mean, is_bold in zip(scores.items(), means, bold_mask, strict=True):
        note = f"± {formatter(estimates.compute_standard_error(values))}" if len(values) > 1 else ""
        column[(cell_result.label,)] = GridEntry(formatter(mean), note, "best" * is_bold)
    return column


def _generate_caption_sentences(
    measure: str,
    results_by_task: Mapping[str, Sequence[CellResult]],
    columns: Mapping[str, Mapping[arm_task_tables.RowHeader, GridEntry]],
) -> Iterator[str]:
    """Yield the sentences of the caption for the table of `measure` with the given `columns`."""
    seed_counts = sorted(
        {
            len(cell_result.final_runs)
            for cell_results in results_by_task.values()
            for cell_result in cell_results
            if cell_result.final_runs
        }
    )
    seeds_phrase = (
        text.format_plural(seed_counts[0], "seed")
        if len(seed_counts) == 1
        else f"{seed_counts[0]} to {seed_counts[-1]} seeds"
    )
    unit = "" if measure == "final_return" else ", in thousands (lower is better)"
    yield f"{MEASURES[measure].capitalize()}{unit}: mean ± standard error over {seeds_phrase}."
    if measure != "final_return":
        tasks_by_cap = group_by(
            results_by_task, lambda task: text.format_count(get_smallest_budget(results_by_task[task]))
        )
        cap_phrases = [
            cap + f" on {text.join_with_conjunction(names)}" * (len(tasks_by_cap) > 1)
            for cap, names in tasks_by_cap.items()
        ]
        yield f"A run that took longer or never got there counts as the smallest budget: {'; '.join(cap_phrases)}."
    if untested_tasks := [
        task for task, column in columns.items() if not any(entry.style_class for entry in column.values())
    ]:
        if len(untested_tasks) < len(columns):
            yield f"{_BOLD_CAPTION} The arms could not be tested on {text.join_with_conjunction(untested_tasks)}."
    else:
        yield _BOLD_CAPTION
    budgets_by_task = {
        task: {
            findings.get_reported_budget(cell_result) + cell_result.cell.pretraining_steps
            for cell_result in cell_results
        }
        for task, cell_results in results_by_task.items()
    }
    if unequal_tasks := [task for task, steps in budgets_by_task.items() if len(steps) > 1]:
        yield f"The arms had unequal budgets on {text.join_with_conjunction(unequal_tasks)}."
    if measure == "steps_to_threshold" and any(
        cell_result.unconfirmed for cell_results in results_by_task.values() for cell_result in cell_results
    ):
        yield "Some crossings of the threshold were not confirmed on fresh episodes."


def _build_time_tables(results: Results) -> list[Grid]:
    """Return the tables of worker seconds per million training steps."""
    seconds = {
        cell_result: 1e6 * time_per_step.compute_seconds_per_step(cell_result)
        for cell_result in results.non_tuning_results
    }
    results_by_task = group_by(
        (cell_result for cell_result in seconds if math.isfinite(seconds[cell_result])),
        lambda cell_result: cell_result.task,
    )
    grids = []
    for part_number, task_chunk in enumerate(arm_task_tables.split_task_columns(list(results_by_task)), 1):
        formatters = text.make_column_formatters(
            [[seconds[cell_result] for cell_result in results_by_task[task]] for task in task_chunk]
        )
        columns: dict[str, dict[arm_task_tables.RowHeader, GridEntry]] = {
            task: {
                (cell_result.label,): GridEntry(
                    formatter(seconds[cell_result]),
                    ""
                    if time_per_step.has_same_timing_conditions(cell_result, results_by_task[task][0])
                    else "*",
                )
                for cell_result in results_by_task[task]
            }
            for task, formatter in zip(task_chunk, formatters, strict=True)
        }
        machines = dict.fromkeys(
            cell_result.throughput["hardware"] for task in task_chunk for cell_result in results_by_task[task]
        )
        caption = f"Seconds of one worker for a million steps of training, on {'; '.join(machines)}."
        if any(entry.note for column in columns.values() for entry in column.values()):
            caption += " *Timed under other conditions than the task's first arm, such as more seeds at once."
        grids.append(arm_task_tables.build_grid("paper-time", part_number, caption, ("Arm",), columns))
    return grids
