"""Runs `[select]`: chooses each arm's best swept settings, to be rerun on fresh seeds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from curiobench.bench.experiment.experiment_spec import ExperimentItem, Select
from curiobench.reports.data.grouping import group_by


def compute_tuning_scores(
    items: Sequence[ExperimentItem], select: Select, results_directory: Path
) -> dict[str, float]:
    """Return the mean of `select.metric` over the tuning seeds by cell id, signed so that higher is better."""
    from curiobench.reports.data.results import load

    # The mean return ranks as the normalised area does, and needs no reference scores.
    column = "mean_return" if select.metric == "auc" else select.metric
    runs = load(results_directory).runs.drop_duplicates(["cell", "seed"]).set_index(["cell", "seed"])[column]

    def compute_score(item: ExperimentItem) -> float:
        cell = item.entry.cell
        values = runs.loc[cell.id].reindex(item.entry.seeds).astype(float)
        if select.metric.startswith("steps_to"):
            return -float(values.fillna(cell.steps).mean())
        return float(values.fillna(-float("inf")).mean())

    return {item.entry.cell.id: compute_score(item) for item in items}


def select_best_items(
    items: Sequence[ExperimentItem], select: Select, results_directory: Path
) -> list[ExperimentItem]:
    """Return the best-scoring item for each arm and task, with `select.seeds`. The first item wins a tie."""
    scores = compute_tuning_scores(items, select, results_directory)

    def get_group_key(item: ExperimentItem) -> str:
        cell = item.entry.cell  # another protocol or back end is another task, not a setting to tune
        return repr((item.entry.arm, cell.env, cell.backend, cell.protocol))

    candidates = group_by(items, get_group_key)
    best_items = [max(group, key=lambda item: scores[item.entry.cell.id]) for group in candidates.values()]
    return [
        replace(item, entry=msgspec.structs.replace(item.entry, seeds=select.seeds, role="selected"))
        for item in best_items
    ]
