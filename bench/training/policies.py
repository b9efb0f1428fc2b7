"""Loads saved policies and evaluates them again."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from curiobench.bench import gpus, machine
from curiobench.bench.experiment.cells import configure_task
from curiobench.bench.experiment.runtime_inputs import InputHistory
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.metadata import read_metadata
from curiobench.bench.plugins.user_code import make_importable
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.evaluation import FINAL_POSITION, evaluate_snapshots
from curiobench.bench.training.jobs import Job
from curiobench.bench.training.loop import prepare_process
from curiobench.bench.training.policy_migration import add_recorded_precision, hash_as_released
from curiobench.bench.training.stored_names import StoredNames
from curiobench.envs.tasks.global_rng import preserve_global_rng
from curiobench.reports.data import merging, records
from curiobench.reports.data.labels import format_pairs


def list_finished_entries(results_directory: Path) -> list[tuple[records.Entry, dict[int, float]]]:
    """Return each current entry that has finished runs, with its recorded final returns by seed."""
    import_graph.clear_source_caches()
    finished_entries = []
    for entry in merging.list_current_entries(results_directory):
        runs = merging.read_cell_runs(results_directory, entry.cell)
        returns = {seed: runs[seed][2].final_return for seed in entry.seeds if seed in runs}
        if scores := {seed: value for seed, value in returns.items() if value is not None}:
            finished_entries.append((entry, scores))
    if not finished_entries:
        raise InputError(f"{results_directory} holds no finished runs")
    return finished_entries


def load_training_spec(
    results_directory: Path, cell: records.Cell, code_directory: Path | None
) -> TrainingSpec:
    """Return a spec that is sufficient to evaluate the stored `cell`.

    User code is loaded only from `code_directory`: the contents of `results_directory` alone never run any.
    """
    stored_names, encoder_name = (
        StoredNames(cell, results_directory, code_directory),
        str(cell.settings.get("encoder")),
    )
    algorithm = stored_names.find_plugin("algorithm", cell.algo)
    encoder = stored_names.find_plugin("encoder", encoder_name) if encoder_name.endswith(".py") else None
    resolved_task = stored_names.find_task()
    plugin_metadata = [read_metadata(plugin) for plugin in (algorithm, encoder) if plugin]
    if error := resolved_task.error or next(
        filter(None, (metadata.error for metadata in plugin_metadata)), None
    ):
        raise InputError(f"the code in {code_directory} does not run:\n{error}")
    record = next(iter(merging.read_cell_runs(results_directory, cell).values()))[1]
    cell = add_recorded_precision(cell, record)
    task = configure_task(resolved_task.task, cell.protocol | cell.settings)
    user_code = map(
        InputHistory(results_directory).update_code,
        (resolved_task.code, *(metadata.code for metadata in plugin_metadata)),
    )
    return TrainingSpec(cell, task, algorithm, None, encoder, user_code=tuple(user_code))


def switch_to_envpool(training_spec: TrainingSpec) -> TrainingSpec:
    """Return `training_spec` with the EnvPool backend if that supports the task, or else unchanged.

    EnvPool renders without a display or pygame, and declares its action space.
    """
    if "envpool" not in training_spec.task.backends:
        return training_spec
    task = replace(training_spec.task, name=training_spec.cell.env.rpartition(":")[2])
    return replace(
        training_spec, cell=msgspec.structs.replace(training_spec.cell, backend="envpool"), task=task
    )


def describe_code_changes(training_spec: TrainingSpec) -> str:
    """Describe the code and protocol changes since training that may alter the returns, or return "" if none."""
    cell, changes = training_spec.cell, []
    recorded_digests = {label.partition(" ")[0]: value for label, value in cell.code.items()}
    for role, code in zip(("environment", "algorithm", "encoder"), training_spec.user_code, strict=False):
        if code.sources and recorded_digests.get(role) not in (code.digest, hash_as_released(code)):
            # The release, whose cells have no simulator digest, hashed data files in another way.
            is_certain = role in recorded_digests and ("simulator" in recorded_digests or not code.data)
            changes.append(f"{role} {'edited' if is_certain else 'perhaps edited'} since training")
    if not training_spec.task.get_backend_protocol(cell.backend).items() <= cell.protocol.items():
        changes.append("the task's protocol has changed")
    return "; ".join(changes)


@contextlib.contextmanager
def restore_agent(
    results_directory: Path, training_spec: TrainingSpec, seeds: Sequence[int], device: str = "cpu"
) -> Iterator[tuple[Job, Agent]]:
    """Yield a job and an agent with the final policies of `seeds`.

    The `device` "auto" selects the device that trained them, if this machine has it.
    """
    is_cuda_usable = device != "cpu" and bool(gpus.detect_gpus().free_memory)
    if device == "cuda" and not is_cuda_usable:
        raise InputError(gpus.detect_gpus().problem or "torch finds no CUDA GPU: use --device cpu")
    training_device = merging.read_cell_runs(results_directory, training_spec.cell)[seeds[0]][1].device
    job = Job(
        training_spec,
        tuple(seeds),
        "cuda" if is_cuda_usable and "cuda" in (device, training_device) else "cpu",
        threads=machine.count_cores(),
    )
    policy_files = merging.find_policy_files(results_directory, training_spec.cell)
    if job.device == "cuda":
        prepare_process(job)
    with make_importable(*training_spec.user_code), _use_single_thread(), preserve_global_rng():
        agent = Agent(job)
        try:
            agent.load_start_policies([(seed, policy_files[seed]) for seed in seeds])
        except ValueError as error:
            raise records.ResultError(
                f"{policy_files[seeds[0]]} does not fit {training_spec.cell.algo}: {error}"
            ) from None
        yield job, agent


@contextlib.contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch to one thread within the block: batches are small, and EnvPool uses the other cores."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


def rescore_policies(
    results_directory: Path, episodes: int | None, code_directory: Path | None, device: str = "auto"
) -> Iterator[list[Any]]:
    """Evaluate each saved policy, yielding rows of task, arm, seed, recorded return and new return.

    If `episodes` is None, the recorded episode count is used, and the two returns agree.
    """
    for entry, recorded_returns in list_finished_entries(results_directory):
        training_spec = load_training_spec(results_directory, entry.cell, code_directory)
        seeds, episode_count = list(recorded_returns), episodes or entry.cell.protocol["eval_episodes"]
        is_unbatched = training_spec.task.pixels or not training_spec.algorithm.built_in
        batch_size = 1 if is_unbatched else max(4096 // episode_count, 1)
        for start in range(0, len(seeds), batch_size):
            scores: dict[int, list[float]] = {}
            batch_seeds = seeds[start : start + batch_size]
            with restore_agent(results_directory, training_spec, batch_seeds, device) as (job, agent):
                snapshots = {FINAL_POSITION: agent.take_snapshot()}
                for _ in evaluate_snapshots(job, agent.policy, snapshots, episode_count, scores):
                    pass
            for seed, score in zip(job.seeds, scores[FINAL_POSITION], strict=True):
                arm_name = format_arm_name(entry, training_spec)
                yield [entry.cell.env, arm_name, seed, recorded_returns[seed], score]


def format_arm_name(entry: records.Entry, training_spec: TrainingSpec | None = None) -> str:
    """Return the arm name of `entry` with its swept settings, and any code changes of `training_spec`."""
    name = " ".join([entry.arm, *format_pairs(entry.swept)])
    code_changes = training_spec and describe_code_changes(training_spec)
    return f"{name} [{code_changes}]" if code_changes else name
