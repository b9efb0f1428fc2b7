"""Default settings that affect the validity of results."""

from pathlib import Path

import msgspec
import pytest
import torch

import curiobench
from curiobench.bench.execution.resource_estimates import should_compile
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job
from curiobench.bench.training.stored_names import StoredNames

ALIASED_CORRIDOR = """
import gymnasium
import numpy as np

class Aliased(gymnasium.Env):
    # Every step looks the same, and only an episode with both actions is rewarded.
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.actions = set()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions.add(int(action))
        return np.zeros(1, np.float32), float(len(self.actions) == 2), len(self.actions) == 2, False, {}

gymnasium.register("Aliased-v0", Aliased, max_episode_steps=400)
"""


@pytest.mark.parametrize("algo", ["reinforce", "a2c", "ppo", "dqn --learning-starts 0"])
def test_policy_that_succeeds_in_training_succeeds_in_evaluation(cli, inline, algo):
    Path("aliased.py").write_text(ALIASED_CORRIDOR)
    name, *flags = algo.split()
    options = "--steps 128 --num-envs 2 --seeds 1 --eval-episodes 3 --no-report --out out"
    assert cli(f"train {name} aliased:Aliased-v0 {options}", *flags).status == 0
    assert curiobench.load("out").runs.final_return.tolist() == [1]


@pytest.mark.parametrize("bonus", ["count", "ride", "noveld", "ngu"])
@pytest.mark.parametrize(("env", "time_limit"), [("DoorKey-16x16", 2560), ("Breakout-v5", 27_000)])
def test_episodic_memory_covers_time_limit(bonus, env, time_limit):
    assert resolve_cell("ppo", env, {"bonus": bonus}).cell.settings["memory_size"] == time_limit
    assert resolve_cell("ppo", env, {"bonus": bonus, "memory_size": 7}).cell.settings["memory_size"] == 7


def test_episodic_memory_is_capped_by_budget_under_huge_time_limit():
    settings = dict(bonus="ngu", env_kwargs="max_episode_steps=1000000000", steps=800_000, num_envs=16)
    assert resolve_cell("a2c", "CartPole-v1", settings).cell.settings["memory_size"] == 50_000


def test_count_remembers_start_of_long_episode():
    spec = resolve_cell("a2c", "Breakout-v5", dict(bonus="count", num_envs=1, frame_size=36))
    counts = Agent(Job(spec, (0,))).stack.rewards.bonus.counts
    black, white = (torch.full((1, 1, 1, 4, 36, 36), value, dtype=torch.uint8) for value in (0, 255))
    counts(white, black, torch.ones(1, 1, 1, dtype=torch.bool))
    for _ in range(10):
        counts(*[black.expand(1, 500, -1, -1, -1, -1)] * 2, torch.zeros(1, 500, 1, dtype=torch.bool))
    assert counts(black, white, torch.zeros(1, 1, 1, dtype=torch.bool)).item() == 2


def test_large_episodic_memory_is_not_compiled():
    long_memory, short_memory = (
        resolve_cell("dqn", "Breakout-v5", dict(bonus="ngu", memory_size=size)) for size in (27_000, 1024)
    )
    assert should_compile(short_memory, "cpu", 1) and not should_compile(long_memory, "cpu", 1)


def test_level_split_is_part_of_tensor_protocol_only():
    protocols = [
        resolve_cell("ppo", "DoorKey-8x8", {"backend": name}).cell.protocol for name in ("tensor", "envpool")
    ]
    assert [protocol.get("level_split") for protocol in protocols] == ["grid", None]


def test_stored_envpool_vizdoom_cell_resolves_to_envpool():
    cell = resolve_cell("ppo", "MyWayHome-v1", {}).cell
    stored_cell = msgspec.structs.replace(
        cell, backend="envpool", protocol={"env_kwargs": "{'force_speed': True}"}
    )
    task = StoredNames(stored_cell, Path("results"), None).find_task().task
    assert (task.backends, task.obs_shape) == (("envpool",), (12, 84, 84))
    assert task.envpool_options == {"use_combined_action": True, "force_speed": True}
