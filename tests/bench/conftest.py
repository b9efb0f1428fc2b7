"""Fixtures that run commands and write user files. Every test runs in an empty working directory."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch

from curiobench.bench.cli import commands
from curiobench.bench.execution import planning, runner, worker
from curiobench.reports.data import records, storage
from curiobench.reports.data.results import load

# A fast algorithm that does not learn. Marker files in the working directory control it, so that an
# identical command can have a different outcome.
SCRIPTED_ALGORITHM = """
import os, signal, time
from dataclasses import dataclass
from pathlib import Path

import torch

from curiobench.bench.training import loop


@dataclass(frozen=True)
class Config:
    num_envs: int = 2
    fault: str = "none"
    faulty_seed: int = 0
    skill: float = 0.0


PRESETS = {"classic": dict(steps=200, eval_episodes=2)}

if Path("checkpoint_often").exists():
    loop.CHECKPOINT_SECONDS = 0.5


class Policy:
    def __init__(self, config, stack):
        self.skill = torch.full((len(stack.seeds), 1), config.skill)

    def __call__(self, obs, noise):
        return torch.where(noise[..., 0] < self.skill, obs[..., 2] + obs[..., 3] > 0, False).long()


def train(config, stack, policy):
    collect = stack.rollout(policy, 1)
    while True:
        collect()
        if Path("throttle").exists():
            Path(f"worker-{os.getpid()}").touch()
            time.sleep(0.1)
        if config.faulty_seed in stack.seeds and stack.steps > 50 and not Path("disable_fault").exists():
            if config.fault == "nan":
                policy.skill[stack.seeds.index(config.faulty_seed)] = float("nan")
            if config.fault == "raise":
                raise RuntimeError("on purpose")
            if config.fault == "memory" and len(stack.seeds) > 1 or config.fault == "no memory":
                raise torch.OutOfMemoryError("CUDA out of memory")
            if config.fault.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, config.fault))
        yield {}
"""


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


class InlineExecutor:
    """Runs jobs in this process, which avoids the seconds that a worker takes to start."""

    def __init__(self):
        self.resources = planning.Resources("cpu", slots=1, cores=1, memory=8 * 10**9)
        self.jobs = []

    def run(self, jobs, results_directory, should_stop):
        while jobs and not should_stop():
            self.jobs.append(job := jobs.popleft())
            for event in worker.run_job(worker.TRAIN, job, results_directory, should_stop):
                yield job, event

    def close(self):
        pass


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    torch.set_flush_denormal(False)  # training turns it on


@pytest.fixture
def inline(monkeypatch):
    executor = InlineExecutor()
    monkeypatch.setattr(runner, "_make_executor", lambda execution: executor)
    monkeypatch.setattr(worker.gc, "collect", lambda: 0)  # slow in a process with many imported modules
    return executor


@pytest.fixture
def scripted_algorithm():
    Path("scripted.py").write_text(SCRIPTED_ALGORITHM)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Arguments after the first are not split at spaces."""

    def run_command(line, *extra_arguments):
        capsys.readouterr()
        status = commands.main([*line.split(), *extra_arguments])
        return CommandResult(status, *capsys.readouterr())

    return run_command


@pytest.fixture
def spawn():
    """Start a command as a subprocess in a new process group."""
    processes = []

    def start_command(line, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-P", "-m", "curiobench", *line.split()]
        processes.append(subprocess.Popen(command, start_new_session=True, **streams | options))
        return processes[-1]

    yield start_command
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def wait_until():
    """Wait for a condition to hold, and return its value."""

    def wait_for_condition(condition):
        deadline = time.monotonic() + 120
        while not (value := condition()):
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            time.sleep(0.02)
        return value

    return wait_for_condition


@pytest.fixture
def is_process_alive():
    def is_alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    return is_alive


@pytest.fixture
def curves():
    """Load the curves of results directories, without the wall-clock column."""
    return lambda *results_directories: load(*results_directories).curves.drop(columns="seconds")


@pytest.fixture
def stacks():
    """Read all the stack records in a results directory."""
    return lambda results_directory="out": [
        storage.read_record(path, records.StackRecord)
        for path in sorted(Path(results_directory).glob("cells/*/[!.]*.json"))
    ]
