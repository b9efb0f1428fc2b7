"""Runs jobs as Ray tasks. Each job's files are sent with it, so nodes need no shared file system."""

import contextlib
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from curiobench.bench import machine
from curiobench.bench.execution.local import STOP_TIMEOUT_SECONDS
from curiobench.bench.execution.planning import compute_resources
from curiobench.bench.execution.worker import TRAIN, WORKER_ENVIRONMENT, run_job
from curiobench.bench.experiment.options import Execution
from curiobench.bench.input_errors import InputError
from curiobench.bench.training.jobs import Event, Job, JobEnded, Progress
from curiobench.reports.data.storage import delete_file, open_atomically

MAX_RETRIES = 3
MEMORY_GRANULARITY = 2**28
# By path relative to a results directory. None stands for a missing file.
FileContents = dict[Path, bytes | None]


@contextlib.contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make Ray nodes started in this context listen only on 127.0.0.1 and contact no other host."""
    # Ray has no public switches for this. It replaces a loopback address with the machine's public one unless
    # clusters are off, and its API server requests cloud metadata even with usage reporting off.
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _read_job_files(job: Job, results_directory: Path) -> FileContents:
    """Read the files of `job`, in write order, so that a record is written after the files it refers to."""
    slice_files = [cell_slice.get_files(Path()) for cell_slice in job.cell_slices]
    paths = [path for files in slice_files for path in (files.policy, files.curves, files.record)]
    paths.append(slice_files[0].checkpoint)
    return {
        path: (results_directory / path).read_bytes() if (results_directory / path).exists() else None
        for path in paths
    }


def _write_job_files(contents_by_path: FileContents, results_directory: Path) -> None:
    """Write `contents_by_path` under `results_directory`, deleting each file whose contents are None."""
    for path, data in contents_by_path.items():
        if data is None:
            delete_file(results_directory / path, results_directory)
        else:
            with open_atomically(results_directory / path, results_directory) as file:
                file.write(data)


def _run_remote_job(
    job: Job, contents_by_path: FileContents, start_policies: dict[Path, bytes], stop_flag: Any
) -> Iterator[tuple[Event, FileContents]]:
    """Train `job` in a temporary directory, and yield each event with the job's files if they were just saved."""
    import ray

    last_poll_time, is_stop_requested = 0.0, False

    def should_stop() -> bool:
        nonlocal last_poll_time, is_stop_requested
        if time.monotonic() - last_poll_time > 1:
            last_poll_time, is_stop_requested = time.monotonic(), ray.get(stop_flag.is_set.remote())
        return is_stop_requested

    with tempfile.TemporaryDirectory() as directory_name:
        results_directory = Path(directory_name)
        local_paths = {
            path: results_directory / f"start-{index}.npz" for index, path in enumerate(start_policies)
        }
        for path, local_path in local_paths.items():
            local_path.write_bytes(start_policies[path])
        paths_by_seed = {
            seed: local_paths[path]
            for seed, path in job.training_spec.start_policies.items()
            if path in local_paths
        }
        job = replace(job, training_spec=replace(job.training_spec, start_policies=paths_by_seed))
        _write_job_files(contents_by_path, results_directory)
        for event in run_job(TRAIN, job, results_directory, should_stop):
            is_saved = isinstance(event, Progress) and event.phase == "saved"
            yield event, _read_job_files(job, results_directory) if is_saved else {}


class _StopFlag:
    """A Ray actor that tasks poll to learn whether to save and stop."""

    value = False

    def set(self) -> None:
        self.value = True

    def is_set(self) -> bool:
        return self.value


@dataclass
class _TaskState:
    job: Job
    last_event_time: float | None = None  # None until the task's first event, as it may be waiting for a node
    is_saving: bool = False


class RayExecutor:
    """Runs jobs on the current Ray connection, the cluster at `execution.ray_address`, or a new local one."""

    def __init__(self, execution: Execution) -> None:
        try:
            import ray
        except ImportError:
            raise InputError("--executor ray needs Ray: install curiobench with its `ray` extra") from None
        self.ray, self.stall_timeout = ray, execution.stall_timeout
        self.owns_connection = not ray.is_initialized()
        if self.owns_connection and not execution.ray_address:
            with restrict_to_loopback():
                ray.init(
                    "local", num_cpus=machine.count_cores(), include_dashboard=False, logging_level="error"
                )
        elif self.owns_connection:
            try:
                ray.init(execution.ray_address, logging_level="error")
            except (ConnectionError, ValueError) as error:
                message = f"cannot reach Ray at {execution.ray_address}: {error}"
                raise InputError(message.splitlines()[0]) from None
        cluster_resources = ray.cluster_resources()
        max_node_memory = max(node["Resources"].get("memory", 0) for node in ray.nodes())
        # Ray does not report GPU memory. A stack that runs out of it is retried as two smaller stacks.
        gpu_memories = [int(max_node_memory)] * int(cluster_resources.get("GPU", 0))
        self.resources = compute_resources(
            execution, max(int(cluster_resources.get("CPU", 1)), 1), int(max_node_memory), gpu_memories
        )
        core_counts = (node["Resources"].get("CPU", 1) for node in ray.nodes())
        self.min_node_cores = int(min(count for count in core_counts if count))

    def close(self) -> None:
        if self.owns_connection:
            self.ray.shutdown()

    def run(
        self, jobs: deque[Job], results_directory: Path, should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Job, Event]]:
        """Submit jobs from the queue `jobs`, yield their events, and requeue those whose tasks are lost."""
        ray = self.ray
        driver_affinity = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        stop_flag = (
            ray.remote(_StopFlag)
            .options(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=driver_affinity)
            .remote()
        )
        running_tasks: dict[Any, _TaskState] = {}
        loss_counts: dict[Job, int] = {}
        stop_time = None
        while running_tasks or (jobs and stop_time is None):
            if should_stop() and stop_time is None:
                stop_time = time.monotonic()
                stop_flag.set.remote()
            while jobs and stop_time is None and self._has_free_slot(jobs[0].device, running_tasks.values()):
                job = jobs.popleft()
                running_tasks[self._submit_job(job, results_directory, stop_flag)] = _TaskState(job)
            ready_tasks, _ = ray.wait(list(running_tasks), num_returns=1, timeout=0.2)
            for task in ready_tasks:
                ready_job = running_tasks[task].job
                try:
                    event, contents_by_path = ray.get(next(task))
                except (ray.exceptions.RayError, StopIteration) as error:
                    # Ray's own retry would start from the task's original files, not from its last checkpoint.
                    del running_tasks[task]
                    loss_counts[ready_job] = loss_counts.get(ready_job, 0) + 1
                    if loss_counts[ready_job] > MAX_RETRIES:
                        yield ready_job, JobEnded(f"the task was lost {MAX_RETRIES + 1} times: {error}")
                    else:
                        jobs.appendleft(ready_job)
                        note = "a Ray task was lost, and resumes from its last checkpoint"
                        yield ready_job, Progress(0, note=note)
                    continue
                _write_job_files(contents_by_path, results_directory)
                is_saving = getattr(event, "phase", None) == "saving"
                running_tasks[task] = _TaskState(ready_job, time.monotonic(), is_saving)
                if isinstance(event, JobEnded):
                    del running_tasks[task]
                yield ready_job, event
            if not ready_tasks or stop_time is None:
                yield from self._cancel_unresponsive_tasks(running_tasks, stop_time)

    def _has_free_slot(self, device: str, running_tasks: Iterable[_TaskState]) -> bool:
        task_count = sum(task.job.device == device for task in running_tasks)
        return task_count < self.resources.get_for_device(device).slots

    def _submit_job(self, job: Job, results_directory: Path, stop_flag: Any) -> Any:
        """Start `job` as a Ray task, and return the generator of its results."""
        job = replace(job, threads=min(job.threads, self.min_node_cores))
        # Round up, since Ray reuses an idle worker only for a task with identical resource requests.
        rounded_memory = math.ceil(job.memory / MEMORY_GRANULARITY) * MEMORY_GRANULARITY
        memory = min(rounded_memory, self.resources.get_for_device("cpu").memory)
        # Do not reuse a CUDA worker: it stays bound to its GPU, and an error may corrupt its CUDA context.
        task = self.ray.remote(max_calls=int(job.device == "cuda"))(_run_remote_job).options(
            num_cpus=job.threads,
            num_gpus=int(job.device == "cuda"),
            memory=memory if job.device == "cpu" else None,
            max_retries=0,
            runtime_env={"env_vars": WORKER_ENVIRONMENT},
        )
        start_policies = {
            path: path.read_bytes()
            for seed, path in job.training_spec.start_policies.items()
            if seed in job.seeds
        }
        return task.remote(job, _read_job_files(job, results_directory), start_policies, stop_flag)

    def _cancel_unresponsive_tasks(
        self, running_tasks: dict[Any, _TaskState], stop_time: float | None
    ) -> Iterator[tuple[Job, Event]]:
        """Cancel tasks that have stalled, or have not begun saving within `STOP_TIMEOUT_SECONDS` of `stop_time`."""
        current_time = time.monotonic()
        is_stop_overdue = stop_time is not None and current_time - stop_time > STOP_TIMEOUT_SECONDS
        for task, state in list(running_tasks.items()):
            event_time = state.last_event_time
            is_stalled = event_time is not None and current_time - event_time > self.stall_timeout
            if is_stalled or (is_stop_overdue and not state.is_saving):
                with contextlib.suppress(self.ray.exceptions.RayError):
                    self.ray.cancel(task, force=True)
                del running_tasks[task]
                error = f"the task stalled for {self.stall_timeout:g} s" if is_stalled else None
                yield state.job, JobEnded(error)
