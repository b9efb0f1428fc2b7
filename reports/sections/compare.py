"""Compares two results directories, from before and after a change, and detects regressions."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd

from curiobench.reports.data import labels, records
from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.labels import format_speed_name
from curiobench.reports.data.records import ResultError
from curiobench.reports.data.results import Results, load
from curiobench.reports.data.throughput import SPEED_KEY
from curiobench.reports.render import document, text
from curiobench.reports.sections import provenance
from curiobench.reports.statistics import estimates, gate, sample_size
from curiobench.reports.statistics.estimates import Estimate, Floats
from curiobench.reports.statistics.gate import Sample, Verdict

TOLERANCE = 0.05  # of the distance from the random agent's score to the reference score
SPEED_TOLERANCE = 0.15  # of the base's speed
GATED = {"final_return": "final return", "mean_return": "area under curve"}

Status = Literal["passed", "regressed", "missing", "failed", "undecided", "skipped", "not gated"]
_FAILURE_STATUSES = ("regressed", "missing", "failed")


class Check(msgspec.Struct, kw_only=True):
    """One row of the comparison. NaN becomes null in JSON."""

    task: str = ""
    arm: str = ""
    measure: str
    status: Status
    reason: str = ""
    base: float = math.nan
    new: float = math.nan
    change: float = math.nan  # new minus base; for speeds, as a fraction of the base
    low: float = math.nan
    high: float = math.nan
    margin: float = math.nan  # the loss that is tolerated, in the units of `change`
    adjusted_p: float = math.nan


@dataclass(frozen=True)
class Comparison:
    markdown: str
    failed: bool
    checks: list[Check]


def compare_results(
    base_directory: Path,
    new_directory: Path,
    output_directory: Path,
    *,
    tolerance: float = TOLERANCE,
    speed_tolerance: float = SPEED_TOLERANCE,
    strict: bool = False,
) -> Comparison:
    """Compare `new_directory` with `base_directory`, and write compare.md and compare.json to `output_directory`.

    With `strict`, a skipped gate also fails.
    """
    if not 0 <= tolerance < math.inf:
        raise ResultError(f"tolerance must be finite and at least 0, such as {TOLERANCE}; got {tolerance}")
    if not 0 <= speed_tolerance < 1:
        raise ResultError(f"speed_tolerance must be at least 0 and below 1; got {speed_tolerance}")
    base_results, new_results = load(base_directory), load(new_directory)
    matches = _match_cell_results(base_results, new_results, base_directory, new_directory)
    speed_matches = _match_speeds(base_results.speed, new_results.speed)
    if not any(new_result for _, new_result in matches) and not any(rows for _, rows in speed_matches):
        raise ResultError(
            f"{base_directory} and {new_directory} have no arm and task, and no speed measurement, in common"
        )
    checks = [
        *_build_learning_checks(matches, new_results, tolerance),
        *_build_speed_checks(speed_matches, speed_tolerance),
    ]
    statuses = {check.status for check in checks}
    if statuses & {*_FAILURE_STATUSES, *["skipped"] * strict}:
        verdict = "failed"
    else:  # a pass requires at least one passed gate and no undecided gate
        verdict = "undecided" if "undecided" in statuses or "passed" not in statuses else "passed"
    failed = verdict != "passed"
    options = {"tolerance": tolerance, "speed_tolerance": speed_tolerance, "strict": strict}
    differences = dict.fromkeys(
        phrase
        for base_result, new_result in matches
        if new_result
        for phrase in provenance.describe_differences({"BASE": base_result, "NEW": new_result})
    )
    markdown = _render_markdown(checks, verdict, list(differences), options)
    content = {"format": records.FORMAT, "failed": failed, "verdict": verdict, **options, "checks": checks}
    document.save_file(output_directory / "compare.md", markdown, output_directory)
    json_bytes = msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"
    document.save_file(output_directory / "compare.json", json_bytes, output_directory)
    return Comparison(markdown, failed, checks)


def _group_by_match_key(results: Results) -> dict[str, list[CellResult]]:
    """Group cell results by arm, environment, protocol and swept values.

    The key omits settings and source code, since a comparison measures the effect of changing them.
    """

    def build_key(cell_result: CellResult) -> str:
        swept = {} if cell_result.entry.role == "selected" else cell_result.entry.swept
        cell = cell_result.cell
        return labels.to_canonical_json([cell_result.entry.arm, cell.env, cell.protocol, swept])

    return group_by(results.non_tuning_results, build_key)


def _describe_simulator(cell_result: CellResult) -> str:
    release = [f"EnvPool {cell_result.envpool_release}"] if cell_result.envpool_release else []
    return labels.append_details(f"the {cell_result.cell.backend} back end", release)


def _has_same_simulator(base_result: CellResult, new_result: CellResult) -> bool:
    """Return whether both cell results used the same back end and EnvPool release.

    A cell whose runs never started has no release. It matches any, and is later reported as missing.
    """
    releases = {base_result.envpool_release, new_result.envpool_release} - {None}
    return base_result.cell.backend == new_result.cell.backend and len(releases) < 2


def _match_cell_results(
    base_results: Results, new_results: Results, base_directory: Path, new_directory: Path
) -> list[tuple[CellResult, CellResult | None]]:
    """Pair each cell result of `base_results` with its counterpart in `new_results`, or with None.

    Raise ResultError if a match is ambiguous, or differs in simulator or steps.
    """
    new_by_key = _group_by_match_key(new_results)
    matches: list[tuple[CellResult, CellResult | None]] = []
    for key, cell_results in _group_by_match_key(base_results).items():
        for cell_result in cell_results:
            name = f"{cell_result.entry.arm!r} on {cell_result.cell.env}"
            new_matches, base_matches = new_by_key.get(key, []), cell_results
            if len(new_matches) > 1 or len(base_matches) > 1:
                simulator = _describe_simulator(cell_result)
                new_matches = [other for other in new_matches if _describe_simulator(other) == simulator]
                base_matches = [other for other in base_matches if _describe_simulator(other) == simulator]
            if len(new_matches) > 1 or len(base_matches) > 1:  # such as a short run and a long run of one arm
                new_matches = [other for other in new_matches if other.cell.steps == cell_result.cell.steps]
                base_matches = [other for other in base_matches if other.cell.steps == cell_result.cell.steps]
            for directory, candidates in ((base_directory, base_matches), (new_directory, new_matches)):
                if len(candidates) > 1:
                    raise ResultError(
                        f"{name} is ambiguous: {directory} has {len(candidates)} matching cells;"
                        " give them distinct labels"
                    )
            if new_matches and not _has_same_simulator(cell_result, new_matches[0]):
                raise ResultError(
                    f"{name} ran on {_describe_simulator(cell_result)} in {base_directory} but on"
                    f" {_describe_simulator(new_matches[0])} in {new_directory}, which is another task:"
                    " rerun one with the other's --backend and EnvPool release"
                )
            if new_matches and new_matches[0].cell.steps != cell_result.cell.steps:
                raise ResultError(
                    f"{name} has {cell_result.cell.steps:,} steps in {base_directory} but"
                    f" {new_matches[0].cell.steps:,} in {new_directory}: rerun one with --steps"
                )
            matches.append((cell_result, new_matches[0] if new_matches else None))
    return matches


def _build_change_check(
    cell_result: CellResult, measure: str, base_scores: Floats, new_scores: Floats
) -> Check:
    """Return an ungated `Check` with the difference between the means of `new_scores` and `base_scores`."""
    check = Check(task=cell_result.task, arm=cell_result.label, measure=measure, status="not gated")
    if len(base_scores) and len(new_scores):
        check.base, check.new = float(base_scores.mean()), float(new_scores.mean())
        check.change, check.low, check.high = estimates.estimate_mean_difference(new_scores, base_scores)
    return check


def _compute_tolerance_scale(cell_result: CellResult, scores: Floats) -> float:
    """Return the distance from the random score to the reference score, or else the absolute mean of `scores`.

    The distance is preferred because a return may be near 0, or negative.
    """
    task_scores = cell_result.cell.scores
    if task_scores.random is not None and task_scores.reference is not None:
        return abs(task_scores.reference - task_scores.random)
    return abs(float(scores.mean())) if len(scores) else 0.0


def _check_unfinished_runs(cell_result: CellResult) -> Iterator[Check]:
    """Yield a failing `Check` if any run of `cell_result` did not finish."""
    counts = Counter(run.status for run in cell_result.runs if run.status != "finished")
    if counts:
        summary = text.join_with_conjunction([f"{count} {status}" for status, count in counts.items()])
        reason = f"{summary} of {len(cell_result.runs)} in NEW"
        status: Status = "failed" if "failed" in counts else "missing"
        yield Check(
            task=cell_result.task, arm=cell_result.label, measure="runs", status=status, reason=reason
        )


def _generate_ungated_checks(base_result: CellResult, new_result: CellResult) -> Iterator[Check]:
    """Yield informational checks of steps to threshold and steps per second, where they are comparable."""
    measure = "steps_to_threshold"
    threshold = base_result.cell.scores.threshold
    has_same_threshold = threshold is not None and threshold == new_result.cell.scores.threshold
    if has_same_threshold and base_result.unconfirmed == new_result.unconfirmed:
        yield _build_change_check(
            base_result,
            "steps to threshold",
            base_result.get_capped_steps(measure),
            new_result.get_capped_steps(measure),
        )
    base_speed = base_result.throughput["steps_per_second"]
    new_speed = new_result.throughput["steps_per_second"]
    if math.isfinite(base_speed * new_speed) and base_result.conditions == new_result.conditions:
        check = Check(
            task=base_result.task,
            arm=base_result.label,
            measure="steps/s",
            status="not gated",
            reason="one timing",
        )
        check.base, check.new, check.change = base_speed, new_speed, new_speed / base_speed - 1
        yield check


def _apply_verdicts(gated_checks: Sequence[Check], verdicts: Sequence[Verdict]) -> None:
    """Copy each verdict's status and adjusted p-value to its check, and clear the reason of a decided check."""
    for check, verdict in zip(gated_checks, verdicts, strict=True):
        check.status, check.adjusted_p = verdict
        if verdict.status != "undecided":
            check.reason = ""


def _build_learning_checks(
    matches: Sequence[tuple[CellResult, CellResult | None]], new_results: Results, tolerance: float
) -> list[Check]:
    """Return the checks of each pair in `matches`, and of cell results that exist only in `new_results`."""
    checks, gated_checks, samples = [], [], []
    required_seeds = sample_size.compute_required_seeds(len(GATED) * len(matches)) or "no number"
    if not matches:
        checks.append(Check(measure="learning", status="skipped", reason="BASE has no training results"))
    for base_result, new_result in matches:
        if new_result is None:
            reason = "NEW has no such arm with this task, protocol and swept values"
            checks.append(
                Check(
                    task=base_result.task,
                    arm=base_result.label,
                    measure="runs",
                    status="missing",
                    reason=reason,
                )
            )
            continue
        checks += _check_unfinished_runs(new_result)
        for measure, title in GATED.items():
            base_scores, new_scores = base_result.get_scores(measure), new_result.get_scores(measure)
            check = _build_change_check(base_result, title, base_scores, new_scores)
            check.margin = tolerance * _compute_tolerance_scale(base_result, base_scores)
            check.reason = (
                f"too few seeds ({len(base_scores)} and {len(new_scores)}); {required_seeds} a side would do"
            )
            checks.append(check)
            if len(base_scores) and new_result.final_runs and not len(new_scores):
                check.status, check.reason = "missing", "no episode ended in NEW"
            else:
                gated_checks.append(check)
                samples.append(Sample(base_scores, new_scores, check.margin))
        checks += _generate_ungated_checks(base_result, new_result)
    _apply_verdicts(gated_checks, gate.evaluate_score_gates(samples))
    matched = {new_result for _, new_result in matches}
    for cell_result in (
        cell_result for cell_result in new_results.non_tuning_results if cell_result not in matched
    ):
        checks.append(
            Check(
                task=cell_result.task,
                arm=cell_result.label,
                measure="runs",
                status="not gated",
                reason="only in NEW",
            )
        )
        checks += _check_unfinished_runs(cell_result)
    return checks


SpeedRow = dict[Any, Any]  # of `Results.speed`


def _match_speeds(
    base_speeds: pd.DataFrame, new_speeds: pd.DataFrame
) -> list[tuple[SpeedRow, list[SpeedRow]]]:
    """Pair each row of `base_speeds` with the rows of `new_speeds` for the same workload, on any hardware."""
    candidates = new_speeds.to_dict("records")
    return [
        (row, [other for other in candidates if all(row[key] == other[key] for key in SPEED_KEY)])
        for row in base_speeds.to_dict("records")
    ]


def _build_speed_checks(matches: Sequence[tuple[SpeedRow, list[SpeedRow]]], tolerance: float) -> list[Check]:
    """Return a check for each speed measurement in `matches`. It is skipped unless the hardware is the same."""
    if not matches:
        return [Check(measure="speed", status="skipped", reason="BASE has no speed results")]
    checks, gated_checks, samples = [], [], []
    for base_row, candidates in matches:
        workers = text.format_plural(base_row["workers"], "worker")
        arm = f"{format_speed_name(base_row)}, {base_row['seeds']} x {base_row['num_envs']}, {workers}"
        check = Check(task=base_row["env"], arm=arm, measure="speed", status="skipped", margin=tolerance)
        checks.append(check)
        new_row = next((row for row in candidates if row["hardware"] == base_row["hardware"]), None)
        if new_row is None:
            check.reason = (
                f"other hardware: {base_row['hardware']} and {candidates[0]['hardware']}"
                if candidates
                else "not measured in NEW"
            )
            continue
        sample = Sample(np.array(base_row["repeats"]), np.array(new_row["repeats"]), tolerance)
        check.base, check.new = base_row["steps_per_second"], new_row["steps_per_second"]
        check.change, check.low, check.high = gate.estimate_speed_change(sample.base, sample.new)
        check.reason = f"fewer than {gate.MIN_REPEATS} repeats"
        gated_checks.append(check)
        samples.append(sample)
    _apply_verdicts(gated_checks, gate.evaluate_speed_gates(samples))
    return checks


def _format_check_row(check: Check) -> dict[str, str]:
    """Format `check` as a row of the Markdown tables."""
    format_value = text.format_number if check.measure in GATED.values() else text.format_count
    format_change = text.format_percent if check.measure in ("speed", "steps/s") else format_value
    return {
        "task": check.task,
        "arm": check.arm,
        "measure": check.measure,
        "base": format_value(check.base),
        "new": format_value(check.new),
        "change": text.format_interval(Estimate(check.change, check.low, check.high), format_change),
        "tolerated": format_change(-check.margin),
        "Holm p": text.format_p_value(check.adjusted_p),
        "verdict": f"{check.status}: {check.reason}" if check.reason else check.status,
    }


def _render_markdown(
    checks: Sequence[Check], verdict: str, differences: list[str], options: dict[str, Any]
) -> str:
    """Render compare.md, with `checks` grouped by status."""
    counts = Counter(check.status for check in checks if check.status != "not gated")
    groups = {
        "Failures": [check for check in checks if check.status in _FAILURE_STATUSES],
        "Gates with too little data": [check for check in checks if check.status == "undecided"],
        "Skipped gates": [check for check in checks if check.status == "skipped"],
        "Changes": [check for check in checks if check.status in ("passed", "not gated")],
    }
    return document.render_template(
        "compare.md",
        verdict=verdict,
        differences=text.join_with_conjunction(differences) if differences else "",
        counts=text.join_with_conjunction([f"{count} {status}" for status, count in counts.items()]),
        tables={
            title: pd.DataFrame(map(_format_check_row, group)) for title, group in groups.items() if group
        },
        level=gate.SIGNIFICANCE_LEVEL,
        **options,
    )
