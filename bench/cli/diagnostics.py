"""`curiobench check`: verifies that this machine trains correctly, and suggests fixes."""

import contextlib
import os
import shutil
import subprocess
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from curiobench.bench import gpus, machine
from curiobench.bench.execution import planning
from curiobench.bench.execution.local import LocalExecutor
from curiobench.bench.execution.resource_estimates import format_bytes
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.options import Hardware
from curiobench.bench.training.jobs import Job, JobEnded

CHECK_ENTRY_POINT = "curiobench.bench.training.device_check:check_device"
LEARNERS = ("ppo", "a2c", "dqn", "reinforce")
SETTINGS = {"backend": "tensor", "num_envs": 16, "rollout_steps": 16, "epochs": 1, "learning_starts": 0}
SEEDS = tuple(range(16))
TOLERANCE = 0.05  # relative to the weight update; Adam amplifies rounding errors in small gradients


def run_diagnostics() -> Iterator[tuple[str, bool]]:
    """Yield a message for each check, with whether the check passed."""
    machine_info, gpu_info = machine.describe_hardware(None), gpus.detect_gpus()
    yield ", ".join(f"{name} {version}" for name, version in machine_info.versions.items()), True
    yield (
        f"{machine_info.cpu}: {machine_info.cores} cores, {format_bytes(machine.get_free_memory())} free",
        True,
    )
    default_compiler = "clang++" if machine_info.system.startswith("Darwin") else "g++"
    compiler = shutil.which(os.environ.get("CXX", default_compiler))
    if compiler:
        version = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=False)
        yield f"Compiler: {version.stdout.splitlines()[0] if version.stdout else compiler}", True
    else:
        yield "There is no C++ compiler, so long runs will be slower: install g++, or name one in CXX.", False
    yield gpu_info.problem or "; ".join(gpu_info.descriptions) or "No GPU was found.", not gpu_info.problem
    for device in ["cpu", *["cuda"] * bool(gpu_info.free_memory)]:
        yield from _check_training(device, bool(compiler))


def _check_training(device: str, has_compiler: bool) -> Iterator[tuple[str, bool]]:
    """Compare each learner's updates on `device` with eager CPU updates, yielding as `run_diagnostics` does."""
    resources = planning.detect_local_resources(Hardware(device="cuda" if device == "cuda" else "cpu"))
    jobs = deque(
        Job(
            resolve_cell(algo, "CartPole-v1", SETTINGS),
            SEEDS,
            device,
            compile_mode,
            concurrency=min(resources.slots, len(LEARNERS)),
        )
        for compile_mode in (("on", "off") if has_compiler else ("off",))
        for algo in LEARNERS
    )
    speeds = []
    with contextlib.closing(LocalExecutor(resources, Hardware.stall_timeout)) as executor:
        for job, event in executor.run(jobs, Path(), lambda: False, CHECK_ENTRY_POINT):
            name = f"{job.training_spec.cell.algo} on {device}"
            hint = "use --compile off" if job.compile == "on" else "reinstall torch and update any GPU driver"
            if isinstance(event, JobEnded):
                if event.error:
                    yield f"{name} failed with {event.error.splitlines()[-1]}: {hint}", False
                continue
            execution_mode, deviation, speed = event.result
            speeds += [speed] * (job.training_spec.cell.algo == "a2c")
            if deviation <= TOLERANCE:
                yield (
                    f"{name}, {execution_mode}: its updates are within {deviation:.1e} of the CPU's eager ones",
                    True,
                )
            else:
                yield f"{name}, {execution_mode}, does not learn as the CPU does eagerly: {hint}", False
    if speeds:
        yield f"One worker trains A2C on CartPole at {max(speeds):,.0f} steps/s on {device}.", True
