"""End-to-end tests of tasks that are not in the built-in registry."""

from pathlib import Path

import numpy as np
import pytest

import curiobench
from curiobench.bench.training.policies import rescore_policies
from curiobench.envs.tasks import withdrawn

COIN_ENV_SOURCE = """
import gymnasium
import numpy as np


class Coin(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(coin=gymnasium.spaces.Discrete(2), other=gymnasium.spaces.MultiBinary(2))
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def __init__(self, scale=1.0):
        self.scale = scale

    def sample_observation(self):
        self.coin = int(self.np_random.integers(2))
        return {"coin": self.coin, "other": [0, 1]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.correct_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        is_correct = action[0] == self.coin
        self.correct_count += is_correct
        info = {"is_success": True} if self.correct_count == 5 else {}
        return self.sample_observation(), self.scale * is_correct, False, False, info


gymnasium.register("Coin-v0", Coin, max_episode_steps=5, reward_threshold=5)
"""


@pytest.fixture(autouse=True)
def coin_env_file():
    Path("coin.py").write_text(COIN_ENV_SOURCE)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "reinforce", "dqn"])
def test_training_is_invariant_to_reward_scale(cli, inline, algo):
    reward_scales = [2.0**30, 2.0**-30]
    greedy_flag = "--eval-epsilon 0" if algo == "dqn" else "--greedy"
    for reward_scale in reward_scales:
        command = f"train {algo} coin:Coin-v0 --env-kwargs scale={reward_scale} --bonus count {greedy_flag}"
        assert cli(f"{command} --seeds 1 --steps 4096 --out {reward_scale} --no-report").status == 0
    results = [curiobench.load(str(reward_scale)) for reward_scale in reward_scales]
    assert [
        result.runs.final_return[0] / reward_scale
        for result, reward_scale in zip(results, reward_scales, strict=True)
    ] == [5, 5]
    entropies = [
        result.curves["td_loss" if algo == "dqn" else "entropy"].dropna().tolist() for result in results
    ]
    assert entropies[0] == entropies[1]
    assert len(set(curiobench.load(*map(str, reward_scales)).runs.task)) == 2


def test_random_arm_is_baseline_of_normalised_return(cli, inline):
    for algo in ("ppo", "random"):
        assert cli(f"train {algo} coin:Coin-v0 --seeds 2 --steps 2048 --out {algo} --no-report").status == 0
    assert curiobench.load("ppo").runs.normalised_return.isna().all()
    runs = curiobench.load("ppo", "random").runs
    random_return = runs.final_return[runs.algo == "random"].mean()
    np.testing.assert_allclose(
        runs.normalised_return, (runs.final_return - random_return) / (5 - random_return)
    )
    assert (runs.steps_to_first_success < 2048).all()


def test_loaded_policy_uses_native_spaces(cli, inline):
    cli("train ppo coin:Coin-v0 --env-kwargs scale=2 --greedy --seeds 2 --steps 4096 --out out --no-report")
    with pytest.raises(curiobench.InputError, match="code"):
        curiobench.load_policy("out")
    policy = curiobench.load_policy("out", 1, code=".")
    assert [policy({"coin": side, "other": [0, 1]})[0] for side in (0, 1)] == [0, 1]
    with pytest.raises(curiobench.InputError, match="not one observation"):
        policy({"coin": 0})


def test_list_shows_and_filters_families(cli):
    assert "MuJoCo" in cli("list").out and "Hopper-v4" not in cli("list").out
    assert "Hopper-v4" in cli("list mujoco").out and "CartPole" not in cli("list mujoco").out
    assert "Go9x9" not in cli("list go").out
    assert cli("list nothing-like-it").status == 2


def test_list_omits_tasks_that_train_refuses(cli):
    jumanji_ids, gymnasium_ids = (cli(f"list {family}").out.split() for family in ("jumanji", "gymnasium"))
    assert "Snake-v1" in jumanji_ids and not {"Sudoku-v0", "Jumanji/Tetris-v0"} & set(jumanji_ids)
    assert "Taxi-v4" in gymnasium_ids and not {"Hopper-v2", "GymV26Environment-v0"} & set(gymnasium_ids)
    result = cli("list sudoku")
    assert result.status == 2 and "cannot start" in result.err


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Jumanji/Sudoku-very-easy-v0", "cannot start"),
        ("roundabout", "ignores its seed"),
        ("myoLegWalk-v0", "different rewards"),
        ("Hopper-v2", "moved to the gymnasium-robotics"),
    ],
)
def test_train_refuses_nonconforming_task_with_reason(cli, name, reason):
    result = cli(f"train ppo {name} --dry-run")
    assert result.status == 2 and reason in result.err and len(result.err.splitlines()) == 1


def test_result_on_withdrawn_task_loads_and_evaluates(cli, inline, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(withdrawn, "read_faults", dict)
        options = "--seeds 1 --steps 256 --eval-episodes 2 --out out --no-report"
        assert cli(f"train a2c Tetris-v0 {options}").status == 0
    assert "is withdrawn" in cli("train a2c Tetris-v0 --dry-run").err
    (recorded_return,) = curiobench.load("out").runs.final_return
    assert [row[-1] for row in rescore_policies(Path("out"), None, None)] == [recorded_return]


@pytest.mark.slow
@pytest.mark.parametrize(
    "env",
    [
        *("Ant-v4", "CheetahRun-v1", "PointMaze_UMaze-v3", "MetaWorld/Reach-v3", "myoFingerReachFixed-v0"),
        *("PandaPickCube-v1", "BipedalWalker-v3", "Taxi-v3", "CoinrunEasy-v0", "Parking-v0"),
        *("Snake-v1", "Play2048-v1", "gfootball/academy_empty_goal_close-v1"),
    ],
)
def test_each_family_trains_with_bonus(cli, env):
    options = "--seeds 1 --steps 256 --num-envs 2 --eval-episodes 1 --no-report"
    result = cli(f"train ppo {env} --bonus rnd --out out {options}")
    if "Qt 5" in result.err:
        pytest.skip("Procgen needs the system's Qt 5")
    assert result.status == 0, result.err
    assert (curiobench.load("out").curves.raw_bonus > 0).any()


def test_env_kwargs_preserve_python_literals(cli, inline):
    Path("coin.py").write_text(
        COIN_ENV_SOURCE.replace("scale=1.0)", "scale=1.0, goal=None)").replace(
            "= scale", "= scale * (goal == (1, 2))"
        )
    )
    kwargs = "--env-kwargs goal=(1,2) --env-kwargs scale=100"
    cli(f"train random coin:Coin-v0 {kwargs} --seeds 1 --steps 64 --out out --no-report")
    assert curiobench.load("out").runs.final_return[0] > 100


def test_toy_text_accepts_tuple_observation_and_rejects_video(cli, inline):
    cli("train a2c Blackjack-v1 --seeds 1 --steps 256 --out out --no-report")
    assert curiobench.load_policy("out")((20, 5, 0)) in (0, 1)
    assert "cannot be recorded" in cli("play out").err
