"""Locates a job's compiled programs in the user's cache directory."""

import contextlib
import functools
import os
import platform
import tempfile
from pathlib import Path

import platformdirs

from curiobench.bench import machine
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.bench.training.jobs import Job


def get_program_prefix(job: Job) -> Path | None:
    """Return the path prefix of the programs of `job`, or None if it is not compiled ahead of time.

    The name hashes everything that is compiled in. That excludes seed values, the budget and `PerSeed` settings.
    """
    training_spec = job.training_spec
    # On CUDA, graphs remove the per-call cost of `torch.compile`.
    if job.compile == "off" or job.device != "cpu":
        return None
    cell = training_spec.cell
    shared_settings = {
        name: value for name, value in training_spec.shared_settings.items() if name != "init_from"
    }
    # A short run allocates a smaller replay buffer.
    buffer_size = min(training_spec.workload.buffer_size, cell.steps + 2 * training_spec.num_envs)
    cache_key_parts: list[object] = [
        cell.source,
        cell.algo,
        cell.backend,
        cell.reward,
        cell.bonus,
        training_spec.task,
        shared_settings,
        len(job.seeds),
        buffer_size,
    ]
    return _get_cache_directory() / f"{cell.algo}-{hash_texts(repr(cache_key_parts))}"


def _get_cache_directory() -> Path:
    """Return the cache directory for this torch version and platform, or a temporary one if it is not writable."""
    toolchain = (
        machine.describe_hardware(None).versions["torch"],
        platform.libc_ver(),
        machine.describe_instruction_set(),
    )
    root = os.environ.get("CURIOBENCH_CACHE") or platformdirs.user_cache_dir("curiobench")
    directory = Path(root, hash_texts(repr(toolchain)))
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    # Running eagerly instead would let the state of the cache change a result.
    is_writable = os.access(directory, os.W_OK) and directory.is_dir()
    return directory if is_writable else Path(_get_temporary_directory().name)


@functools.cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()
