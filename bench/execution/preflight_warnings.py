"""Warnings about sample sizes and changed cells before training, and about truncated episodes after it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from curiobench.bench.experiment.experiment_spec import Experiment, ExperimentItem
from curiobench.bench.experiment.identity import get_identity_fields
from curiobench.reports.data import merging
from curiobench.reports.data.pairing import list_comparison_pairs
from curiobench.reports.data.records import Cell, Entry
from curiobench.reports.statistics import sample_size


def check_sample_sizes(experiment: Experiment) -> Iterator[str]:
    """Yield warnings that name the tasks with too few seeds for the report's significance tests."""
    arms_by_task: dict[str, dict[object, ExperimentItem]] = {}
    for item in experiment.items:
        cell = item.entry.cell
        arms = arms_by_task.setdefault(
            repr((cell.env, cell.backend, cell.protocol, cell.scores.threshold)), {}
        )
        # Tuning selects only one item per arm.
        arms.setdefault(item.entry.arm if experiment.select else len(arms), item)
    envs_by_warning: dict[str, list[str]] = {}
    for items in (list(arms.values()) for arms in arms_by_task.values()):
        pairs, cell = list_comparison_pairs([item.entry for item in items]), items[0].entry.cell
        seed_count = min(
            len(experiment.select.seeds if experiment.select else item.entry.seeds) for item in items
        )
        has_success = items[0].training_spec.task.success is not None
        test_count = len(pairs) * (1 + (cell.scores.threshold is not None) + has_success)
        if pairs and seed_count < (sample_size.compute_required_seeds(test_count) or math.inf):
            # A measure that no run reaches is not tested, so only the tests of final returns are certain.
            min_seed_count = sample_size.compute_required_seeds(len(pairs)) or math.inf
            verb = "cannot" if seed_count < min_seed_count else "may be unable to"
            warning = (
                f"this design {verb} show a difference: {seed_count} seeds are too few for up to {test_count} tests"
                f" under Holm's correction; {sample_size.format_required_seeds(test_count)}."
            )
            envs_by_warning.setdefault(warning, []).append(cell.env)
    for warning, envs in envs_by_warning.items():
        yield f"On {', '.join(dict.fromkeys(envs))}, {warning}"


def describe_changed_cells(
    items: Sequence[ExperimentItem], previous_entries: Sequence[Entry], results_directory: Path
) -> Iterator[str]:
    """Yield a message for each of `items` whose arm was trained in `previous_entries` as a different cell."""

    def get_entry_key(entry: Entry) -> str:
        return repr((entry.arm, entry.cell.env, entry.cell.backend, entry.swept))

    previous_cells = {get_entry_key(entry): entry.cell for entry in previous_entries}
    previous_ids = {entry.cell.id for entry in previous_entries}
    for item in items:
        entry, old_cell = item.entry, previous_cells.get(get_entry_key(item.entry))
        # The settings of a file that failed to import are unknown, so such a cell cannot be compared.
        is_comparable = entry.cell.id not in previous_ids and not item.training_spec.error
        if old_cell and is_comparable and _has_trained_runs(old_cell, results_directory):
            changed_fields = ", ".join(_list_changed_fields(old_cell, entry.cell))
            yield (
                f"{entry.arm} on {entry.cell.env} is a new cell, as {changed_fields} changed."
                f" {old_cell.id} stays on disk."
            )


def describe_truncation(cell: Cell, results_directory: Path) -> str | None:
    """Return a note if an episode of the cell reached a time limit that its task does not declare."""
    stored_runs = merging.read_cell_runs(results_directory, cell)
    if not any(record.truncated_at for _, record, _ in stored_runs.values()):
        return None
    return (
        f"{cell.env} declares no time limit, so curiobench truncated episodes at"
        f" {cell.protocol['time_limit']:,} steps. Set max_episode_steps in env_kwargs for another limit."
    )


def _has_trained_runs(cell: Cell, results_directory: Path) -> bool:
    return any(run.steps for _, _, run in merging.read_cell_runs(results_directory, cell).values())


def _list_changed_fields(old_cell: Cell, new_cell: Cell) -> list[str]:
    """Return the names of the identity fields that differ between `old_cell` and `new_cell`.

    Fields that only one cell has are returned only if no other differs, as they usually follow from such a
    change.
    """
    old_fields, new_fields = get_identity_fields(old_cell), get_identity_fields(new_cell)
    if len({old_cell.code.get("envpool"), new_cell.code.get("envpool")} - {None}) > 1:
        return ["the EnvPool release"]
    changed_names = [
        name for name in new_fields if name in old_fields and old_fields[name] != new_fields[name]
    ]
    return changed_names or sorted(old_fields.keys() ^ new_fields.keys())
