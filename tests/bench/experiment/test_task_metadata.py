"""Arguments, thresholds, time limits and successes of tasks that are described from their simulator."""

from pathlib import Path
from typing import Literal

import pytest

from curiobench import load
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.expansion import expand_experiment, read_experiment
from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.input_errors import InputError
from curiobench.envs.tasks import gymnasium as gymnasium_tasks
from curiobench.envs.tasks.env_kwargs import check_kwargs, get_parameters
from curiobench.envs.tasks.task import EnvError

ENV = """
import gymnasium

class Counter(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=None, first_length=None, key="success"):
        self.lengths, self.key = [first_length or length, length], key

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, 1.0, False, self.step_count == self.lengths[action], {self.key: self.step_count == 3}

gymnasium.register("Counter-v0", Counter)
"""
TRAIN = (
    "train random counter:Counter-v0 --num-envs 1 --seeds 1 --eval-episodes 1 --steps 8 --out out --no-report"
)


@pytest.fixture
def counter_env(inline, monkeypatch):
    Path("counter.py").write_text(ENV)
    monkeypatch.setattr(gymnasium_tasks, "DEFAULT_TIME_LIMIT", 20)
    monkeypatch.setattr(gymnasium_tasks, "EPISODIC_TIME_LIMIT", 50)


@pytest.mark.parametrize(("key", "expected"), [("success", 3), ("is_success", 3), ("other", None)])
def test_success_is_read_from_either_key(cli, counter_env, stacks, key, expected):
    cli(f"{TRAIN} --env-kwargs length=5,key={key}")
    assert stacks()[0].runs[0].steps_to_first_success == expected


@pytest.mark.parametrize(
    ("kwargs", "expected_return", "is_truncated"),
    [("length=30", 30, False), ("length=null", 20, True), ("max_episode_steps=20", 20, False)],
)
def test_imposed_truncation_is_reported(cli, counter_env, kwargs, expected_return, is_truncated):
    for _ in range(2):  # the second command trains nothing, and rewrites the manifest
        result = cli(f"{TRAIN} --env-kwargs {kwargs}")
        (cell_result,) = load("out").cell_results
        assert cell_result.runs[0].final_return == expected_return
        assert ("truncated episodes at 20 steps" in result.err) == is_truncated
        assert ("truncated episodes at 20 steps" in "".join(cell_result.cell.notes)) == is_truncated


def test_truncation_during_training_only_is_reported(cli, counter_env, monkeypatch):
    monkeypatch.setattr(
        "curiobench.bench.training.loop.Training._record_truncation", lambda _, steps: (None for _ in steps)
    )
    assert "truncated episodes" not in cli(TRAIN).err
    assert "truncated episodes" in cli(f"{TRAIN} --steps 25").err


def test_unregistered_limit_of_12000_steps_is_not_shortened():
    Path("counter.py").write_text(ENV)
    assert find_task("counter:Counter-v0", None, kwargs={"length": 12_000}).task.time_limit > 12_000


def test_envpool_task_without_a_limit_is_marked():
    assert find_task("CliffWalking-v1", "envpool").task.time_limit_imposed
    limited_task = find_task("CliffWalking-v1", "envpool", kwargs={"max_episode_steps": 10_000}).task
    assert not limited_task.time_limit_imposed


@pytest.mark.parametrize(
    ("env", "backend", "kwargs", "message"),
    [
        (
            "FrozenLake-v1",
            None,
            "is_slippery=no",
            "is_slippery of FrozenLake-v1 must be true or false, got 'no'",
        ),
        ("CartPole-v1", None, "sutton_barto_reward=off", "must be true or false"),
        ("Pendulum-v1", None, "g=true", "must be a number"),
        ("CartPole-v1", None, "max_episode_steps=-5", "must be an integer from 1"),
        ("Taxi-v3", "envpool", "max_episode_steps=0", "must be an integer from 1"),
        ("Taxi-v3", "envpool", "max_episode_steps=2.5", "must be an integer from 1"),
        ("Ant-v4", "envpool", "terminate_when_unhealthy=no", "must be true or false"),
        ("Ant-v4", "envpool", "frame_skip=1.5", "must be an integer"),
    ],
)
def test_wrong_argument_type_is_rejected(env, backend, kwargs, message):
    with pytest.raises(InputError, match=message):
        resolve_cell("random", env, {"backend": backend, "env_kwargs": kwargs})


def test_stored_arguments_are_not_validated():
    assert find_task("FrozenLake-v1", None, kwargs={"is_slippery": "no"}, validate_kwargs=False).error is None


class BaseEnv:
    def __init__(self, wind=False, reward=1, goal=(1, 2), size: "int | None" = None, scale: int = 0.5): ...


class DerivedEnv(BaseEnv):
    def __init__(self, mode: Literal["easy", "hard"] = "easy", extra=None, **kwargs): ...


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("wind", 0, None),
        ("reward", 0.5, "1,5"),
        ("goal", [3, 4], [3, "x"]),
        ("size", 3, 2.5),
        ("scale", 0.1, False),
        ("mode", "hard", "Hard"),
    ],
)
def test_types_come_from_annotations_defaults_and_base_classes(name, valid, invalid):
    parameters = get_parameters(DerivedEnv)
    check_kwargs("Env-v0", {name: valid, "extra": "anything"}, parameters)
    with pytest.raises(EnvError, match=f"{name} of Env-v0 must be"):
        check_kwargs("Env-v0", {name: invalid}, parameters)


@pytest.mark.parametrize(
    ("env", "backend", "kwargs", "expected"),
    [
        ("CartPole-v1", None, "max_episode_steps=100", None),
        ("CartPole-v1", None, "max_episode_steps=500,sutton_barto_reward=false", 475),
        ("FrozenLake-v1", "gymnasium", "map_name=8x8", None),
        ("FrozenLake-v1", "gymnasium", "map_name=4x4", 0.7),
        ("FrozenLake-v1", "envpool", "max_episode_steps=10", None),
        ("FrozenLake-v1", "envpool", "max_episode_steps=100", 0.7),
    ],
)
def test_threshold_holds_only_for_the_registered_configuration(env, backend, kwargs, expected):
    scores = resolve_cell("random", env, {"backend": backend, "env_kwargs": kwargs}).cell.scores
    assert scores.threshold == scores.reference == expected


def test_threshold_per_task():
    table = {
        "envs": ["CartPole-v1", "Acrobot-v1"],
        "threshold": {"CartPole-v1": 100},
        "arm": [{"algo": "a2c"}],
    }

    def get_thresholds(flags):
        return [item.entry.cell.scores.threshold for item in expand_experiment("x", table, flags).items]

    assert get_thresholds({}) == [100, -100]
    assert get_thresholds({"threshold": 5}) == [5, 5]
    with pytest.raises(InputError, match="unknown task in threshold 'CartPol': did you mean 'CartPole-v1'"):
        expand_experiment("x", table | {"threshold": {"CartPol": 100}}, {})


@pytest.mark.parametrize("depth", [60, 400, 20_000])
@pytest.mark.parametrize("kind", ["array", "inline table", "dotted key", "header"])
def test_deeply_nested_toml_is_rejected(kind, depth):
    line = {
        "array": f"hidden = {'[' * depth}{']' * depth}",
        "inline table": f"env_kwargs = {'{a=' * depth}1{'}' * depth}",
        "dotted key": f"env_kwargs{'.a' * depth} = 1",
        "header": f"[search{'.a' * depth}]",
    }[kind]
    Path("deep.toml").write_text(f'envs = ["CartPole-v1"]\n{line}\n[[arm]]\nalgo = "a2c"')
    with pytest.raises(InputError, match="nested more than 32 levels deep"):
        read_experiment("deep.toml", {})


@pytest.mark.parametrize("depth", [60, 900, 20_000])
def test_deeply_nested_settings_are_rejected(depth):
    value = []
    for _ in range(depth):
        value = [value]
    for flags in ({"hidden": value}, {"seeds": value}, {"env_kwargs": f"a={'[' * depth}{']' * depth}"}):
        with pytest.raises(InputError, match="nested more than 32 levels deep"):
            expand_experiment("x", {"envs": "CartPole-v1", "arm": [{"algo": "a2c"}]}, flags)
