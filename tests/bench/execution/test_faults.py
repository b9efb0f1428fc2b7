"""Fault tests that need real worker processes."""

import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from pandas.testing import assert_frame_equal

from curiobench import load
from curiobench.bench.execution.locking import lock_results_directory
from curiobench.reports.data import archives

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("scripted_algorithm")]

# While the file `throttle` exists, this takes over a minute.
THROTTLED_COMMAND = (
    "train scripted.py CartPole-v0 --steps 2k --seeds 2 --backend tensor --out out --no-report"
)
SWEEP = """
envs = ["CartPole-v0"]
backend = "tensor"
seeds = 6
steps = "4k"
num_envs = 4
hidden = [8]
[[arm]]
algo = "slow_a2c.py"
rollout_steps = 8
sweep = { reward = ["extrinsic", "hybrid"] }
"""
SLOW_A2C = """
import time
from pathlib import Path

from curiobench.algos.learners import a2c
from curiobench.algos.learners.a2c import Config, Policy
from curiobench.bench.training import loop

if is_throttled := Path("throttle").exists():
    loop.CHECKPOINT_SECONDS = 0.0


def train(config, stack, policy):
    for metrics in a2c.train(config, stack, policy):
        time.sleep(0.02 * is_throttled)
        yield metrics
"""


def list_worker_pids(expected_count):
    pids = [int(path.name.removeprefix("worker-")) for path in Path().glob("worker-*")]
    return pids if len(pids) == expected_count else []


@pytest.mark.parametrize(
    ("signal_number", "signal_workers"), [(signal.SIGINT, False), (signal.SIGTERM, True)]
)
def test_interrupt_checkpoints_and_stops_workers(
    spawn, wait_until, is_process_alive, cli, inline, stacks, signal_number, signal_workers
):
    Path("throttle").touch()
    command = spawn(f"{THROTTLED_COMMAND} --workers 2")
    pids = wait_until(lambda: list_worker_pids(2))
    os.killpg(command.pid, signal_number)
    for pid in pids * signal_workers:  # as batch systems do
        os.kill(pid, signal_number)
    assert command.wait() == 130 and "Traceback" not in command.stderr.read()
    assert not any(map(is_process_alive, pids))
    interrupted_runs = [run for stack in stacks() for run in stack.runs]
    assert [run.status for run in interrupted_runs] == ["interrupted"] * 2

    Path("throttle").unlink()
    assert cli(THROTTLED_COMMAND).status == 0  # with one worker, so its own plan would be one stack
    assert [stack.resumed_at for stack in stacks()] == [[run.steps] for run in interrupted_runs]


@pytest.mark.slow
def test_stopped_worker_does_not_block_interrupt(spawn, wait_until, is_process_alive):
    Path("throttle").touch()
    command = spawn(f"{THROTTLED_COMMAND} --workers 1")
    (pid,) = wait_until(lambda: list_worker_pids(1))
    os.kill(pid, signal.SIGSTOP)
    command.terminate()
    assert command.wait() == 130 and not is_process_alive(pid)


def test_workers_exit_when_parent_is_killed(spawn, wait_until, is_process_alive):
    Path("throttle").touch()
    command = spawn(f"{THROTTLED_COMMAND} --workers 1")
    (pid,) = wait_until(lambda: list_worker_pids(1))
    command.kill()
    wait_until(lambda: not is_process_alive(pid))


def test_lock_blocks_training_but_not_report(spawn, wait_until, cli, stacks):
    Path("throttle").touch()
    Path("checkpoint_often").touch()
    first = spawn(f"{THROTTLED_COMMAND} --workers 1")
    wait_until(stacks)
    others = [spawn(THROTTLED_COMMAND), spawn(f"{THROTTLED_COMMAND} --shard 1/2")]
    for other in others:
        assert "waiting for it to end" in other.stderr.readline()
    assert cli("report out").status == 0
    assert Path("out/report/runs.csv").read_text().count(",interrupted,") == 2

    Path("throttle").unlink()
    assert [command.wait() for command in (first, *others)] == [0, 0, 0]
    assert all("with 0 left to train" in other.stderr.read() for other in others)
    assert [[run.status for run in stack.runs] for stack in stacks()] == [["finished"] * 2]


def test_shards_share_results_directory(capsys):
    with lock_results_directory(Path("out"), (1, 2)), lock_results_directory(Path("out"), (2, 2)):
        assert "waiting" not in capsys.readouterr().err


def test_worker_signal_fails_only_its_job(cli):
    Path("faults.toml").write_text(
        "envs = 'cartpole'\n[[arm]]\nalgo = 'scripted.py'\nsweep = { fault = ['SIGKILL', 'SIGTERM', 'none'] }"
    )
    assert cli("run faults.toml --seeds 1 --workers 1 --out out --no-report").status == 1
    runs = load("out").runs
    assert runs.status.tolist() == ["failed", "failed", "finished"]
    assert "killed by SIGKILL" in runs.error[0] and "SIGTERM" in runs.error[1]


def test_stalled_worker_is_killed(cli, monkeypatch, wait_until):
    """A fake clock jumps once the worker is stopped, so that the test does not depend on real time."""

    class FakeClock:
        seconds = 0

        def monotonic(self):
            self.seconds += 1000 * any(child.status() == "stopped" for child in psutil.Process().children())
            return self.seconds

    monkeypatch.setattr("curiobench.bench.execution.local.time", FakeClock())
    line = "train scripted.py cartpole --fault SIGSTOP --seeds 2 --stack-size 1 --workers 1"
    result = cli(f"{line} --out out --no-report")
    assert result.status == 1 and re.search("Failed: .* seeds 0: the worker stalled", result.err)
    assert load("out").runs.status.tolist() == ["failed", "finished"]
    assert not [child for child in psutil.Process().children() if child.status() == "stopped"]


@pytest.mark.slow
def test_repeated_kills_preserve_results(spawn, wait_until, is_process_alive, curves, stacks):
    Path("slow_a2c.py").write_text(SLOW_A2C)
    Path("sweep.toml").write_text(SWEEP)
    line = "run sweep.toml --workers 2 --stack-size 2 --no-report --out"
    assert spawn(f"{line} whole").wait() == 0

    def read_saved_stacks():
        return {(stack.cell.id, stack.runs[0].seed): stack for stack in stacks()}

    def count_updates():
        return sum(stack.runs[0].steps for stack in stacks()) // 32  # of 750 in all

    Path("throttle").touch()
    rng, finished = random.Random(0), {}
    for _ in range(20):
        target_updates, command = (
            count_updates() + rng.randint(1, 40),
            spawn(f"{line} out", stderr=subprocess.DEVNULL),
        )
        if rng.random() < 0.8:
            wait_until(lambda: count_updates() >= target_updates)  # noqa: B023
            time.sleep(rng.uniform(0, 0.05))
        else:  # during start-up
            time.sleep(rng.uniform(0, 1))
        pids = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
        command.kill()
        assert command.wait() == -signal.SIGKILL
        wait_until(lambda: not any(map(is_process_alive, pids)))  # noqa: B023
        for path in Path("out").glob("cells/*/[!.]*.npz"):
            archives.read_archive(path)
        finished = {
            key: stack for key, stack in read_saved_stacks().items() if stack.runs[0].status == "finished"
        } | finished

    Path("throttle").unlink()
    assert spawn(f"{line} out").wait() == 0
    assert finished and all(read_saved_stacks()[key] == stack for key, stack in finished.items())
    assert [run.status for stack in stacks() for run in stack.runs] == ["finished"] * 12
    assert sum(len(stack.resumed_at) for stack in stacks()) >= 10
    assert_frame_equal(curves("out"), curves("whole"), check_exact=True)
    assert not [*Path("out").rglob("*.partial"), *Path("out").rglob("*.checkpoint.npz")]
