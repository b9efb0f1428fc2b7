"""Generates the sentences of the report's Findings section."""

import math
from collections.abc import Sequence

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.labels import format_seeds
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.sections.contrasts import MEASURES, Contrast
from curiobench.reports.statistics import estimates, sample_size

MAX_FINDINGS = 60


def _describe_effect(contrast: Contrast) -> str:
    """Return a verb phrase with the size, direction and interval of the difference in `contrast`."""
    value = contrast.difference.value
    _, low, high = contrast.difference.negated if value < 0 else contrast.difference
    formatter = text.format_number if contrast.measure == "final_return" else text.format_count
    size, details = formatter(abs(value)), f"95% interval {formatter(low)} to {formatter(high)}"
    if contrast.measure == "final_return":
        return f"ended {size} {'higher' if value > 0 else 'lower'} in mean return ({details})"
    pair = contrast.cell_result, contrast.baseline
    cap = min(cell_result.cell.steps for cell_result in pair)
    # A run rounds its budget up to whole updates, so its own last steps still count.
    reached_counts = [
        sum(cell_result.get_scores(contrast.measure) <= (cap if cell_result.cell.steps > cap else math.inf))
        for cell_result in pair
    ]
    if tuple(reached_counts) != contrast.seed_counts:
        seeds = text.format_plural(reached_counts[0], "seed")
        details += f"; by {text.format_count(cap)} steps, {seeds} against {reached_counts[1]}"
    event = "reached the threshold" if contrast.measure == "steps_to_threshold" else "first succeeded"
    if contrast.measure == "steps_to_threshold" and contrast.cell_result.unconfirmed:
        details += "; crossings unconfirmed"
    return f"{event} {size} steps {'later' if value > 0 else 'sooner'} ({details})"


def _format_arm_name(cell_result: CellResult) -> str:
    """Return the label of `cell_result`, with its pre-training steps if it has any."""
    pretraining_steps = cell_result.cell.pretraining_steps
    if not pretraining_steps:
        return cell_result.label
    return f"{cell_result.label} (after {text.format_count(pretraining_steps)} pre-training steps)"


def get_reported_budget(cell_result: CellResult) -> int:
    """Return the requested steps, or the actual steps if rounding up to whole rollouts added more than 10%."""
    actual_steps = max((run.steps for run in cell_result.final_runs), default=0)
    return actual_steps if actual_steps > 1.1 * cell_result.cell.steps else cell_result.cell.steps


def _describe_sample_sizes(cell_results: Sequence[CellResult]) -> str:
    """Return a phrase with the seed counts of `cell_results`, and their budgets if those differ."""
    seed_counts = sorted({len(cell_result.final_runs) for cell_result in cell_results})
    budgets = sorted({get_reported_budget(cell_result) for cell_result in cell_results})
    description = (
        f"{seed_counts[0]} seeds each"
        if len(seed_counts) == 1
        else f"{seed_counts[0]} to {seed_counts[-1]} seeds"
    )
    if len(budgets) > 1:
        smallest, largest = text.format_count(budgets[0]), text.format_count(budgets[-1])
        description += f"; unequal budgets, {smallest} to {largest} steps"
    return description


def _describe_difference(contrasts: Sequence[Contrast]) -> str:
    """Return the sentence for the `contrasts` of two arms, at least one of which is significant."""
    cell_result, baseline = contrasts[0].cell_result, contrasts[0].baseline
    sample_sizes = _describe_sample_sizes([cell_result, baseline])
    effects = text.join_with_conjunction(
        [_describe_effect(contrast) for contrast in contrasts if contrast.is_significant]
    )
    nonsignificant_measures = text.join_with_conjunction(
        [MEASURES[contrast.measure] for contrast in contrasts if not contrast.is_significant], "or"
    )
    suffix = f", with no clear difference in {nonsignificant_measures}" if nonsignificant_measures else ""
    if "steps" in nonsignificant_measures and cell_result.cell.steps != baseline.cell.steps:
        suffix += f" (counted up to {text.format_count(min(cell_result.cell.steps, baseline.cell.steps))})"
    name, baseline_name = _format_arm_name(cell_result), _format_arm_name(baseline)
    return f"On {cell_result.task}, against {baseline_name} ({sample_sizes}), {name} {effects}{suffix}."


def _describe_no_difference(baseline: CellResult, cell_results: Sequence[CellResult]) -> str:
    """Return the sentence for `cell_results` that do not differ significantly from `baseline`."""
    arms = text.join_with_conjunction(
        _truncate_arm_list([_format_arm_name(cell_result) for cell_result in cell_results])
    )
    sample_sizes = _describe_sample_sizes([baseline, *cell_results])
    baseline_name = _format_arm_name(baseline)
    return f"On {baseline.task}, {arms} showed no clear difference from {baseline_name} ({sample_sizes})."


def _truncate_arm_list(items: list[str], max_length: int = 6) -> list[str]:
    """Return at most `max_length` of `items`, with "N more arms" as the last if any are omitted."""
    if len(items) <= max_length:
        return items
    return [*items[: max_length - 1], f"{len(items) - max_length + 1} more arms"]


def describe_result(cell_result: CellResult) -> str:
    """Return a clause with the final return and the seed count of `cell_result`."""
    returns = cell_result.get_scores("final_return")
    if not len(returns):
        reason = "no episode ended" if cell_result.final_runs else "no run finished"
        return f"{_format_arm_name(cell_result)} has no final return ({reason})"
    score = text.format_interval(estimates.estimate_iqm(returns))
    solved = (
        f", {len(cell_result.get_scores('steps_to_threshold'))} solved{', unconfirmed' * cell_result.unconfirmed}"
        if cell_result.cell.scores.threshold is not None
        else ""
    )
    seeds = text.format_plural(len(cell_result.final_runs), "seed")
    return f"{_format_arm_name(cell_result)} ended at a return of {score} ({seeds}{solved})"


def _describe_task_findings(
    cell_results: Sequence[CellResult], contrasts: Sequence[Contrast]
) -> list[tuple[int, str]]:
    """Return (rank, sentence) pairs for one task. The lowest ranks are kept when the findings are truncated."""
    contrasts_by_pair = group_by(
        (contrast for contrast in contrasts if contrast.is_decidable),
        lambda contrast: (contrast.cell_result, contrast.baseline),
    )
    sentences = []
    ties: dict[CellResult, list[CellResult]] = {}
    for (cell_result, baseline), pair in contrasts_by_pair.items():
        if any(contrast.is_significant for contrast in pair):
            sentences.append((_rank_finding([cell_result], baseline), _describe_difference(pair)))
        elif cell_result.entry.focus:
            ties.setdefault(cell_result, []).append(baseline)
        else:
            ties.setdefault(baseline, []).append(cell_result)
    sentences += [
        (_rank_finding(arms, other) + 1, _describe_no_difference(other, arms)) for other, arms in ties.items()
    ]
    tests = [contrast for contrast in contrasts if not math.isnan(contrast.p_value)]
    if undecidable := [contrast for contrast in tests if not contrast.is_decidable]:
        names = list(dict.fromkeys(_format_arm_name(contrast.cell_result) for contrast in undecidable))
        arms = text.join_with_conjunction(_truncate_arm_list(names))
        seed_count = min(min(contrast.seed_counts) for contrast in undecidable)
        sentence = (
            f"On {cell_results[0].task}, this design cannot show a difference for {arms}, whatever the results:"
            f" with {seed_count} seeds, none of {len(tests)} tests can pass"
            f" Holm's correction; {sample_size.format_required_seeds(len(tests))}."
        )
        sentences.append((-3, sentence))
    tested = {cell_result for pair in contrasts_by_pair for cell_result in pair}
    if untested := [cell_result for cell_result in cell_results if cell_result not in tested]:
        descriptions = _truncate_arm_list([describe_result(cell_result) for cell_result in untested])
        sentence = f"On {cell_results[0].task}, {text.join_with_conjunction(descriptions)}."
        if any(
            0 < len(cell_result.get_scores("final_return")) < sample_size.MIN_SEEDS
            for cell_result in untested
        ):
            sentence += f" With fewer than {sample_size.MIN_SEEDS} seeds, this only describes the runs"
            sentence += (
                f"; {sample_size.format_required_seeds(len(contrasts))} show a difference."
                if contrasts and sample_size.compute_required_seeds(len(contrasts))
                else "."
            )
        sentences.append((4, sentence))
    return sentences


def _rank_finding(cell_results: Sequence[CellResult], baseline: CellResult) -> int:
    """Return a finding's sort key, regardless of its outcome: the focus is first, then the effects of bonuses."""
    if any(cell_result.entry.focus for cell_result in (*cell_results, baseline)):
        return -2
    tests_bonus = any(
        cell_result.cell.algo == baseline.cell.algo and cell_result.cell.reward != "extrinsic"
        for cell_result in cell_results
    )
    return 0 if tests_bonus else 2


def describe_findings(results: Results, contrasts: Sequence[Contrast]) -> list[str]:
    """Return up to `MAX_FINDINGS` sentences on `contrasts`, then those on tuning, absent runs and speed."""
    ranked = [
        (rank, task, sentence)
        for task, cell_results in results.by_task.items()
        for rank, sentence in _describe_task_findings(
            cell_results, [contrast for contrast in contrasts if contrast.cell_result.task == task]
        )
    ]
    by_task: dict[str, list[str]] = {}
    for _, task, sentence in sorted(ranked, key=lambda item: item[0])[:MAX_FINDINGS]:
        by_task.setdefault(task, []).append(sentence)
    sentences = [sentence for group in by_task.values() for sentence in group]
    if len(ranked) > MAX_FINDINGS:
        omitted = text.format_plural(len(ranked) - MAX_FINDINGS, "more finding")
        sentences.append(f"The tables of results and comparisons hold the evidence for {omitted}.")
    return (
        sentences
        + _describe_tuning_budgets(results)
        + describe_missing_runs(results)
        + describe_excluded_runs(results)
        + _describe_speeds(results)
    )


def _describe_tuning_budgets(results: Results) -> list[str]:
    """Return a sentence on each arm's tuning budget and any reuse of tuning seeds, if any arm was tuned."""
    trials_by_arm = group_by(results.tuning_trials, lambda each: each.cell_result.entry.arm)
    if not trials_by_arm:
        return []
    budgets = [
        f"{arm}, {text.format_plural(len(tuning_trials), 'cell')} and "
        f"{text.format_count(sum(each.steps for each in tuning_trials))} steps"
        for arm, tuning_trials in trials_by_arm.items()
    ]
    untuned = dict.fromkeys(
        cell_result.entry.arm
        for cell_result in results.cell_results
        if cell_result.entry.arm not in trials_by_arm
    )
    budgets += [f"{arm}, none" for arm in untuned]
    # An earlier version of the experiment may have tuned on seeds that the current one treats as unused.
    tuning_seeds = {
        (each.cell_result.task, each.cell_result.entry.arm, seed)
        for each in results.tuning_trials
        for seed in each.cell_result.entry.seeds
    }
    reused_seeds = [
        seed
        for cell_result in results.non_tuning_results
        for seed in cell_result.entry.seeds
        if (cell_result.task, cell_result.entry.arm, seed) in tuning_seeds
    ]
    claim = (
        f"Seeds {format_seeds(reused_seeds)} were also tuned on, which may bias the findings."
        if reused_seeds
        else "Findings use only seeds that played no part in tuning."
    )
    return [f"{claim} Tuning budgets: {'; '.join(budgets)}."]


def describe_missing_runs(results: Results) -> list[str]:
    """Return a sentence that counts the diverged, failed and interrupted runs, if there are any."""
    runs = {
        (cell_result.cell.id, run.seed): run
        for cell_result in results.cell_results
        for run in cell_result.runs
    }.values()
    counts = {
        "diverged (scored as the worst return)": sum(run.diverged for run in runs),
        "failed (left out)": sum(run.status == "failed" and not run.diverged for run in runs),
        "did not finish (left out)": sum(run.status == "interrupted" for run in runs),
    }
    parts = [f"{count:,} {description}" for description, count in counts.items() if count]
    if not parts:
        return []
    return [f"Of {text.format_plural(len(runs), 'run')}, {text.join_with_conjunction(parts)}."]


def describe_excluded_runs(results: Results) -> list[str]:
    """Return a sentence that counts the finished runs excluded from `results`, if there are any."""
    runs = text.format_plural(results.excluded_run_count, "finished run")
    sentence = (
        f"This leaves out {runs} of earlier code or of what is no longer asked for: `report --all` has them."
    )
    return [sentence] if results.excluded_run_count else []


def _describe_speeds(results: Results) -> list[str]:
    """Return a sentence for each environment and machine, if `results` has only speed measurements."""
    if results.cell_results or results.speed.empty:
        return []
    sentences = []
    for (env, hardware), rows in results.speed.groupby(["env", "hardware"], sort=False):
        parts = []
        for workload, speeds in rows.groupby("work", sort=False)["steps_per_second"]:
            speed_range = " to ".join(dict.fromkeys(map(text.format_count, (speeds.min(), speeds.max()))))
            subject = "the simulator alone" if workload == "simulator" else str(workload)
            parts.append(f"{subject} ran at {speed_range}")
        sentences.append(f"On {env} ({hardware}), {text.join_with_conjunction(parts)} steps per second.")
    return sentences
