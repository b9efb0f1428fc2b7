"""Notebook use: classes defined in notebook cells, policies loaded as functions, and inline reports."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import envpool
import gymnasium
import nbclient
import nbformat
import numpy as np
import optree
import pytest
import torch

import curiobench
from curiobench.algos.memory import get_memory
from curiobench.bench.training import policies
from curiobench.bench.training.evaluation import FINAL_POSITION, make_evaluation_envs

NOTEBOOK_CELL = """
import sys

import torch

import curiobench
from helper import weight

SIZE = 1


class CustomBonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()

    def forward(self, obs, action, next_obs):
        return torch.full(obs.shape[:1], SIZE * weight())


for SIZE in map(int, sys.argv[1:]):
    directory = curiobench.train("a2c", "cartpole", bonus=CustomBonus, seeds=1, steps=256, report=False).folder
    results = curiobench.load(directory)
    # The directory also contains the results of the earlier class.
    print(results.runs.cell.iloc[-1], results.curves.raw_bonus.iloc[-1])
"""


@pytest.mark.integration
def test_example_notebook_runs():
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/tour.ipynb", 4)
    nbclient.execute(notebook)
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("Counts beat No bonus" in data.get("text/html", "") for data in outputs)
    assert any("image/png" in data for data in outputs)
    assert set(curiobench.load("results/tour").runs.status) == {"finished"}
    assert b"/Type3" not in Path("learning-curves.pdf").read_bytes()


@pytest.mark.slow
def test_class_identity_depends_on_its_dependencies():
    def run_cell(weight, *sizes):
        Path("helper.py").write_text(f"def weight():\n    return {weight}")
        process = subprocess.run(
            [sys.executable, "-Bc", NOTEBOOK_CELL, *sizes], capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return [line.split() for line in process.stdout.splitlines()]

    (first_id, first_bonus), (second_id, second_bonus) = run_cell(1.0, "1", "2")
    assert (first_bonus, second_bonus) == ("1.0", "2.0") and first_id != second_id
    assert run_cell(1.0, "2") == [[second_id, second_bonus]]
    assert run_cell(5.0, "2")[0][1] == "10.0"


def test_same_named_objects_keep_code_and_registration(inline):
    class Walk(gymnasium.Env):
        observation_space = gymnasium.spaces.Discrete(2)

        def __init__(self, start=0):
            self.action_space = gymnasium.spaces.Discrete(2, start=start)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, 1.0, False, False, {}

    class ConstantBonus(torch.nn.Module):
        def __init__(self, config, spaces, level):
            super().__init__()
            self.level = level

        def forward(self, obs, action, next_obs):
            return torch.full(obs.shape[:1], self.level)

    gymnasium.register("Walk-v0", Walk, max_episode_steps=7)
    bonus = partial(ConstantBonus, level=2.0)
    results_directory = curiobench.train("a2c", Walk, bonus=bonus, seeds=1, steps=256, report=False).folder
    curiobench.train("a2c", partial(Walk, start=10), dry_run=True)
    time_limit = gymnasium.registry.pop("Walk-v0").max_episode_steps
    assert time_limit == curiobench.load(results_directory).runs.final_return[0] == 7
    assert curiobench.load(results_directory).curves.raw_bonus[0] == 2
    assert curiobench.load_policy(results_directory, code="results/code")(0) in (0, 1)


def test_bonus_instance_is_rejected():
    with pytest.raises(curiobench.InputError, match="not an instance"):
        curiobench.train("a2c", "cartpole", bonus=torch.nn.Identity())


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "Pendulum-v1", {"backend": "tensor", "recurrent": True, "steps": 1024}),
        ("a2c", "MiniGrid-DoorKey-5x5-v0", {"greedy": True, "steps": 1024}),
        ("reinforce", "Pong-v5", {"greedy": True, "steps": 32, "num_envs": 2, "rollout_steps": 16}),
        ("ppo", "CheetahRun-v1", {"steps": 1024, "env_kwargs": "max_episode_steps=40"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_loaded_policy_matches_evaluation(inline, algo, env, settings):
    """The loaded policy acts in a separate EnvPool pool with the seed of the evaluation pool."""
    curiobench.train(algo, env, seeds=1, eval_episodes=1, out="out", report=False, **settings)
    policy, ((entry, _),) = curiobench.load_policy("out"), policies.list_finished_entries(Path("out"))
    training_spec = policies.switch_to_envpool(policies.load_training_spec(Path("out"), entry.cell, None))
    with policies.restore_agent(Path("out"), training_spec, [0]) as (job, agent):
        envs, noise = make_evaluation_envs(job, [(FINAL_POSITION, 0)], range(1))
    pool = envpool.make_gymnasium(env, seed=envs.simulator.pool.config["env_seed"], **policy.envpool_options)
    raw_obs, memory = pool.reset()[0], get_memory(agent.policy)
    state = memory and memory.blank(1)
    for _ in range(30):
        with torch.no_grad():
            state = memory.step(envs.obs, state) if memory else envs.obs
            expected = agent.policy(state, noise.uniform(1, envs.spaces.noise))
        action = policy(optree.tree_map(lambda x: x[0], raw_obs))
        np.testing.assert_allclose(action, envs.simulator.adapter.convert_actions(expected)[0], atol=1e-5)
        raw_obs = pool.step(np.array([action]))[0]
        envs.step(expected)


def test_load_policy_selects_arm_and_seed(cli, inline):
    for algo in ("a2c", "random"):
        cli(f"train {algo} DeepSea-4 --seeds 1 --steps 256 --out out --no-report")
    with pytest.raises(curiobench.InputError, match=re.escape("'a2c' on DeepSea-4; 'random' on")):
        curiobench.load_policy("out")
    with pytest.raises(curiobench.InputError, match="no finished seed 3"):
        curiobench.load_policy("out", 3, arm="a2c")
    assert curiobench.load_policy("out", arm="a2c", env="deepsea-4")(np.eye(4)) in (0, 1)


def test_dir_lists_public_api():
    assert {"train", "load_policy"} <= set(dir(curiobench))
    assert all(getattr(curiobench, name) for name in dir(curiobench))
