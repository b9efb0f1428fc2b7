"""A worker process, which runs the jobs that its parent sends and exits when the parent does."""

import contextlib
import gc
import os
import pkgutil
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from curiobench.bench.training.jobs import Event, Job, JobEnded, OneSeedOnlyError
from curiobench.envs.tasks.task import EnvError
from curiobench.reports.data.records import ResultError

TRAIN = "curiobench.bench.training.loop:train_stack"  # by name, so that the parent need not import torch

WORKER_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # makes the iteration order of sets of strings in a user's code deterministic
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",  # spinning threads would compete with EnvPool's
    # Otherwise glibc returns every large tensor's memory to the system, and faults its pages in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.mxfast=0:glibc.malloc.tcache_count=1000",  # for small allocations
}


def run_job(
    entry_point: str, job: Job, results_directory: Path, should_stop: Callable[[], bool]
) -> Iterator[Event]:
    """Yield the events of the function named `entry_point` for `job`, followed by a `JobEnded`."""
    try:
        yield from pkgutil.resolve_name(entry_point)(job, results_directory, should_stop)
    except OneSeedOnlyError:
        end_event = JobEnded(
            "its policy has no seed axis, so it takes one seed at a time", one_seed_only=True
        )
    except (ResultError, EnvError) as error:
        end_event = JobEnded(str(error))
    except (Exception, SystemExit) as error:
        out_of_memory = type(error).__name__ == "OutOfMemoryError"
        end_event = JobEnded(traceback.format_exc().strip(), out_of_memory=out_of_memory)
    else:
        end_event = JobEnded(stopped=should_stop())
    gc.collect()  # a stack has reference cycles, and its env pools hold threads and memory
    yield end_event


def main() -> None:
    """Serve jobs. The arguments are the file descriptor of the parent's connection, then the core ids to pin to."""
    parent_connection = Connection(int(sys.argv[1]))
    if core_ids := [int(core) for core in sys.argv[2:]]:
        os.sched_setaffinity(0, core_ids)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())  # batch systems signal every process of a job

    def receive_requests() -> None:
        """Queue the parent's requests until it disconnects. None requests a stop."""
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    request = parent_connection.recv()
                    requests.put(request) if request else stop_event.set()
        finally:
            os.killpg(0, signal.SIGKILL)  # the parent has exited: kill this worker and its compilers

    threading.Thread(target=receive_requests, daemon=True).start()
    gc.disable()  # collection during the import of torch is slow and frees nothing
    from curiobench.envs.backends.envpool import skip_registration

    skip_registration()
    pkgutil.resolve_name(TRAIN)
    gc.freeze()
    gc.enable()
    while True:
        entry_point, job, results_directory = requests.get()
        for event in run_job(entry_point, job, results_directory, stop_event.is_set):
            parent_connection.send(event)


if __name__ == "__main__":
    main()
