"""Compares native runs with imported ones on a separate task, measured by training returns: imports have no others."""

import dataclasses
import math
from collections.abc import Sequence

import msgspec

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.curves import compute_late_means
from curiobench.reports.data.records import TRAINING_RETURNS, Cell, Entry, Run

_REPORT_NOTE = (
    "Tasks marked (training returns) hold imported runs, so all their arms are measured by training episodes,"
    " exploration included. A final return is the mean over the last tenth of the budget, a crossing of the"
    " threshold is unconfirmed, and the simulators may differ."
)
_RUN_FIELDS = ("seed", "status", "steps", "error", "diverged", "episodes")
_COLUMNS = ["seed", "steps", "seconds", "episodes", "train_return"]


def to_training_return_cell(cell: Cell) -> Cell:
    """Return `cell` on the training-return task. Its backend is "any", since imports used an external simulator."""
    protocol = {
        key: value for key, value in cell.protocol.items() if key not in ("eval_episodes", "level_split")
    }
    return msgspec.structs.replace(
        cell, backend="any", protocol=protocol | TRAINING_RETURNS, curve="train_return", coverage_axes=[]
    )


def list_training_return_entries(entries: Sequence[tuple[Entry, str]]) -> list[tuple[Entry, str]]:
    """Return a training-return copy of each native entry whose `env` has imported runs, with its directory name."""
    imported_envs = {entry.cell.env for entry, _ in entries if entry.cell.training_only}

    def convert_entry(entry: Entry) -> Entry:
        # Store the backend as a setting, so that labels still distinguish two arms with the same name.
        settings = entry.cell.settings | {"backend": entry.cell.backend}
        cell = msgspec.structs.replace(to_training_return_cell(entry.cell), settings=settings)
        return msgspec.structs.replace(entry, cell=cell)

    return [
        (convert_entry(entry), directory_name)
        for entry, directory_name in entries
        if entry.cell.env in imported_envs and not entry.cell.training_only and entry.role != "tuning"
    ]


def drop_evaluation_measures(cell_result: CellResult) -> CellResult:
    """Return `cell_result` with only the measures that imported runs have too.

    Otherwise imported runs would appear never to have had a first success.
    """
    final_returns = compute_late_means(cell_result.curves, "train_return", cell_result.cell.steps)
    runs = [
        Run(
            **{name: getattr(run, name) for name in _RUN_FIELDS},
            final_return=final_returns.get(run.seed) if run.status == "finished" else None,
        )
        for run in cell_result.runs
    ]
    curves = cell_result.curves.filter([*_COLUMNS, "episode_length"]).assign(eval_return=math.nan)
    cell = msgspec.structs.replace(cell_result.cell, notes=[_REPORT_NOTE, *cell_result.cell.notes])
    entry = msgspec.structs.replace(cell_result.entry, cell=cell)
    return dataclasses.replace(cell_result, entry=entry, runs=runs, stacks=[], curves=curves)
