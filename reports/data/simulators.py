"""Separates runs by EnvPool release, since the same task id can be another task in another release."""

from collections.abc import Sequence

import msgspec

from curiobench.reports.data import merging
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.records import Cell, Entry, StackRecord


def uses_envpool(cell: Cell) -> bool:
    """Return whether EnvPool defines `cell`'s task. The tensor MiniGrid draws its levels from EnvPool too."""
    return cell.backend == "envpool" or (cell.backend == "tensor" and cell.env.startswith("MiniGrid-"))


def get_envpool_release(record: StackRecord) -> str | None:
    """Return the release that simulated the stack, all of them if it was resumed on another, or None."""
    if not uses_envpool(record.cell):
        return None
    releases = (conditions.get("envpool") for conditions in (*record.earlier_conditions, record.conditions))
    return " then ".join(dict.fromkeys(filter(None, releases))) or None


def split_by_release(
    entry: Entry, stored_runs: Sequence[merging.StoredRun]
) -> list[tuple[Entry, str | None, dict[int, merging.StoredRun]]]:
    """Return a copy of `entry` for each release among its runs, with that release and its runs by seed."""
    requested_seeds = set(entry.seeds)
    runs_by_release = group_by(
        (stored_run for stored_run in stored_runs if stored_run[2].seed in requested_seeds),
        lambda stored_run: get_envpool_release(stored_run[1]),
    )
    first_release = next(filter(None, runs_by_release), None)
    # A seed that never started, or whose worker never reported, has no release of its own.
    unassigned_runs = runs_by_release.pop(None, [])
    assigned_seeds = {run.seed for runs in runs_by_release.values() for _, _, run in runs}
    runs_by_release.setdefault(first_release, []).extend(
        stored_run for stored_run in unassigned_runs if stored_run[2].seed not in assigned_seeds
    )
    parts = []
    for release, runs in runs_by_release.items():
        runs_by_seed = merging.select_best_runs(runs)
        seeds = [
            seed
            for seed in entry.seeds
            if seed in runs_by_seed or (release == first_release and seed not in assigned_seeds)
        ]
        parts.append((msgspec.structs.replace(entry, seeds=seeds), release, runs_by_seed))
    return parts
