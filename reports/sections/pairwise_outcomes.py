"""The outcome of comparing two arms, over all measures."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from curiobench.reports.data import pairing
from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.records import Entry
from curiobench.reports.data.results import Results
from curiobench.reports.sections.contrasts import Contrast


@dataclasses.dataclass(frozen=True)
class PairwiseOutcome:
    """All contrasts between two cell results on one task."""

    cell_result: CellResult
    baseline: CellResult
    contrasts: Sequence[Contrast]  # in the order of `MEASURES`

    @functools.cached_property
    def significant_contrasts(self) -> list[Contrast]:
        return [contrast for contrast in self.contrasts if contrast.is_significant]

    @property
    def swapped(self) -> "PairwiseOutcome":
        return PairwiseOutcome(
            self.baseline, self.cell_result, [contrast.swapped for contrast in self.contrasts]
        )

    @property
    def outcome(self) -> str:
        if self.significant_contrasts:
            outcomes = {contrast.outcome for contrast in self.significant_contrasts}
            return outcomes.pop() if len(outcomes) == 1 else "mixed"
        if not self.contrasts:
            return "no result"
        return "unclear" if any(contrast.is_decidable for contrast in self.contrasts) else "too few seeds"


def _build_outcomes(
    results: Results,
    contrasts: Sequence[Contrast],
    list_pairs: Callable[[Sequence[Entry]], list[pairing.Pair]],
) -> list[PairwiseOutcome]:
    """Return an outcome for each index pair that `list_pairs` selects from each task's entries."""
    both_directions = [*contrasts, *(contrast.swapped for contrast in contrasts)]
    contrasts_by_pair = group_by(both_directions, lambda contrast: (contrast.cell_result, contrast.baseline))
    result_pairs = [
        (cell_results[index], cell_results[baseline_index])
        for cell_results in results.by_task.values()
        for index, baseline_index in list_pairs([cell_result.entry for cell_result in cell_results])
    ]
    return [PairwiseOutcome(*pair, contrasts_by_pair.get(pair, [])) for pair in result_pairs]


def list_primary_outcomes(results: Results, contrasts: Sequence[Contrast]) -> list[PairwiseOutcome]:
    """Return the outcomes of the focus against every arm or, on a task without one, of each arm and its baseline."""
    return _build_outcomes(
        results,
        contrasts,
        lambda entries: pairing.list_focus_pairs(entries) or pairing.list_baseline_pairs(entries),
    )


def list_secondary_outcomes(results: Results, contrasts: Sequence[Contrast]) -> list[PairwiseOutcome]:
    """Return the outcome of each arm against its baseline, on the tasks that have a focus."""
    return _build_outcomes(
        results,
        contrasts,
        lambda entries: pairing.list_focus_pairs(entries) and pairing.list_baseline_pairs(entries),
    )


def group_by_task(comparisons: Sequence[PairwiseOutcome]) -> dict[str, list[PairwiseOutcome]]:
    return group_by(comparisons, lambda comparison: comparison.cell_result.task)
