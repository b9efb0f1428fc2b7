"""The report's first section: whether each arm did better or worse, and its relative time per step."""

import math
import statistics
from collections.abc import Mapping, Sequence, Sized

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.pairing import get_focus_key
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.render.document import Grid, GridEntry
from curiobench.reports.sections import arm_task_tables, findings, time_per_step
from curiobench.reports.sections.contrasts import MEASURES, Contrast
from curiobench.reports.sections.pairwise_outcomes import PairwiseOutcome, group_by_task

ComparisonsByOutcome = Mapping[str, Sequence[PairwiseOutcome]]

_TIME_COLUMN = "time per step"
_OUTCOME_VERBS = {"better": "beat", "worse": "lost to", "mixed": "had mixed results against"}


def describe_verdicts(results: Results, comparisons: Sequence[PairwiseOutcome]) -> list[str]:
    """Return one sentence for each task that summarises its `comparisons`."""
    comparisons_by_task = group_by_task(comparisons)
    sentences = []
    for task, cell_results in results.by_task.items():
        clause = (
            _summarize_task(comparisons_by_task[task])
            if task in comparisons_by_task
            else findings.describe_result(cell_results[0])
        )
        sentences.append(f"On {task}, {clause}.")
    return sentences


def _summarize_task(comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return a clause for each focus, which counts every other arm once, or one clause if there is no focus."""
    if not all(comparison.cell_result.entry.focus for comparison in comparisons):
        return _summarize_comparisons(comparisons)
    swapped_comparisons = [
        comparison.swapped
        for comparison in comparisons
        if get_focus_key(comparison.baseline.entry) not in (None, get_focus_key(comparison.cell_result.entry))
    ]
    groups = group_by(
        [*comparisons, *swapped_comparisons], lambda comparison: get_focus_key(comparison.cell_result.entry)
    )
    return "; ".join(dict.fromkeys(map(_summarize_comparisons, groups.values())))


def _summarize_comparisons(comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return a clause that summarises the outcomes of `comparisons` on one task."""
    groups = group_by(comparisons, lambda comparison: comparison.outcome)
    first_result, comparison_count = comparisons[0].cell_result, len(comparisons)
    has_one_arm = all(comparison.cell_result is first_result for comparison in comparisons)
    are_all_focus = all(comparison.cell_result.entry.focus for comparison in comparisons)
    if significant := {outcome: groups[outcome] for outcome in _OUTCOME_VERBS if outcome in groups}:
        if has_one_arm:
            clause = _describe_single_arm(significant, comparisons)
        elif are_all_focus:
            clause = _describe_swept_focus(significant, comparisons)
        else:
            clause = _describe_multiple_arms(significant, comparisons)
        has_unequal_budgets = any(
            comparison.significant_contrasts and _has_unequal_budgets(comparison)
            for comparison in comparisons
        )
        return clause + " (unequal budgets)" * has_unequal_budgets
    if not (unclear := groups.get("unclear")):
        return (
            "there are too few seeds to tell"
            if "too few seeds" in groups
            else "there is nothing to compare yet"
        )
    tested = "arm" if len(unclear) == comparison_count else "arm that could be tested"
    if has_one_arm or are_all_focus:
        subject = first_result.label if has_one_arm else first_result.entry.arm
        baseline_name = _format_baseline_name(unclear, f"any other {tested}")
        return f"{subject} did not clearly differ from {baseline_name}"
    return f"no {tested} clearly differed from {_format_baseline_name(unclear, 'its baseline')}"


def _describe_single_arm(significant: ComparisonsByOutcome, comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return a clause such as "A beat B, and lost to C", for `comparisons` that all have the same first arm."""
    clauses = []
    for index, (outcome, group) in enumerate(significant.items()):
        baselines = [comparison.baseline for comparison in group]
        arms = _format_arms(baselines, len(comparisons), is_first_clause=index == 0)
        clauses.append(f"{_OUTCOME_VERBS[outcome]} {arms}")
    return f"{comparisons[0].cell_result.label} {', and '.join(clauses)}"


def _describe_swept_focus(significant: ComparisonsByOutcome, comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return a clause that counts the `significant` outcomes among the comparisons of a swept focus."""
    counts = text.join_with_conjunction(
        [f"{outcome} in {len(group)}" for outcome, group in significant.items()]
    )
    return f"{comparisons[0].cell_result.entry.arm} was {counts} of its {len(comparisons)} comparisons"


def _describe_multiple_arms(significant: ComparisonsByOutcome, comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return clauses such as "A and B beat C; D lost to C", one for each outcome in `significant`."""
    has_one_baseline = len({comparison.baseline for comparison in comparisons}) == 1
    clauses = []
    for index, (outcome, group) in enumerate(significant.items()):
        cell_results = [comparison.cell_result for comparison in group]
        arms = _format_arms(cell_results, len(comparisons), is_first_clause=index == 0)
        if outcome == "better" and len(group) > 2 and has_one_baseline:
            arms += _describe_best_arm(group)
        # "2 of 3 arms beat A" would say that the third was compared with A too.
        described = group if _should_list_names(group, is_first_clause=index == 0) else comparisons
        clauses.append(
            f"{arms} {_OUTCOME_VERBS[outcome]} {_format_baseline_name(described, 'their baselines')}"
        )
    return "; ".join(clauses)


def _format_baseline_name(comparisons: Sequence[PairwiseOutcome], fallback: str) -> str:
    """Return the label of the baseline that all `comparisons` share, or `fallback` if there are several."""
    labels = {comparison.baseline.label for comparison in comparisons}
    return labels.pop() if len(labels) == 1 else fallback


def _describe_best_arm(comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return ", led by X," for the largest gain, or "" if another arm's interval reaches that gain.

    A gain in return takes precedence over a gain in steps.
    """
    contrasts = [comparison.significant_contrasts[0] for comparison in comparisons]
    best = max(contrasts, key=lambda contrast: (-list(MEASURES).index(contrast.measure), contrast.gain.value))
    others = [contrast for contrast in contrasts if contrast is not best and contrast.measure == best.measure]
    exceeds_others = all(contrast.gain.high < best.gain.value for contrast in others)
    return f", led by {best.cell_result.label}," if exceeds_others else ""


def _should_list_names(arms: Sized, *, is_first_clause: bool) -> bool:
    """Return whether to list `arms` by name. For brevity, the first clause lists up to two, and later ones one."""
    return len(arms) <= 1 + is_first_clause


def _format_arms(cell_results: Sequence[CellResult], total_count: int, *, is_first_clause: bool) -> str:
    """Return the labels of `cell_results`, or their count out of `total_count` if there are too many to list."""
    if _should_list_names(cell_results, is_first_clause=is_first_clause):
        return text.join_with_conjunction([cell_result.label for cell_result in cell_results])
    arm_count = len(cell_results)
    return f"all {total_count} arms" if arm_count == total_count else f"{arm_count} of {total_count} arms"


def _format_effect_size(contrast: Contrast) -> str:
    """Format the gain of `contrast`, such as "return +20" or "solved 5k sooner"."""
    value = contrast.gain.value
    if contrast.measure == "final_return":
        return f"return {'+' * (value > 0)}{text.format_number(value)}"
    event = "solved" if contrast.measure == "steps_to_threshold" else "success"
    return f"{event} {text.format_count(abs(value))} {'sooner' if value > 0 else 'later'}"


def _has_unequal_budgets(comparison: PairwiseOutcome) -> bool:
    """Return whether the two arms of `comparison` differ in training or pre-training steps."""
    pair = comparison.cell_result, comparison.baseline
    budgets = {
        (findings.get_reported_budget(cell_result), cell_result.cell.pretraining_steps)
        for cell_result in pair
    }
    return len(budgets) > 1


def _build_outcome_entry(comparison: PairwiseOutcome) -> GridEntry:
    """Return the table entry with the outcome of `comparison` and its effect sizes."""
    # The first significant difference in each direction.
    first_by_outcome = {contrast.outcome: contrast for contrast in reversed(comparison.significant_contrasts)}
    note = ", ".join(
        _format_effect_size(contrast)
        for contrast in comparison.significant_contrasts
        if contrast is first_by_outcome[contrast.outcome]
    )
    outcome = comparison.outcome
    return GridEntry(outcome + "*" * _has_unequal_budgets(comparison), note, outcome.replace(" ", "-"))


def _build_time_entry(comparisons: Sequence[PairwiseOutcome]) -> GridEntry:
    """Return the table entry with the median and range of the time-per-step ratios of `comparisons`."""

    def format_ratio(ratio: float) -> str:
        return f"{ratio:.1f}" if ratio >= 0.1 else f"{ratio:.1g}"

    pairs = [(comparison.cell_result, comparison.baseline) for comparison in comparisons]
    ratios = {pair: time_per_step.compute_time_ratio(*pair) for pair in pairs}
    finite_ratios = {pair: ratio for pair, ratio in ratios.items() if math.isfinite(ratio)}
    if not finite_ratios:
        return GridEntry(text.MISSING_VALUE)
    low, median, high = (
        format_ratio(reduce(finite_ratios.values())) for reduce in (min, statistics.median, max)
    )
    prefix = "~" * (not all(time_per_step.has_same_timing_conditions(*pair) for pair in finite_ratios))
    return GridEntry(f"{prefix}{median}x", f"{low} to {high}" * (low != high))


def build_verdict_tables(name: str, comparisons: Sequence[PairwiseOutcome]) -> list[Grid]:
    """Return the tables of `comparisons`, with a row for each pair of arms and a column for each task."""
    comparisons_by_task = group_by_task(comparisons)
    grids = []
    task_chunks = arm_task_tables.split_task_columns(list(comparisons_by_task))
    for part_number, task_chunk in enumerate(task_chunks, 1):
        rows: dict[arm_task_tables.RowHeader, list[PairwiseOutcome]] = {}
        columns: dict[str, dict[arm_task_tables.RowHeader, GridEntry]] = {task: {} for task in task_chunk}
        for comparison in (comparison for task in task_chunk for comparison in comparisons_by_task[task]):
            row_header = comparison.cell_result.label, comparison.baseline.label
            rows.setdefault(row_header, []).append(comparison)
            columns[comparison.cell_result.task][row_header] = _build_outcome_entry(comparison)
        caption = "Better or worse: a clear difference in final return, steps to threshold or steps to first success."
        caption += " Unclear does not mean equal."
        if any(_has_unequal_budgets(comparison) for row in rows.values() for comparison in row):
            caption += " *The two arms had unequal budgets."
        time_column = {row_header: _build_time_entry(row) for row_header, row in rows.items()}
        if any(entry.text != text.MISSING_VALUE for entry in time_column.values()):
            columns[_TIME_COLUMN] = time_column
        if any(entry.text.startswith("~") for entry in time_column.values()):
            caption += " ~Rough: they were timed under different conditions."
        grids.append(arm_task_tables.build_grid(name, part_number, caption, ("arm", "against"), columns))
    return grids
