"""Groups the unfinished runs into stacks, assigns them to devices, and orders them."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from curiobench.bench import gpus, machine
from curiobench.bench.execution.resource_estimates import (
    WORKER_BYTES,
    estimate_resources,
    format_bytes,
    should_compile,
)
from curiobench.bench.experiment.experiment_spec import ExperimentItem
from curiobench.bench.experiment.identity import get_stack_key
from curiobench.bench.experiment.options import Hardware
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError
from curiobench.bench.terminal import stderr_console
from curiobench.bench.training.jobs import Job, make_job
from curiobench.reports.data import merging, records

CPU_STACK_SAMPLES = 8192  # with more samples per update, activations exceed the CPU cache
CONTEXT_BYTES = 2**31  # GPU memory, and also host memory, used by each worker that shares a GPU
CUDA_STACK_SEEDS = {False: 2048, True: 4}  # by whether observations are frames


@dataclass(frozen=True)
class Resources:
    device: str
    slots: int  # stacks that can train at once
    cores: int
    memory: int  # bytes available to all stacks together; on CUDA, per GPU
    host: "Resources | None" = None  # on CUDA, the resources for cells that train on the CPU
    shares_gpus: bool = False  # whether several workers can use one GPU

    def get_for_device(self, device: str) -> "Resources":
        """Return the resources available to jobs on `device`."""
        return self.host if self.host and device == "cpu" else self


def compute_resources(hardware: Hardware, cores: int, memory: int, gpu_memories: Sequence[int]) -> Resources:
    """Return the device, worker slots and memory budget for `hardware`, given the machine's capacity."""
    if hardware.device == "cuda" and not gpu_memories:
        raise InputError("--device cuda was given, but torch finds no CUDA GPU: use --device cpu")
    host = Resources("cpu", hardware.workers or cores, cores, int(0.9 * memory))
    if hardware.device == "cpu" or not gpu_memories:
        return host
    slots = hardware.workers or len(gpu_memories)
    slot_memory = int(0.9 * min(gpu_memories) / math.ceil(slots / len(gpu_memories)))
    return Resources("cuda", slots, cores, slot_memory, host)


def choose_precision(hardware: Hardware, resources: Resources, local: bool = True) -> str:
    """Resolve `hardware.precision`, which is part of a cell's identity and so must be known before training.

    Unless `local`, "auto" is float32, since a remote cluster's hardware is unknown.
    """
    if hardware.precision != "auto":
        return hardware.precision
    return "bfloat16" if local and machine.has_bfloat16(resources.device) else "float32"


def detect_local_resources(hardware: Hardware) -> Resources:
    """Return this machine's resources. An unusable GPU is an error with `--device cuda`, otherwise a warning."""
    gpu_info = gpus.GpuInfo() if hardware.device == "cpu" else gpus.detect_gpus()
    if gpu_info.problem and hardware.device == "cuda":
        raise InputError(gpu_info.problem)
    if gpu_info.problem:
        stderr_console.print(f"Training on the CPU, since {gpu_info.problem}")
    resources = compute_resources(
        hardware, machine.count_cores(), machine.get_free_memory(), gpu_info.free_memory
    )
    return replace(resources, shares_gpus=True)


def select_shard_seeds(seeds: Sequence[int], cell_index: int, shard: tuple[int, int]) -> list[int]:
    """Return the block of `seeds` for `shard`. It is machine-independent; remainders rotate with `cell_index`."""
    shard_number, shard_count = shard
    return [
        seed
        for position, seed in enumerate(seeds)
        if (position * shard_count // len(seeds) + cell_index) % shard_count == shard_number - 1
    ]


Runs = tuple[tuple[TrainingSpec, int], ...]  # the training spec and seed of each row of a stack


def list_requested_runs(
    items: Sequence[ExperimentItem], shard: tuple[int, int]
) -> list[tuple[TrainingSpec, list[int]]]:
    """Return each cell with its seeds in `shard`, interleaving the arms. Arms with the same cell share runs."""
    arm_counters: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
    items = sorted(items, key=lambda item: next(arm_counters[item.entry.arm, item.entry.cell.env]))
    training_specs = {item.entry.cell.id: item.training_spec for item in items}
    seeds_by_cell: dict[str, set[int]] = {cell_id: set() for cell_id in training_specs}
    for item in items:
        seeds_by_cell[item.entry.cell.id].update(item.entry.seeds)
    seed_blocks = [
        select_shard_seeds(sorted(seeds_by_cell[cell_id]), cell_index, shard)
        for cell_index, cell_id in enumerate(training_specs)
    ]
    return [
        (spec, seed_block)
        for spec, seed_block in zip(training_specs.values(), seed_blocks, strict=True)
        if seed_block
    ]


RequestedRuns = Sequence[tuple[TrainingSpec, Sequence[int]]]


def partition_by_device(
    requested_runs: RequestedRuns, hardware: Hardware, resources: Resources
) -> list[tuple[RequestedRuns, Resources]]:
    """Split `requested_runs` into CPU, GPU and shared-GPU partitions, in that order, each with its resources.

    With `--device auto`, the GPU gets pixel tasks, and tensor cells with enough runs to fill every core. With
    a host simulator, synchronisation and copies cost a GPU more than a small network's arithmetic.
    """
    if resources.host is None:
        return [(requested_runs, resources)]
    run_counts: Counter[str] = Counter()
    for training_spec, seeds in requested_runs:
        run_counts[get_stack_key(training_spec)] += len(seeds)
    cpu_runs, gpu_runs, shared_gpu_runs = (list[tuple[TrainingSpec, Sequence[int]]]() for _ in range(3))
    for training_spec, seeds in requested_runs:
        backend = training_spec.cell.backend
        sample_count = run_counts[get_stack_key(training_spec)] * estimate_resources(training_spec).samples
        fills_all_cores = sample_count >= resources.cores * CPU_STACK_SAMPLES
        benefits_from_gpu = training_spec.task.pixels or (fills_all_cores and backend == "tensor")
        if hardware.device == "cuda" or benefits_from_gpu:
            partition = shared_gpu_runs if backend == "gymnasium" and resources.shares_gpus else gpu_runs
            partition.append((training_spec, seeds))
        else:
            cpu_runs.append((training_spec, seeds))
    # Gymnasium simulates on one core, so several workers share a GPU.
    stack_memories = (
        min(hardware.stack_size or 1, len(seeds)) * estimate_resources(training_spec).memory
        for training_spec, seeds in shared_gpu_runs
    )
    max_workers = min(resources.host.slots, resources.host.memory // CONTEXT_BYTES)
    worker_memory = CONTEXT_BYTES + max(stack_memories, default=0)
    workers_per_gpu = max(min(max_workers // resources.slots, resources.memory // worker_memory), 1)
    memory = resources.memory // workers_per_gpu - (CONTEXT_BYTES - WORKER_BYTES) * (workers_per_gpu > 1)
    shared_gpu_resources = replace(resources, slots=resources.slots * workers_per_gpu, memory=memory)
    partitions = ((cpu_runs, resources.host), (gpu_runs, resources), (shared_gpu_runs, shared_gpu_resources))
    return [(device_runs, device_resources) for device_runs, device_resources in partitions if device_runs]


def split_seeds(
    training_spec: TrainingSpec,
    seeds: Sequence[int],
    cell_count: int,
    hardware: Hardware,
    resources: Resources,
) -> list[tuple[int, ...]]:
    """Split `seeds` into stacks of nearly equal size. Raise `InputError` if a stack cannot fit in memory."""
    estimate = estimate_resources(training_spec)
    max_stack_size = (resources.memory - WORKER_BYTES) // estimate.memory
    min_stack_size = min(hardware.stack_size or 1, len(seeds))
    if max_stack_size < min_stack_size:
        setting = "stack_size" if max_stack_size > 0 else estimate.dominant_settings
        raise InputError(
            f"{training_spec.cell.algo} on {training_spec.cell.env} needs about"
            f" {format_bytes(WORKER_BYTES + min_stack_size * estimate.memory)} of memory,"
            f" and {format_bytes(resources.memory)} is free: lower {setting}"
        )
    if hardware.stack_size:
        stack_count = math.ceil(len(seeds) / hardware.stack_size)
    else:
        if resources.device == "cuda":
            preferred_size = CUDA_STACK_SEEDS[training_spec.task.pixels]
        else:
            preferred_size = 1 if training_spec.task.pixels else max(CPU_STACK_SAMPLES // estimate.samples, 1)
        stack_count = math.ceil(len(seeds) / min(preferred_size, max_stack_size))
        # With few cells, each must keep several workers busy.
        slots_per_cell = math.ceil(resources.slots / cell_count)
        stack_count = min(slots_per_cell * math.ceil(stack_count / slots_per_cell), len(seeds))
    bounds = (len(seeds) * index // stack_count for index in range(stack_count + 1))
    return [tuple(seeds[start:end]) for start, end in itertools.pairwise(bounds)]


def make_jobs(stacks: Sequence[Runs], hardware: Hardware, resources: Resources, command: str) -> list[Job]:
    """Return a job for each of `stacks`, with its device, compile mode, thread count and memory estimate."""
    concurrency = max(min(resources.slots, len(stacks)), 1)
    return [
        replace(
            job,
            device=resources.device,
            compile=_choose_compile_mode(job, hardware, resources),
            threads=max(resources.cores // concurrency, 1),
            concurrency=concurrency,
            memory=WORKER_BYTES + len(job.seeds) * estimate_resources(job.training_spec).memory,
            command=command,
        )
        for job in map(make_job, stacks)
    ]


def group_into_stacks(requested_runs: RequestedRuns, hardware: Hardware, resources: Resources) -> list[Runs]:
    """Group `requested_runs` into stacks, ordered round-robin so that arms advance together.

    Cells with the same stack key share stacks.
    """
    runs_by_stack_key: dict[str, list[tuple[float, int, TrainingSpec, int]]] = {}
    for cell_index, (training_spec, seeds) in enumerate(requested_runs):
        runs = runs_by_stack_key.setdefault(get_stack_key(training_spec), [])
        runs += [
            (position / len(seeds), cell_index, training_spec, seed) for position, seed in enumerate(seeds)
        ]
    envs = dict.fromkeys(training_spec.cell.env for training_spec, _ in requested_runs)
    env_indices = {env: index for index, env in enumerate(envs)}
    keyed_stacks = []
    for runs in runs_by_stack_key.values():
        runs.sort(key=lambda run: run[:2])
        training_spec = runs[0][2]
        group_count = len(runs_by_stack_key)
        for indices in split_seeds(training_spec, range(len(runs)), group_count, hardware, resources):
            stack_runs = sorted((runs[position] for position in indices), key=lambda run: run[1])
            sort_key = runs[indices[0]][0], env_indices[training_spec.cell.env]
            keyed_stacks.append((sort_key, tuple(run[2:] for run in stack_runs)))
    return [stack for _, stack in sorted(keyed_stacks, key=lambda keyed_stack: keyed_stack[0])]


def plan_jobs(
    requested_runs: RequestedRuns,
    results_directory: Path,
    hardware: Hardware,
    resources: Resources,
    command: str,
) -> list[Job]:
    """Return jobs for the `requested_runs` that have no final result in `results_directory`.

    A stack with a checkpoint keeps its rows. Other runs are grouped as they would be if none had finished.
    """
    training_specs = {training_spec.cell.id: training_spec for training_spec, _ in requested_runs}
    missing_runs: set[tuple[str, int]] = set()
    started_records: dict[Path, records.StackRecord] = {}
    for training_spec, seeds in requested_runs:
        stored_runs = merging.read_cell_runs(results_directory, training_spec.cell)
        unfinished_seeds = [
            seed for seed in seeds if seed not in stored_runs or not records.is_final(stored_runs[seed][2])
        ]
        missing_runs |= {(training_spec.cell.id, seed) for seed in unfinished_seeds}
        started_records |= {
            stored_runs[seed][0]: stored_runs[seed][1] for seed in unfinished_seeds if seed in stored_runs
        }
    stacks = []
    for record in started_records.values():
        seeds_by_cell = record.shared_with or {record.cell.id: [run.seed for run in record.runs]}
        rows = [(cell_id, seed) for cell_id, seeds in seeds_by_cell.items() for seed in seeds]
        if seeds_by_cell.keys() <= training_specs.keys() and missing_runs.intersection(rows):
            stack = tuple((training_specs[cell_id], seed) for cell_id, seed in rows)
            if make_job(stack).get_files(results_directory).checkpoint.exists():
                stacks.append(stack)
                missing_runs.difference_update(rows)
    for stack in group_into_stacks(requested_runs, hardware, resources):
        remaining_runs = tuple((spec, seed) for spec, seed in stack if (spec.cell.id, seed) in missing_runs)
        if remaining_runs:
            stacks.append(remaining_runs)
    return make_jobs(stacks, hardware, resources, command)


def split_job(job: Job, job_count: int) -> list[Job]:
    """Split the runs of `job` into `job_count` jobs of nearly equal size."""
    runs = job.runs
    template = replace(job, memory=max(job.memory // job_count, min(job.memory, WORKER_BYTES)))
    bounds = (len(runs) * index // job_count for index in range(job_count + 1))
    return [make_job(runs[start:end], template) for start, end in itertools.pairwise(bounds)]


def _choose_compile_mode(job: Job, hardware: Hardware, resources: Resources) -> Literal["on", "try", "off"]:
    """Resolve `hardware.compile` for `job`: "auto" becomes "try" if compiling should save time, else "off"."""
    if hardware.compile != "auto":
        return hardware.compile
    return "try" if should_compile(job.training_spec, resources.device, len(job.seeds)) else "off"
