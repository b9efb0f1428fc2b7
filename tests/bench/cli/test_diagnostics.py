from pathlib import Path

import pytest

from curiobench.bench import gpus
from curiobench.bench.cli import diagnostics
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training import device_check
from curiobench.bench.training.jobs import Job


def test_check_lists_problems_and_exits_with_1(cli, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(gpus, "detect_gpus", lambda: gpus.GpuInfo(problem="the driver is too old"))
    monkeypatch.setattr(diagnostics, "LEARNERS", ("a2c",))
    result = cli("check")
    problems = [line for line in result.out.splitlines() if line.startswith("PROBLEM")]
    assert result.status == 1 and len(problems) == 2
    assert "install g++" in problems[0] and "too old" in problems[1]
    assert "a2c on cpu, eager" in result.out and "steps/s" in result.out


def test_check_detects_deviating_updates(monkeypatch):
    learning_rates = iter([3e-3, 3.6e-3])

    def make_agent(job, agent_class=device_check.Agent):
        settings = {"backend": "tensor", "learning_rate": next(learning_rates)}
        return agent_class(Job(resolve_cell("a2c", "CartPole-v1", settings), (0,)))

    monkeypatch.setattr(device_check, "Agent", make_agent)
    job = Job(resolve_cell("a2c", "CartPole-v1", {}), (0,))
    (progress,) = device_check.check_device(job, Path(), lambda: False)
    assert progress.result[1] > diagnostics.TOLERANCE


@pytest.mark.slow
def test_check_passes_on_this_machine(cli):
    result = cli("check")
    assert result.status == 0, result.out
    assert result.out.count("on cpu, compiled") == 4
