"""Runs jobs on an executor, and handles progress, failures, retries and interruption."""

import contextlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from curiobench.bench.execution import tensorboard_logs
from curiobench.bench.execution.planning import Resources, split_job
from curiobench.bench.execution.progress import ProgressView, describe_job
from curiobench.bench.terminal import stderr_console
from curiobench.bench.training.jobs import CellSlice, Event, Job, Progress
from curiobench.reports.data import records, storage


class Executor(Protocol):
    resources: Resources

    def run(
        self, jobs: deque[Job], results_directory: Path, should_stop: Callable[[], bool]
    ) -> Iterator[tuple[Job, Event]]: ...
    def close(self) -> None: ...


def train_jobs(
    jobs: Sequence[Job], results_directory: Path, executor: Executor, tensorboard: bool = False
) -> None:
    """Train `jobs` on `executor`. After SIGINT or SIGTERM, let them save and then raise KeyboardInterrupt."""
    queue, printed_notes = deque(jobs), set()
    record_paths = (
        cell_slice.get_files(results_directory).record for job in jobs for cell_slice in job.cell_slices
    )
    for record_path in record_paths:
        # Delete the temporary files of interrupted writes.
        for partial_path in record_path.parent.glob(f".{record_path.stem}.*.partial"):
            storage.delete_file(partial_path, results_directory)

    with _catch_stop_signals() as stop_event, ProgressView(jobs) as progress_view:
        for job, event in executor.run(queue, results_directory, stop_event.is_set):
            if isinstance(event, Progress):
                progress_view.update_job(job, event.steps)
                if event.note and event.note not in printed_notes:
                    printed_notes.add(event.note)
                    stderr_console.print(f"{describe_job(job)}: {event.note}")
                if tensorboard:
                    tensorboard_logs.log_rows(results_directory, job, event.rows)
                continue
            should_retry = (event.out_of_memory or event.one_seed_only) and len(job.seeds) > 1
            progress_view.finish_job(job, retried=should_retry)
            if should_retry:
                if event.out_of_memory:
                    stderr_console.print(
                        f"{describe_job(job)}: out of GPU memory, so retrying as two smaller stacks"
                    )
                for cell_slice in job.cell_slices:
                    cell_slice.get_files(results_directory).discard()
                queue.extendleft(reversed(split_job(job, 2 if event.out_of_memory else len(job.seeds))))
            elif not stop_event.is_set():
                error = event.error or "the worker was stopped by SIGTERM"
                failed_count = sum(
                    _record_failures(job, cell_slice, results_directory, error)
                    for cell_slice in job.cell_slices
                )
                if failed_count:
                    stderr_console.print(f"{describe_job(job)} failed: {error}")
            elif event.error:  # such as a full disk while saving
                stderr_console.print(f"{describe_job(job)} failed: {event.error}")
    if stop_event.is_set():
        raise KeyboardInterrupt


def _record_failures(job: Job, cell_slice: CellSlice, results_directory: Path, error: str) -> int:
    """Mark the unfinished runs of `cell_slice` as failed with `error`, and return their number."""
    path = cell_slice.get_files(results_directory).record
    if path.exists():
        record = storage.read_record(path, records.StackRecord)
    else:
        runs = [records.Run(seed=seed, status="interrupted", steps=0) for seed in cell_slice.seeds]
        record = records.StackRecord(
            cell=cell_slice.cell, runs=runs, command=job.command, updated=time.time()
        )
    unfinished_runs = [run for run in record.runs if not records.is_final(run)]
    if not unfinished_runs:
        return 0
    for run in unfinished_runs:
        run.status, run.error = "failed", error
    try:
        if path.exists():
            storage.write_record(path, record)
        else:
            storage.write_stack(path, record, [])
    except records.ResultError as cause:  # such as a full disk; other stacks may still succeed
        stderr_console.print(str(cause))
    return len(unfinished_runs)


@contextlib.contextmanager
def _catch_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT and SIGTERM set. Outside the main thread, no handler can be installed."""
    stop_event = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda *_: stop_event.set())
        for signal_number in signal_numbers
    }
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
