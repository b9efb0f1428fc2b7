"""Prevents two commands from training in one results directory at once."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from curiobench.bench.terminal import stderr_console
from curiobench.reports.data import storage


@contextlib.contextmanager
def lock_results_directory(results_directory: Path, shard: tuple[int, int]) -> Iterator[None]:
    """Hold a lock that excludes other commands, except other shards of one split, which write different files."""

    def acquire_lock(path: Path) -> contextlib.AbstractContextManager[object]:
        storage.check_inside(path, results_directory)
        lock = filelock.FileLock(path)
        try:
            return lock.acquire(timeout=0.5)
        except filelock.Timeout:
            stderr_console.print(
                f"Another command is training in {results_directory}: waiting for it to end."
            )
            return lock.acquire()

    # Reject symlinks to outside the directory now: a worker could only report one as a failed run.
    for pattern in ("experiments", "cells", "cells/*", "tensorboard"):
        for directory in results_directory.glob(pattern):
            storage.check_inside(directory, results_directory)
    with contextlib.ExitStack() as exit_stack:
        with storage.wrap_write_errors(results_directory):
            results_directory.mkdir(parents=True, exist_ok=True)
            # `.lock` serialises this section, so that each command sees the others' shard locks.
            with acquire_lock(results_directory / ".lock"):
                for lock_path in results_directory.glob(".lock-*"):
                    if not lock_path.name.endswith(f"-of-{shard[1]}"):
                        with acquire_lock(lock_path):
                            pass
                exit_stack.enter_context(acquire_lock(results_directory / ".lock-{}-of-{}".format(*shard)))
        yield
