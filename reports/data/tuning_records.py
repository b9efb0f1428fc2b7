"""The record of a search whose tuning runs were removed to keep a published results directory small."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from curiobench.reports.data import labels, storage
from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.records import FORMAT, ResultError


class RemovedTrial(Struct, frozen=True, kw_only=True):
    cell: str  # its id
    swept: dict[str, Any]  # its other settings are those of the selected cell
    seeds: list[int]
    steps: int  # summed over `seeds`


class Search(Struct, frozen=True, kw_only=True):
    """The trials of one arm on one task."""

    arm: str
    selected_cell: str
    trials: list[RemovedTrial]


class StoredFigure(Struct, frozen=True, kw_only=True):
    """A figure of the removed runs, stored as `NAME.png` beside the record."""

    name: str
    caption: str
    inches: float


class TuningRecord(Struct, kw_only=True):
    format: int = FORMAT
    searches: list[Search]
    figures: list[StoredFigure] = []


@dataclass(frozen=True)
class TuningTrial:
    """One configuration that was tried, whether or not its runs are stored."""

    cell_result: CellResult  # has no runs if they were removed
    steps: int


@dataclass(frozen=True)
class RemovedTuning:
    """A `TuningRecord` that was read, with the bytes of its figures."""

    searches: list[Search]
    figures: list[tuple[StoredFigure, bytes]]


def read_removed_tuning(results_directory: Path) -> list[RemovedTuning]:
    def read_figure(figure: StoredFigure, record_path: Path) -> bytes:
        path = record_path.with_name(f"{storage.check_name(figure.name, record_path)}.png")
        storage.check_inside(path, results_directory)  # it is copied into the report
        try:
            return path.read_bytes()
        except OSError as error:
            raise ResultError(
                f"cannot read {path}, which {record_path.name} lists: {error.strerror}"
            ) from None

    return [
        RemovedTuning(record.searches, [(figure, read_figure(figure, path)) for figure in record.figures])
        for path in sorted(results_directory.glob("tuning/[!.]*.json"))
        for record in [storage.read_record(path, TuningRecord)]
    ]


def restore_trials(
    removed_tuning: Sequence[RemovedTuning], cell_results: Sequence[CellResult]
) -> list[TuningTrial]:
    """Return the removed trials of each selected cell in `cell_results`, except those whose runs are stored."""
    selected_results = {
        (cell_result.entry.arm, cell_result.cell.id): cell_result
        for cell_result in cell_results
        if cell_result.entry.role == "selected"
    }
    stored_keys = {
        (cell_result.entry.arm, cell_result.cell.id)
        for cell_result in cell_results
        if cell_result.entry.role == "tuning"
    }
    restored_trials = {}
    for search in (search for record in removed_tuning for search in record.searches):
        selected_result = selected_results.get((search.arm, search.selected_cell))
        for removed_trial in search.trials:
            if selected_result and (search.arm, removed_trial.cell) not in stored_keys:
                swept = removed_trial.swept
                settings = selected_result.cell.settings | swept
                cell = msgspec.structs.replace(selected_result.cell, id=removed_trial.cell, settings=settings)
                entry = msgspec.structs.replace(
                    selected_result.entry, cell=cell, seeds=removed_trial.seeds, swept=swept, role="tuning"
                )
                label = labels.append_details(search.arm, ["tuning", *labels.format_pairs(swept)])
                empty_curves = selected_result.curves.iloc[:0]
                cell_result = CellResult(
                    entry, selected_result.task, label, [], [], empty_curves, selected_result.worst
                )
                restored_trials[search.arm, removed_trial.cell] = TuningTrial(
                    cell_result, removed_trial.steps
                )
    return list(restored_trials.values())
