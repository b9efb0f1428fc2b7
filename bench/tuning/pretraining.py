"""Resolves `init_from`, which starts a cell from the saved policies of another cell."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from curiobench.bench.experiment.experiment_spec import Experiment, ExperimentItem
from curiobench.bench.experiment.options import Options
from curiobench.bench.experiment.settings import build_config, find_inapplicable_settings
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError, make_unknown_name_error
from curiobench.bench.plugins.metadata import read_metadata
from curiobench.reports.data import merging, records, storage
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.labels import format_seeds
from curiobench.reports.data.merging import find_policy_files


def split_stages(
    experiment: Experiment, output_directory: Path
) -> tuple[list[ExperimentItem], list[tuple[ExperimentItem, records.Cell]]]:
    """Return the items that can start now, and each item that depends on another arm with that arm's cell."""
    ready_items, dependent_items = [], []
    independent_entries = (item.entry for item in experiment.items if item.init_from is None)
    arms = group_by(independent_entries, lambda entry: entry.arm)
    for item in experiment.items:
        if item.init_from is None:
            ready_items.append(item)
        elif arm_entries := arms.get(item.init_from):
            dependent_items.append((item, _find_source_cell(item, arm_entries)))
            if not set(item.entry.seeds) <= set(arm_entries[0].seeds):
                raise InputError(
                    f"the arm {item.init_from!r} must run every seed of the arms that start from it"
                )
        elif (source_directory := experiment.base_directory / Path(item.init_from).expanduser()).is_dir():
            ready_items.append(_initialize_from_directory(item, source_directory, output_directory))
        else:
            hint = f": {make_unknown_name_error('arm', item.init_from, arms)}" if arms else ""
            raise InputError(f"init_from {item.init_from!r} is not a directory{hint}")
    _check_unambiguous_source(ready_items, experiment, output_directory)
    return ready_items, dependent_items


def _initialize_from_directory(
    item: ExperimentItem, source_directory: Path, output_directory: Path
) -> ExperimentItem:
    """Return `item` initialised from `source_directory`, a results directory or one cell's directory in it."""
    resolved_directory = source_directory.resolve()
    if not storage.list_manifest_paths(source_directory) and resolved_directory.parent.name == "cells":
        cell_id, source_directory = resolved_directory.name, resolved_directory.parents[1]
        all_entries = merging.list_current_entries(source_directory, include_all=True)
        entries = [entry for entry in all_entries if entry.cell.id == cell_id]
    else:
        entries = merging.list_current_entries(source_directory)
        if resolved_directory == output_directory.resolve():
            # After an interruption, the directory also contains this command's own cells.
            entries = [entry for entry in entries if not entry.cell.pretraining_steps] or entries
    return _attach_start_policies(item, _find_source_cell(item, entries), source_directory)


def _check_unambiguous_source(
    ready_items: Sequence[ExperimentItem], experiment: Experiment, output_directory: Path
) -> None:
    """Raise InputError if `init_from` is `output_directory` and could mean its pre-trained or fine-tuned weights.

    Resuming the interrupted fine-tuning of `ready_items` is not ambiguous.
    """
    source_directories = (
        (experiment.base_directory / Path(item.init_from).expanduser()).resolve()
        for item in experiment.items
        if item.init_from
    )
    if output_directory.resolve() not in source_directories:
        return
    requested_seeds = {item.entry.cell.id: set(item.entry.seeds) for item in ready_items}
    fine_tuned_cells = [
        entry.cell for entry in merging.list_current_entries(output_directory) if entry.cell.pretraining_steps
    ]
    finished_seeds = {
        cell.id: merging.find_policy_files(output_directory, cell).keys() for cell in fine_tuned_cells
    }
    is_resuming = finished_seeds.keys() <= requested_seeds.keys() and any(
        cell_id in finished_seeds and finished_seeds[cell_id] < seeds
        for cell_id, seeds in requested_seeds.items()
    )
    if any(finished_seeds.values()) and not is_resuming:
        cell_directory = storage.get_cell_directory(output_directory, fine_tuned_cells[-1])
        raise InputError(
            f"{output_directory} holds the weights both before and after an earlier init_from: name the cell to"
            f" start from, such as {cell_directory} to continue from the later ones"
        )


def resolve_start_policies(
    item: ExperimentItem, source_cell: records.Cell, results_directory: Path
) -> ExperimentItem | None:
    """Return `item` initialised from `source_cell`'s policies, or None if one of its seeds has no policy yet."""
    is_ready = find_policy_files(results_directory, source_cell).keys() >= set(item.entry.seeds)
    return _attach_start_policies(item, source_cell, results_directory) if is_ready else None


def _find_source_cell(item: ExperimentItem, entries: Sequence[records.Entry]) -> records.Cell:
    """Return the only cell in `entries` on `item`'s task. Raises InputError unless their architectures match."""
    cell = item.entry.cell
    cells_by_id = {entry.cell.id: entry.cell for entry in entries if entry.cell.env == cell.env}
    if len(cells_by_id) != 1:
        cell_count = len(cells_by_id)
        message = f"init_from {item.init_from!r} must hold one cell on {cell.env}, but it holds {cell_count}"
        if cells_by_id:
            message += f": name one, as in {Path(item.init_from or '', 'cells', max(cells_by_id))}"
        raise InputError(message)
    (source_cell,) = cells_by_id.values()
    source_architecture = _get_architecture(source_cell, item.training_spec)
    for name, expected in _get_architecture(cell, item.training_spec).items():
        if source_architecture.get(name, expected) != expected:
            raise InputError(
                f"init_from {item.init_from!r} has {name} {source_architecture[name]}, not {expected}"
            )
    return source_cell


def _get_architecture(cell: records.Cell, training_spec: TrainingSpec) -> dict[str, object]:
    """Return the settings that determine the shapes and meaning of the tensors of `cell`'s policy.

    A setting that `cell` lacks has its default value.
    """
    architecture: dict[str, object] = {"algo": cell.algo}
    if cell.algo == training_spec.cell.algo and not training_spec.error:
        learner_metadata, task = read_metadata(training_spec.algorithm), training_spec.task
        config: object = build_config(learner_metadata.config, cell.settings)
        options = build_config(type(task.options), cell.protocol | cell.settings)
        architecture |= {name: getattr(options, name) for name in ("noisy_tv", *task.agent_settings)}
        architecture |= {
            name: getattr(config, name)
            for name in learner_metadata.architecture
            if name not in find_inapplicable_settings(config, Options(reward="hybrid"), task)
        }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in architecture.items()}


def _attach_start_policies(
    item: ExperimentItem, source_cell: records.Cell, results_directory: Path
) -> ExperimentItem:
    """Return `item` with `source_cell`'s policy files as its initial weights, and their hash in its identity."""
    from curiobench.reports.data import archives

    policy_files = find_policy_files(results_directory, source_cell)
    if missing_seeds := [seed for seed in item.entry.seeds if seed not in policy_files]:
        raise InputError(
            f"init_from {item.init_from!r} has no finished policy for seeds {format_seeds(missing_seeds)}"
        )
    weights_hash = hashlib.sha256()
    if not (arrays := archives.read_policies(policy_files.items())):
        raise InputError(f"init_from has no effect on {source_cell.algo}, which has no weights: leave it out")
    for array in arrays.values():
        weights_hash.update(array.tobytes())
    weights_id = f"{source_cell.id}@{weights_hash.hexdigest()[:12]}"
    initialized_item = item.replace_cell(
        settings=item.entry.cell.settings | {"init_from": weights_id},
        pretraining_steps=source_cell.steps + source_cell.pretraining_steps,
    )
    return ExperimentItem(
        initialized_item.entry, replace(initialized_item.training_spec, start_policies=policy_files)
    )
