"""Queries this machine's cores, memory, processor and package versions."""

import contextlib
import functools
import math
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

import curiobench
from curiobench.bench import gpus
from curiobench.reports.data.records import Machine


def list_core_ids() -> list[int]:
    """Return the ids of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def count_cores() -> int:
    """Return the number of usable cores, limited by the affinity mask and any cgroup quota."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(len(list_core_ids()), math.ceil(quota / period))
    return len(list_core_ids())


def get_free_memory() -> int:
    """Return the available memory in bytes, capped by any cgroup limit."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def has_bfloat16(device: str) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device == "cuda":
        return gpus.detect_gpus().bfloat16
    return "avx512_bf16" in describe_instruction_set().split()


def describe_instruction_set() -> str:
    """Return the CPU's model and feature flags, on which compiled code depends."""
    cpu_info = _read_cpu_info()
    return f"{_describe_cpu()} {cpu_info.get('flags', '')} {cpu_info.get('Features', '')}"


@functools.cache
def describe_hardware(gpu: str | None) -> Machine:
    """Return the record of this machine and its package versions, with `gpu` as the GPU's name."""
    versions = {"curiobench": curiobench.__version__, "python": platform.python_version()}
    for package in ("torch", "envpool", "vizdoom", "gymnasium", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Machine(
        cpu=_describe_cpu(),
        cores=count_cores(),
        gpu=gpu,
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
        commit=_capture_output("git", "rev-parse", "HEAD"),
    )


def _describe_cpu() -> str:
    cpu_info = _read_cpu_info()
    with contextlib.suppress(KeyError):
        # Cloud machines report the same model name for every CPU generation.
        return f"{cpu_info['model name']} (family {cpu_info['cpu family']}, model {cpu_info['model']})"
    return _capture_output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


@functools.cache
def _read_cpu_info() -> dict[str, str]:
    """Return the fields of /proc/cpuinfo, or an empty dict on systems other than Linux."""
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}


def _capture_output(*command: str) -> str | None:
    """Run `command` and return its stdout, or None if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None
