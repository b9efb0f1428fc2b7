"""Runs an experiment, training only the runs that its results directory lacks."""

import contextlib
import importlib.util
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from curiobench.bench.execution import planning
from curiobench.bench.execution.dry_run import show_plan
from curiobench.bench.execution.local import LocalExecutor
from curiobench.bench.execution.locking import lock_results_directory
from curiobench.bench.execution.preflight_warnings import (
    check_sample_sizes,
    describe_changed_cells,
    describe_truncation,
)
from curiobench.bench.execution.scheduler import Executor, train_jobs
from curiobench.bench.experiment.experiment_spec import Experiment, ExperimentItem
from curiobench.bench.experiment.options import Execution
from curiobench.bench.experiment.parsing import parse_shard
from curiobench.bench.experiment.runtime_inputs import InputHistory
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.bench.terminal import stderr_console
from curiobench.bench.tuning import pretraining, search, selection
from curiobench.reports.data import merging, records, storage
from curiobench.reports.data.labels import format_seeds
from curiobench.reports.data.storage import StackFiles


def run_experiment(
    experiment: Experiment, results_directory: Path, execution: Execution, command: str
) -> list[str]:
    """Train the missing runs of `experiment`, and return messages about runs that did not finish or diverged."""
    shard = parse_shard(execution.shard)
    if execution.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise InputError("--tensorboard needs TensorBoard: install curiobench with its `tensorboard` extra")

    with contextlib.closing(_make_executor(execution)) as executor:
        precision = planning.choose_precision(execution, executor.resources, local=not execution.ray_address)
        input_history = InputHistory(results_directory)

        def finalize_item(item: ExperimentItem) -> ExperimentItem:
            return input_history.update_item(item).apply_precision(precision)

        experiment = replace(experiment, items=list(map(finalize_item, experiment.items)))
        initial_items, dependent_items = pretraining.split_stages(experiment, results_directory)
        if (dependent_items or experiment.select) and shard[1] > 1:
            raise InputError(
                "an experiment with [select] or [search], or with an arm that starts from another,"
                " cannot be sharded"
            )
        all_runs = planning.list_requested_runs(
            [*initial_items, *(item for item, _ in dependent_items)], shard
        )
        # Reject stacks that cannot fit in memory before anything is written.
        for device_runs, resources in planning.partition_by_device(all_runs, execution, executor.resources):
            planning.group_into_stacks(device_runs, execution, resources)
        for warning in check_sample_sizes(experiment):
            stderr_console.print(warning)
        if execution.dry_run:
            pending_items = [
                pretraining.resolve_start_policies(item, origin, results_directory) or item
                for item, origin in dependent_items
            ]
            show_plan(
                experiment, initial_items + pending_items, results_directory, execution, executor.resources
            )
            return []

        with lock_results_directory(results_directory, shard):
            path, manifest = _make_manifest(experiment, results_directory, shard, command)
            previous_entries = merging.list_current_entries(results_directory)

            def train_items(items: Sequence[ExperimentItem]) -> list[str]:
                """Add `items` to the manifest, train their missing runs, and return the failure messages."""
                requested_runs = planning.list_requested_runs(items, shard)
                partitions = planning.partition_by_device(requested_runs, execution, executor.resources)
                jobs = [
                    job
                    for device_runs, resources in partitions
                    for job in planning.plan_jobs(
                        device_runs, results_directory, execution, resources, command
                    )
                ]
                devices = " and ".join(dict.fromkeys(resources.device for _, resources in partitions))
                for line in describe_changed_cells(items, previous_entries, results_directory):
                    stderr_console.print(line)
                run_count = sum(len(seeds) for _, seeds in requested_runs)
                remaining_count = sum(len(job.seeds) for job in jobs)
                stderr_console.print(
                    f"Cells: {len(requested_runs)}. Runs: {run_count}, with {remaining_count} left to train."
                    f" Device: {devices}."
                )
                manifest.entries += [item.entry for item in items]
                storage.write_record(path, manifest)
                train_jobs(jobs, results_directory, executor, execution.tensorboard)
                _add_truncation_notes(path, manifest, len(items), results_directory)
                return [
                    line
                    for training_spec, seeds in requested_runs
                    for line in _finalize_cell(training_spec.cell, seeds, results_directory)
                ]

            if experiment.search and experiment.select:
                failures, start_items, initial_items = [], initial_items, []
                batches = search.propose_batches(
                    experiment.search, start_items, experiment.select, results_directory
                )
                for batch in batches:
                    batch[:] = map(finalize_item, batch)
                    # Divergence is a valid outcome of a search trial, not a failure.
                    failures += [line for line in train_items(batch) if ": diverged" not in line]
                    initial_items += batch
            else:
                failures = train_items(initial_items)
            if experiment.select:
                best_items = selection.select_best_items(initial_items, experiment.select, results_directory)
                failures += train_items(best_items)
            ready_items = []
            for item, origin in dependent_items:
                if resolved_item := pretraining.resolve_start_policies(item, origin, results_directory):
                    ready_items.append(resolved_item)
                else:
                    failures.append(f"{item.entry.arm} was not started, since {origin.id} is not finished")
            return failures + (train_items(ready_items) if ready_items else [])


def _make_manifest(
    experiment: Experiment, results_directory: Path, shard: tuple[int, int], command: str
) -> tuple[Path, records.Manifest]:
    """Return the path and an empty manifest for this command.

    It replaces the manifest of an identical earlier request, and keeps its `first_created`, which orders the
    report.
    """
    request_key = repr([(item.entry, item.init_from) for item in experiment.items])
    digest = hash_texts(
        experiment.name, request_key, experiment.version * bool(experiment.search), repr(shard)
    )
    path = results_directory / "experiments" / f"{digest}.json"
    current_time = time.time()
    first_created = (
        storage.read_record(path, records.Manifest).first_created if path.exists() else current_time
    )
    return path, records.Manifest(
        name=experiment.name,
        command=command,
        created=current_time,
        first_created=first_created,
        entries=[],
        kind=experiment.kind,
        file=experiment.file,
        version=experiment.version,
    )


def _add_truncation_notes(
    path: Path, manifest: records.Manifest, entry_count: int, results_directory: Path
) -> None:
    """Print the notes of the last `entry_count` entries, and store them in the manifest for reports."""
    notes = []
    for index in range(len(manifest.entries) - entry_count, len(manifest.entries)):
        entry = manifest.entries[index]
        if note := describe_truncation(entry.cell, results_directory):
            cell = msgspec.structs.replace(entry.cell, notes=[*entry.cell.notes, note])
            manifest.entries[index] = msgspec.structs.replace(entry, cell=cell)
            notes.append(note)
    if notes:
        storage.write_record(path, manifest)
    for note in dict.fromkeys(notes):
        stderr_console.print(note)


def _make_executor(execution: Execution) -> Executor:
    if execution.executor == "ray" or execution.ray_address:
        from curiobench.bench.execution.cluster import RayExecutor

        return RayExecutor(execution)
    return LocalExecutor(planning.detect_local_resources(execution), execution.stall_timeout)


def _finalize_cell(cell: records.Cell, seeds: Sequence[int], results_directory: Path) -> list[str]:
    """Delete the obsolete files of `cell`, and return a message for each cause of failure among `seeds`."""
    paths = storage.list_stack_paths(results_directory, cell)
    runs = {seed: run for seed, (_, _, run) in merging.read_best_runs(paths).items()}
    final_seeds = {seed for seed in seeds if seed in runs and records.is_final(runs[seed])}
    for path in paths:
        record = storage.read_record(path, records.StackRecord)
        stack_runs = record.runs
        has_checkpoint = StackFiles(path).checkpoint.exists()
        is_checkpoint_needed = has_checkpoint and not _is_shared_stack_final(record, results_directory)
        if all(run.seed in final_seeds for run in stack_runs) and not is_checkpoint_needed:
            StackFiles(path).checkpoint.unlink(missing_ok=True)
            if not any(map(records.is_final, stack_runs)):  # all its seeds finished in other stacks
                StackFiles(path).discard()

    seeds_by_cause: dict[str, list[int]] = {}
    for seed in seeds:
        if seed not in runs or runs[seed].status != "finished":
            cause = runs[seed].error if seed in runs else None
            seeds_by_cause.setdefault((cause or "not finished").splitlines()[-1], []).append(seed)
    return [
        f"{cell.id}, seeds {format_seeds(failed_seeds)}: {cause}"
        for cause, failed_seeds in seeds_by_cause.items()
    ]


def _is_shared_stack_final(record: records.StackRecord, results_directory: Path) -> bool:
    """Return whether all runs that share the stack of `record` are final, so that its checkpoint is unneeded."""
    for cell_id, seeds in record.shared_with.items():
        cell = msgspec.structs.replace(record.cell, id=cell_id)
        if not merging.find_final_seeds(results_directory, cell).issuperset(seeds):
            return False
    return True
