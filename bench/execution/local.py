"""Runs jobs in worker processes on this machine."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path

from curiobench.bench import gpus, machine
from curiobench.bench.execution.planning import Resources
from curiobench.bench.execution.worker import TRAIN, WORKER_ENVIRONMENT
from curiobench.bench.training.jobs import Event, Job, JobEnded, Progress

STOP_TIMEOUT_SECONDS = 5.0  # for a worker to begin saving; a compiling worker has nothing new to save


class Worker:
    """A worker process. It neither forks nor re-imports `__main__`, so any script or notebook can start one."""

    def __init__(self, core_ids: list[int], gpu: str | None) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        python_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        environment = os.environ | WORKER_ENVIRONMENT | {"PYTHONPATH": python_path}
        command = [sys.executable, "-P", "-m", "curiobench.bench.execution.worker"]
        self.process = subprocess.Popen(
            [*command, str(child_connection.fileno()), *map(str, core_ids)],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_connection.fileno()],
            env=environment | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
            start_new_session=True,  # Ctrl-C goes to the parent, which requests a graceful stop
        )
        child_connection.close()
        self.job: Job | None = None
        self.last_message_time = time.monotonic()
        self.is_saving = False

    def send(self, message: object) -> None:
        self.last_message_time = time.monotonic()
        with contextlib.suppress(OSError):  # a dead worker is detected when it is next polled
            self.connection.send(message)

    def kill(self) -> int:
        """Kill the worker's process group, and return the worker's exit code."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        return self.process.wait()


class LocalExecutor:
    """Runs jobs in worker processes, which it reuses because starting one takes seconds."""

    def __init__(self, resources: Resources, stall_timeout: float) -> None:
        self.resources, self.stall_timeout = resources, stall_timeout
        self.workers: dict[int, Worker] = {}  # by slot
        self.slot_count, self.device = 0, resources.device

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].kill()

    def run(
        self,
        jobs: deque[Job],
        results_directory: Path,
        should_stop: Callable[[], bool],
        entry_point: str = TRAIN,
    ) -> Iterator[tuple[Job, Event]]:
        """Run `entry_point` on each job in the queue `jobs`, which the caller may extend, and yield the events."""
        stop_time = None
        while True:
            if should_stop() and stop_time is None:
                stop_time = time.monotonic()
                for worker in self.workers.values():
                    worker.send(None)
            while jobs and stop_time is None and (idle_worker := self._acquire_worker(jobs[0])):
                idle_worker.job = jobs.popleft()
                idle_worker.send((entry_point, idle_worker.job, results_directory))
            busy_workers = [(slot, worker, worker.job) for slot, worker in self.workers.items() if worker.job]
            if not busy_workers:
                return
            ready_connections = wait([worker.connection for _, worker, _ in busy_workers], timeout=0.2)
            for slot, worker, job in busy_workers:
                if event := self._poll_worker(slot, worker.connection in ready_connections, stop_time):
                    if isinstance(event, JobEnded):
                        worker.job = None
                    yield job, event

    def _poll_worker(self, slot: int, is_ready: bool, stop_time: float | None) -> Event | None:
        """Return the next event of the worker in `slot`, if any, or `JobEnded` if it has died or timed out."""
        worker, current_time = self.workers[slot], time.monotonic()
        if is_ready:
            try:
                event: Event = worker.connection.recv()
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.process.wait(2)  # to get its exit status, and not that of the kill
                exit_code = self.workers.pop(slot).kill()
                if exit_code < 0:
                    return JobEnded(f"the worker was killed by {signal.Signals(-exit_code).name}")
                return JobEnded(f"the worker exited with status {exit_code}")
            worker.last_message_time = current_time
            worker.is_saving = isinstance(event, Progress) and event.phase == "saving"
            # Do not reuse the worker: an error may corrupt its CUDA context, and its stop flag stays set.
            if isinstance(event, JobEnded) and (event.error or event.stopped):
                self.workers.pop(slot).kill()
            return event
        silent_seconds = current_time - worker.last_message_time
        if stop_time is not None and not worker.is_saving and silent_seconds > STOP_TIMEOUT_SECONDS:
            self.workers.pop(slot).kill()
            return JobEnded()
        if silent_seconds > self.stall_timeout and not worker.connection.poll():
            self.workers.pop(slot).kill()
            return JobEnded(f"the worker stalled: it sent no event for {self.stall_timeout:g} s")
        return None

    def _acquire_worker(self, job: Job) -> Worker | None:
        """Return an idle worker for `job`, starting one if needed, or None if `job` must wait."""
        running_jobs = [worker.job for worker in self.workers.values() if worker.job]
        required_memory = sum(other.memory for other in (job, *running_jobs))
        memory_limit = self.resources.get_for_device("cpu").memory
        if running_jobs and job.device == "cpu" and required_memory > memory_limit:
            return None
        if (job.concurrency, job.device) != (self.slot_count, self.device):
            if running_jobs:
                return None
            self.close()  # workers must be pinned to different cores
            self.slot_count, self.device = job.concurrency, job.device
        for slot in range(self.slot_count):
            if slot not in self.workers:
                self.workers[slot] = Worker(self._select_core_ids(slot), self._select_gpu(slot))
            if not self.workers[slot].job:
                return self.workers[slot]
        return None

    def _select_core_ids(self, slot: int) -> list[int]:
        """Return the ids of the cores to pin the worker in `slot` to, or an empty list for no pinning.

        Pinning keeps EnvPool's threads on their learner's cores. It is only safe when no CPU quota limits
        this process to fewer cores than its affinity mask has.
        """
        core_ids = machine.list_core_ids()
        if (
            not hasattr(os, "sched_setaffinity")
            or len(core_ids) != self.resources.cores
            or len(core_ids) % self.slot_count
        ):
            return []
        return core_ids[slot :: self.slot_count]

    def _select_gpu(self, slot: int) -> str | None:
        """Return `CUDA_VISIBLE_DEVICES` for the worker in `slot`, or None on the CPU."""
        if self.device != "cuda":
            return None
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        index = slot % len(gpus.detect_gpus().free_memory)
        return visible_devices.split(",")[index] if visible_devices else str(index)
