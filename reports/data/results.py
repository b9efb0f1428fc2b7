"""Loads results directories as tidy tables, without importing a plotting library."""

import dataclasses
import difflib
import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from curiobench.reports.data import labels, merging, records, simulators, storage, training_returns
from curiobench.reports.data.cell_results import RECORDED_MEASURES, THRESHOLD_MEASURES, CellResult
from curiobench.reports.data.curves import COLUMNS, read_curves
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.records import Entry, Manifest, ResultError, Run, SpeedRecord, StackRecord
from curiobench.reports.data.throughput import build_speed_table
from curiobench.reports.data.tuning_records import (
    RemovedTuning,
    TuningTrial,
    read_removed_tuning,
    restore_trials,
)

_CELL_FIELDS = ["algo", "env", "reward", "bonus", "backend"]
_ID_COLUMNS = ["cell", "arm", "label", "task", *_CELL_FIELDS, "role", "budget", "pretraining_steps"]
_RUN_FIELDS = ["seed", "status", "diverged", "error", "steps", "episodes"]
_MEASURE_COLUMNS = [
    *RECORDED_MEASURES,
    *THRESHOLD_MEASURES,
    "normalised_return",
    "mean_return",
    "auc",
    "final_length",
]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Results:
    """The merged contents of results directories. In each table, `task` and `label` identify a `CellResult`."""

    cell_results: list[CellResult]
    manifests: list[Manifest]
    speed_records: list[SpeedRecord]
    excluded_run_count: int = (
        0  # the number of finished runs whose code is outdated or that are no longer requested
    )
    removed_tuning: Sequence[RemovedTuning] = ()

    def __repr__(self) -> str:
        run_count = sum(len(cell_result.runs) for cell_result in self.cell_results)
        return f"Results({len(self.cell_results)} cells, {run_count} runs, {len(self.speed)} speed rows)"

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        """A row per run."""
        rows = [
            _get_id_columns(cell_result)
            | {name: getattr(run, name) for name in _RUN_FIELDS}
            | {"threshold_confirmed": cell_result.is_threshold_confirmed(run)}
            | {name: cell_result.measures[name][index] for name in _MEASURE_COLUMNS}
            for cell_result in self.cell_results
            for index, run in enumerate(cell_result.runs)
        ]
        table = pd.DataFrame(
            rows, columns=[*_ID_COLUMNS, *_RUN_FIELDS, *_MEASURE_COLUMNS, "threshold_confirmed"]
        )
        return self._add_setting_columns(table, [len(cell_result.runs) for cell_result in self.cell_results])

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """A row per `CellResult`, in order."""
        rows = [
            _get_id_columns(cell_result)
            | cell_result.compute_summary(cell_result.task in self.tasks_with_success)
            for cell_result in self.cell_results
        ]
        table = pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*_ID_COLUMNS, "steps_per_second"])
        return self._add_setting_columns(table, [1] * len(rows))

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row per run and log point."""
        parts = [cell_result.curves for cell_result in self.cell_results]
        table = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=COLUMNS)
        keys = pd.DataFrame(map(_get_id_columns, self.cell_results), columns=_ID_COLUMNS, dtype="category")
        keys = keys[["cell", "arm", "label", "task", "env", "role"]]
        keys = keys.iloc[np.repeat(np.arange(len(parts)), [len(part) for part in parts])]
        return keys.reset_index(drop=True).join(table.rename(columns={key: f"metric_{key}" for key in keys}))

    @functools.cached_property
    def speed(self) -> pd.DataFrame:
        """A row per measurement of `curiobench speed`."""
        return build_speed_table(self.speed_records)

    @functools.cached_property
    def by_task(self) -> dict[str, list[CellResult]]:
        """The cell results by task, without tuning trials. Each task's baseline is first."""
        return group_by(
            (cell_result for cell_result in self.cell_results if cell_result.entry.role != "tuning"),
            lambda cell_result: cell_result.task,
        )

    @property
    def non_tuning_results(self) -> list[CellResult]:
        """The values of `by_task`, concatenated."""
        return [cell_result for cell_results in self.by_task.values() for cell_result in cell_results]

    @functools.cached_property
    def tuning_trials(self) -> list[TuningTrial]:
        """Every configuration that was tried, including those whose runs were removed."""
        stored_trials = [
            TuningTrial(cell_result, sum(run.steps for run in cell_result.runs))
            for cell_result in self.cell_results
            if cell_result.entry.role == "tuning"
        ]
        return stored_trials + restore_trials(self.removed_tuning, self.cell_results)

    @functools.cached_property
    def tasks_with_success(self) -> set[str]:
        return {
            cell_result.task
            for cell_result in self.cell_results
            if len(cell_result.get_scores("steps_to_first_success"))
        }

    def _add_setting_columns(self, table: pd.DataFrame, row_counts: Sequence[int]) -> pd.DataFrame:
        """Return `table` with a column for each swept or varying setting. `row_counts` has each cell result's rows."""
        settings = [cell_result.cell.settings | cell_result.entry.swept for cell_result in self.cell_results]
        values_by_setting = defaultdict(set)
        for key, value in (item for cell_settings in settings for item in cell_settings.items()):
            values_by_setting[key].add(labels.to_canonical_json(value))
        swept_keys = {key for cell_result in self.cell_results for key in cell_result.entry.swept}
        columns = {}
        for key, values in values_by_setting.items():
            if key not in _CELL_FIELDS and (key in swept_keys or len(values) > 1):
                scalars = [_to_scalar(cell_settings.get(key)) for cell_settings in settings]
                column = pd.Series(scalars).repeat(list(row_counts))
                columns[f"setting_{key}" if key in table else key] = column.reset_index(drop=True)
        return table.join(pd.DataFrame(columns))

    def select(self, arms: Sequence[str] = (), envs: Sequence[str] = ()) -> "Results":
        """Return the results of the named `arms` and `envs`. An empty sequence selects all. Case is ignored."""
        cell_results, speed_records = self.cell_results, self.speed_records
        rows = [row for record in speed_records for row in record.rows]
        arm_names, env_names = {row.algo or "" for row in rows}, {row.env for row in rows}
        for cell_result in cell_results:
            arm_names |= {cell_result.entry.arm, cell_result.label}
            env_names |= {cell_result.cell.env, cell_result.task}
        selected_arms = _match_names("arm", arms, arm_names)
        selected_envs = _match_names("environment", envs, env_names)
        cell_results = [
            cell_result
            for cell_result in cell_results
            if selected_arms & {cell_result.entry.arm, cell_result.label}
            and selected_envs & {cell_result.cell.env, cell_result.task}
        ]

        def is_selected(row: records.SpeedRow) -> bool:
            return row.env in selected_envs and (row.algo or "") in selected_arms

        speed_records = [
            msgspec.structs.replace(record, rows=selected_rows)
            for record in speed_records
            if (selected_rows := list(filter(is_selected, record.rows)))
        ]
        if not cell_results and not speed_records:
            raise ResultError(f"no results for {', '.join(arms)} on {', '.join(envs)}")
        return dataclasses.replace(self, cell_results=cell_results, speed_records=speed_records)


def _get_id_columns(cell_result: CellResult) -> dict[str, Any]:
    """Return the values of `_ID_COLUMNS` for `cell_result`."""
    cell, entry = cell_result.cell, cell_result.entry
    values = [cell.id, entry.arm, cell_result.label, cell_result.task]
    values += [getattr(cell, field) for field in _CELL_FIELDS]
    return dict(zip(_ID_COLUMNS, [*values, entry.role, cell.steps, cell.pretraining_steps], strict=True))


def _to_scalar(value: Any) -> Any:
    return labels.format_setting(value) if isinstance(value, list | dict) else value


def _match_names(kind: str, requested_names: Sequence[str], known_names: set[str]) -> set[str]:
    """Return the `known_names` that match `requested_names`, or all if that is empty. `kind` is for the error."""
    selected_names = set() if requested_names else known_names
    for name in requested_names:
        # "cartpole" matches every version of CartPole.
        matches = {
            known_name
            for known_name in known_names
            if known_name
            and name.casefold() in (known_name.casefold(), known_name.casefold().rsplit("-v", 1)[0])
        }
        if not matches:
            spellings = {
                known_name.casefold(): known_name for known_name in sorted(known_names) if known_name
            }
            nearest = difflib.get_close_matches(name.casefold(), spellings, n=1, cutoff=0)
            hint = f"; the nearest is {spellings[nearest[0]]!r}" if nearest else ""
            raise ResultError(f"the results have no {kind} {name!r}{hint}")
        selected_names |= {name} if name in matches else matches
    return selected_names


def load(*folders: str | Path, all: bool = False) -> Results:
    """Read and merge results directories. A run that is in several counts once. With `all`, no cell is excluded."""
    results_directories = list(dict.fromkeys(Path(directory).resolve() for directory in folders))
    if not results_directories:
        raise ResultError("no results directory was given")
    for directory in map(Path, folders):
        if not directory.is_dir():
            raise ResultError(f"{directory} is not a directory")
        if not storage.list_manifest_paths(directory) and not storage.list_speed_paths(directory):
            subdirectories = sorted(path.parent for path in directory.glob("*/experiments"))
            hint = f"; did you mean {subdirectories[0]}?" if subdirectories else ""
            raise ResultError(f"{directory} contains no results{hint}")
    manifests = [
        storage.read_record(path, Manifest)
        for directory in results_directories
        for path in storage.list_manifest_paths(directory)
    ]
    speed_records = [
        storage.read_record(path, SpeedRecord)
        for directory in results_directories
        for path in storage.list_speed_paths(directory)
    ]
    cell_results = _read_cell_results(results_directories, all)
    manifests.sort(key=lambda manifest: manifest.created)
    removed_tuning = [
        record for directory in results_directories for record in read_removed_tuning(directory)
    ]
    excluded_run_count = _count_excluded_runs(results_directories, manifests, cell_results)
    return Results(cell_results, manifests, speed_records, excluded_run_count, removed_tuning)


def _count_excluded_runs(
    results_directories: Sequence[Path], manifests: Sequence[Manifest], cell_results: Sequence[CellResult]
) -> int:
    """Count the finished and diverged runs of the cells in `manifests` that `cell_results` omits."""
    reported_runs = {
        (cell_result.cell.id, seed) for cell_result in cell_results for seed in cell_result.entry.seeds
    }
    entries = [entry for manifest in manifests for entry in manifest.entries]
    cells = {
        entry.cell.id: entry.cell
        for entry in entries
        if any((entry.cell.id, seed) not in reported_runs for seed in entry.seeds)
    }
    return sum(
        records.is_final(run) and (cell_id, seed) not in reported_runs
        for cell_id, cell in cells.items()
        for seed, (_, _, run) in merging.select_best_runs(_read_runs(cell, results_directories)).items()
    )


def _read_runs(cell: records.Cell, results_directories: Sequence[Path]) -> list[merging.StoredRun]:
    paths = [path for directory in results_directories for path in storage.list_stack_paths(directory, cell)]
    return merging.read_runs(paths)


def _merge_entries(results_directories: Iterable[Path], include_all: bool) -> list[tuple[Entry, str]]:
    """Return each distinct entry with the seeds of all directories, and the name of the first that has it."""
    merged: dict[object, tuple[Entry, str]] = {}
    for results_directory in results_directories:
        for entry in merging.list_current_entries(results_directory, include_all):
            key = (entry.arm, entry.cell.id, entry.role, entry.cell.scores.threshold)
            first_entry, directory_name = merged.get(key, (entry, results_directory.name))
            seeds, focus = sorted({*first_entry.seeds, *entry.seeds}), first_entry.focus or entry.focus
            merged[key] = msgspec.structs.replace(first_entry, seeds=seeds, focus=focus), directory_name
    return list(merged.values())


def _read_cell_results(results_directories: Sequence[Path], include_all: bool) -> list[CellResult]:
    """Return a labelled `CellResult` for each merged entry and EnvPool release in `results_directories`."""
    merged = _merge_entries(results_directories, include_all)
    merged += training_returns.list_training_return_entries(merged)
    parts = [
        (*part, directory_name)
        for entry, directory_name in merged
        for part in simulators.split_by_release(entry, _read_runs(entry.cell, results_directories))
    ]
    entries = [entry for entry, *_ in parts]
    releases = _complete_releases(entries, [release for _, release, *_ in parts])
    tasks = labels.make_task_names([entry.cell for entry in entries], releases)
    directory_names = [directory_name for *_, directory_name in parts]
    entry_labels = labels.make_labels(entries, tasks, directory_names, releases)
    cell_results = []
    min_return_by_task: dict[str, float] = defaultdict(lambda: math.nan)
    for (entry, _, stored_runs, _), release, task, label in zip(
        parts, releases, tasks, entry_labels, strict=True
    ):
        stacks: dict[Path, StackRecord] = {}
        runs_by_record: dict[Path, dict[int, Run]] = defaultdict(dict)
        for seed in entry.seeds:
            if seed in stored_runs:
                path, stack, run = stored_runs[seed]
                stacks[path], runs_by_record[path][seed] = stack, run
        runs = [
            stored_runs[seed][2] if seed in stored_runs else Run(seed=seed, status="interrupted", steps=0)
            for seed in entry.seeds
        ]
        if mixed_conditions := _find_mixed_conditions(stacks.values()):
            label += f" [mixes {', '.join(mixed_conditions)}]"
        curves = read_curves(runs_by_record)
        cell_result = CellResult(entry, task, label, runs, list(stacks.values()), curves, math.nan, release)
        if entry.cell.training_only:
            cell_result = training_returns.drop_evaluation_measures(cell_result)
        final_returns = np.array([run.final_return for run in cell_result.runs], dtype=float)
        all_returns = np.concatenate(
            [final_returns, cell_result.curves["train_return"], cell_result.curves["eval_return"]]
        )
        min_return_by_task[task] = np.fmin.reduce(all_returns, initial=min_return_by_task[task])
        cell_results.append(cell_result)

    def fill_worst_return(cell_result: CellResult) -> CellResult:
        declared_worst = cell_result.cell.scores.worst
        worst = min_return_by_task[cell_result.task] if declared_worst is None else declared_worst
        return dataclasses.replace(cell_result, worst=worst)

    return _fill_random_scores(list(map(fill_worst_return, cell_results)))


def _complete_releases(entries: Sequence[Entry], releases: Sequence[str | None]) -> list[str | None]:
    """Give an entry with no recorded release, such as one not yet started, the last release on its environment."""
    last_releases = {
        entry.cell.env: release for entry, release in zip(entries, releases, strict=True) if release
    }
    return [
        release or (last_releases.get(entry.cell.env) if simulators.uses_envpool(entry.cell) else None)
        for entry, release in zip(entries, releases, strict=True)
    ]


def _fill_random_scores(cell_results: Sequence[CellResult]) -> list[CellResult]:
    """Set each missing `scores.random` to the mean final return of the random agent on the same task."""
    returns_by_task: dict[str, list[float]] = defaultdict(list)
    for cell_result in cell_results:
        if cell_result.is_random_agent:
            returns_by_task[cell_result.task] += list(cell_result.get_scores("final_return"))

    def fill_random_score(cell_result: CellResult) -> CellResult:
        if cell_result.cell.scores.random is not None or not returns_by_task[cell_result.task]:
            return cell_result
        random_score = float(np.mean(returns_by_task[cell_result.task]))
        scores = msgspec.structs.replace(cell_result.cell.scores, random=random_score)
        cell = msgspec.structs.replace(cell_result.cell, scores=scores)
        return dataclasses.replace(cell_result, entry=msgspec.structs.replace(cell_result.entry, cell=cell))

    return list(map(fill_random_score, cell_results))


def _find_mixed_conditions(stacks: Collection[StackRecord]) -> list[str]:
    """Return the names of the conditions that differ between `stacks`, or changed when one was resumed."""
    all_conditions = [
        conditions
        for stack in stacks
        if stack.machine
        for conditions in (*stack.earlier_conditions, stack.conditions)
    ]
    inputs = {(x.code, x.kind, x.base, x.name, x.digest) for stack in stacks for x in stack.inputs}
    has_mixed_inputs = len({key[:-1] for key in inputs}) < len(inputs)
    return labels.find_differing_keys(all_conditions) + ["inputs"] * has_mixed_inputs
