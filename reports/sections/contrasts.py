"""Significance tests of the differences between the arms of a task."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.pairing import list_comparison_pairs
from curiobench.reports.data.results import Results
from curiobench.reports.statistics import estimates, sample_size, significance
from curiobench.reports.statistics.estimates import Bounds, Estimate

MEASURES = {
    "final_return": "final return",
    "steps_to_threshold": "steps to threshold",
    "steps_to_first_success": "steps to first success",
}


@dataclasses.dataclass(frozen=True)
class Contrast:
    """The mean of `cell_result` minus the mean of `baseline` on one measure, and its significance test."""

    cell_result: CellResult
    baseline: CellResult
    measure: str
    seed_counts: tuple[int, int]
    difference: Estimate
    p_value: float  # NaN with too few seeds to test
    adjusted_p: float = math.nan
    is_decidable: bool = False  # whether significance is attainable with these seed counts, after correction

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p <= sample_size.ALPHA

    @property
    def gain(self) -> Estimate:
        """The difference, signed so that higher is better."""
        return self.difference if self.measure == "final_return" else self.difference.negated

    @property
    def outcome(self) -> str:
        if not self.is_decidable:
            return "too few seeds"
        return ("better" if self.gain.value > 0 else "worse") if self.is_significant else "unclear"

    @property
    def swapped(self) -> "Contrast":
        """The same test, with `cell_result` and `baseline` exchanged."""
        return dataclasses.replace(
            self,
            cell_result=self.baseline,
            baseline=self.cell_result,
            seed_counts=(self.seed_counts[1], self.seed_counts[0]),
            difference=self.difference.negated,
        )


def get_smallest_budget(cell_results: Sequence[CellResult]) -> int:
    return min(cell_result.cell.steps for cell_result in cell_results)


def collect_samples(cell_results: Sequence[CellResult], measure: str) -> list[Bounds]:
    """Return the bounds of `measure` for each of `cell_results`. Step counts are capped at the smallest budget."""
    if measure == "final_return":
        return [(cell_result.get_scores(measure),) * 2 for cell_result in cell_results]
    budget = get_smallest_budget(cell_results)
    return [cell_result.compute_step_bounds(measure, budget) for cell_result in cell_results]


def is_measure_reached(cell_results: Sequence[CellResult], measure: str) -> bool:
    """Return whether any run of `cell_results` has a value of `measure` within the smallest budget."""
    cap = math.inf if measure == "final_return" else get_smallest_budget(cell_results)
    return any((cell_result.get_scores(measure) <= cap).any() for cell_result in cell_results)


def is_measure_comparable(cell_results: Sequence[CellResult], measure: str) -> bool:
    """Return whether some run reached `measure`, and a difference in it could be attributed to the arms."""
    if measure == "steps_to_threshold" and len({cell_result.unconfirmed for cell_result in cell_results}) > 1:
        return False  # unconfirmed crossings are biased towards earlier steps
    if (
        measure == "steps_to_first_success"
        and len({cell_result.cell.settings.get("num_envs") for cell_result in cell_results}) > 1
        and all(
            (cell_result.get_final_values("episodes_to_first_success") <= 1).all()
            for cell_result in cell_results
        )
    ):
        return False  # if every run succeeds in its first episode, the steps only reflect `num_envs`
    return is_measure_reached(cell_results, measure)


def _compute_pair_contrasts(cell_result: CellResult, baseline: CellResult) -> Iterator[Contrast]:
    """Yield an uncorrected contrast of `cell_result` with `baseline` for each comparable measure."""
    for measure in MEASURES:
        sample, baseline_sample = collect_samples([cell_result, baseline], measure)
        seed_counts = len(sample[0]), len(baseline_sample[0])
        if min(seed_counts) and is_measure_comparable([cell_result, baseline], measure):
            p_value = (
                significance.compute_bounded_p_value(sample, baseline_sample)
                if min(seed_counts) >= sample_size.MIN_SEEDS
                else math.nan
            )
            difference = estimates.estimate_bounded_difference(sample, baseline_sample)
            yield Contrast(cell_result, baseline, measure, seed_counts, difference, p_value)


def _compute_task_contrasts(cell_results: Sequence[CellResult]) -> list[Contrast]:
    """Return the contrasts among one task's `cell_results`, with Holm's correction applied as one family."""
    pairs = list_comparison_pairs([cell_result.entry for cell_result in cell_results])
    contrasts = [
        contrast
        for index, baseline_index in pairs
        for contrast in _compute_pair_contrasts(cell_results[index], cell_results[baseline_index])
    ]
    adjusted_p_values = significance.adjust_holm([contrast.p_value for contrast in contrasts])
    min_p_values = [
        math.nan
        if math.isnan(contrast.p_value)
        else 2 * sample_size.compute_min_p_value(*contrast.seed_counts)
        for contrast in contrasts
    ]
    min_adjusted_p_values = significance.adjust_holm(min_p_values)
    return [
        dataclasses.replace(
            contrast, adjusted_p=float(adjusted_p), is_decidable=bool(min_p <= sample_size.ALPHA)
        )
        for contrast, adjusted_p, min_p in zip(
            contrasts, adjusted_p_values, min_adjusted_p_values, strict=True
        )
    ]


def compute_all_contrasts(results: Results) -> list[Contrast]:
    """Return the contrasts of every task of `results`."""
    return [
        contrast
        for cell_results in results.by_task.values()
        for contrast in _compute_task_contrasts(cell_results)
    ]
