"""Measures the cost of each bonus: `tox -e bench -- -s -k bonus_speed`, with `-m slow` for the compiled rows."""

import os
import statistics
import subprocess
import sys
import time

import pytest
import torch

from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.plugins.loader import BONUSES
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job

MINIGRID_ENV, ATARI_ENV = "MiniGrid-KeyCorridorS3R3-v0", "Breakout-v5"
MIN_SPEED_RATIO, ROUND_COUNT, ROUND_SECONDS = 1 / 3, 3, 0.4


class TimedAgent:
    def __init__(self, algo, env, mode, **reward_settings):
        training_spec = resolve_cell(
            algo, env, dict(steps=10**7, learning_starts=0, buffer_size=5000, **reward_settings)
        )
        self.agent = Agent(Job(training_spec, (0,) if env == ATARI_ENV else (0, 1, 2, 3), compile=mode))
        self.stack, self.updates = self.agent.stack, self.agent.iterate_updates()
        while self.stack.compiler.warmup_calls_left or not self.stack.steps:
            next(self.updates)
        self.initial_state_bytes, self.speeds = self.count_state_bytes(), []

    def count_state_bytes(self):
        self.stack.episode_statistics.flush_deferred_steps()
        return sum(tensor.nbytes for tensor in self.stack.checkpoint_registry.collect_tensors().values())

    def measure_speed(self):
        start_time, steps = time.perf_counter(), self.stack.steps
        while time.perf_counter() - start_time < ROUND_SECONDS:
            next(self.updates)
        self.stack.episode_statistics.flush_deferred_steps()
        self.speeds.append(
            (self.stack.steps - steps) * len(self.stack.seeds) / (time.perf_counter() - start_time)
        )


@pytest.mark.parametrize(
    ("algo", "env", "mode"),
    [
        *((algo, env, "off") for env in (MINIGRID_ENV, ATARI_ENV) for algo in ("ppo", "a2c", "dqn")),
        pytest.param("ppo", MINIGRID_ENV, "on", marks=pytest.mark.slow),
    ],
)
def test_bonus_speed_is_at_least_third_of_baseline(algo, env, mode):
    """Runs on one core, alternating with the learner without a bonus so that timing noise cancels."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    baseline, speed_ratios = TimedAgent(algo, env, mode), {}
    for name in [name for name in BONUSES if name != "shuffled"]:
        with_bonus = TimedAgent(algo, env, mode, bonus=name)
        for _ in range(ROUND_COUNT):
            baseline.measure_speed()
            with_bonus.measure_speed()
        speed_ratios[name] = statistics.median(with_bonus.speeds) / statistics.median(
            baseline.speeds[-ROUND_COUNT:]
        )
        assert with_bonus.count_state_bytes() == with_bonus.initial_state_bytes
    summary = ", ".join(f"{name} {ratio:.2f}" for name, ratio in speed_ratios.items())
    print(f"\n{algo} on {env}, compile {mode}: {statistics.median(baseline.speeds):,.0f} steps/s; {summary}")
    assert min(speed_ratios.values()) >= MIN_SPEED_RATIO


@pytest.mark.slow
def test_count_bonus_end_to_end_speed(tmp_path):
    """Times the command with default flags, including start-up, evaluation and the report."""
    for index, (cache, steps) in enumerate([("first", 400_000), ("first", 400_000), ("second", 2_000_000)]):
        arguments = (
            f"train ppo {MINIGRID_ENV} --bonus count --seeds 8 --steps {steps} --out {tmp_path / str(index)}"
        )
        caches = dict.fromkeys(["CURIOBENCH_CACHE", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path / cache))
        cache_state, start_time = "warm" if (tmp_path / cache).exists() else "cold", time.perf_counter()
        command = [sys.executable, "-m", "curiobench", *arguments.split()]
        subprocess.run(command, check=True, env=os.environ | caches, capture_output=True)
        seconds = time.perf_counter() - start_time
        print(
            f"\n{steps:,} steps a seed, {cache_state} cache: {seconds:.0f} s, {8 * steps / seconds:,.0f} steps/s"
        )
