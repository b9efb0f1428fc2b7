"""User-written environments. Each gives correct results, or a one-line error that names the cause."""

import decimal
import gc
import random

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete

from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.gymnasium import describe_task
from curiobench.envs.tasks.task import EnvError


class CounterEnv(gymnasium.Env):
    """Observes its step count, rewards 1 and terminates after three steps.

    Each of `overrides` is a function that replaces the entry of that name in `callbacks`.
    """

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)
    close_count = 0

    def __init__(self, space=None, **overrides):
        self.observation_space, self.buffer = space or self.observation_space, np.zeros(1, np.float32)
        self.callbacks = dict(
            obs=lambda env: np.float32([env.step_count]),
            reward=lambda _: 1.0,
            done=lambda env: env.step_count == 3,
        )
        self.callbacks |= (
            dict(info=lambda _: {}, step=tuple, reset=tuple, init=lambda _: None, start=lambda *_: None)
            | overrides
        )
        self.init_result = self.callbacks["init"](self)

    def reset(self, seed=None):  # takes no `options`, and does not forward the seed
        self.step_count, self.start_result = 0, self.callbacks["start"](seed)
        return self.callbacks["reset"]((self.callbacks["obs"](self), {}))

    def step(self, action):
        self.step_count += 1
        obs, reward, done, info = (self.callbacks[name](self) for name in ("obs", "reward", "done", "info"))
        return self.callbacks["step"]((obs, reward, done, False, info))

    def close(self):
        CounterEnv.close_count += 1


def write_obs_in_place(env):
    env.buffer[0] = env.step_count
    return env.buffer


@pytest.fixture
def register_env():
    """Return a function that registers `entry_point`, or a `CounterEnv` with `overrides`, and returns its id."""

    def register_env(entry_point=None, time_limit=None, **overrides):
        gymnasium.register(
            "User-v0", entry_point or (lambda: CounterEnv(**overrides)), max_episode_steps=time_limit
        )
        return "User-v0"

    yield register_env
    del gymnasium.registry["User-v0"]


def collect_steps(name, seeds=(0,), steps=7):
    envs = make_envs(describe_task(name), "gymnasium", derive_environment_keys(seeds, 2, evaluation=False))
    return [envs.step(torch.zeros(len(seeds), 2).long()) for _ in range(steps)]


@pytest.mark.parametrize(
    "overrides",
    [
        dict(obs=write_obs_in_place),
        dict(obs=lambda env: [env.step_count]),
        dict(obs=lambda env: env.step_count),
        dict(obs=lambda env: np.array([[env.step_count]], np.float64)),
        dict(obs=lambda env: torch.tensor([env.step_count + 0.0], requires_grad=True)),
        dict(space=Box(0, 1, (1,), np.int8)),  # outside its bounds, and of another type
        dict(reward=lambda _: np.array([1])),
        dict(reward=lambda _: torch.tensor(1.0)),
        dict(reward=lambda _: True),
        dict(reward=lambda _: decimal.Decimal(1), done=lambda env: env.step_count == 3 or None),
        dict(obs=lambda env: np.array([env.step_count], object)),
        dict(done=lambda env: np.array([env.step_count == 3])),
        dict(done=lambda env: int(env.step_count == 3)),
        dict(
            info=lambda env: {
                "winner": None if env.step_count % 2 else 1,
                "final_obs": "custom",
                "path": [0] * env.step_count,
            }
        ),
        dict(step=list),
    ],
)
def test_loose_types_and_reused_arrays_are_converted(register_env, overrides):
    steps = collect_steps(register_env(**overrides))
    assert [float(step.next_obs[0, 1]) for step in steps] == [1, 2, 3, 1, 2, 3, 1]
    assert [float(step.obs[0, 1]) for step in steps] == [1, 2, 0, 1, 2, 0, 1]
    assert [float(step.episode_return[0, 1]) for step in steps if step.terminated.all()] == [3, 3]


@pytest.mark.parametrize(
    "overrides",
    [
        dict(reward=lambda _: np.random.random()),  # noqa: NPY002
        dict(reward=lambda _: random.random()),
        dict(reward=lambda _: torch.rand(())),
        dict(reward=lambda env: env.np_random.random()),
        dict(reward=lambda env: env.observation_space.sample()),
        dict(init=lambda _: np.random.default_rng(), reward=lambda env: env.init_result.random()),
        dict(init=lambda _: np.random.seed(0), reward=lambda _: np.random.random()),  # noqa: NPY002
        dict(start=np.random.default_rng, reward=lambda env: env.start_result.random()),
        dict(
            start=lambda seed: random.seed(seed) or random.random(),
            reward=lambda env: env.start_result + env.step_count,
        ),
    ],
)
def test_env_rngs_are_deterministic_for_any_stack_size(register_env, overrides):
    name, initial_rng_states = register_env(**overrides), (random.getstate(), torch.get_rng_state().tolist())
    stacked_scores, single_seed_scores = (
        torch.stack([step.score[-1] for step in collect_steps(name, seeds)]) for seeds in [(0, 1), (1,)]
    )
    assert (
        torch.equal(stacked_scores, single_seed_scores)
        and stacked_scores.unique().numel() == stacked_scores.numel()
    )
    assert (
        initial_rng_states == (random.getstate(), torch.get_rng_state().tolist())
        and not describe_task(name).notes
    )


def test_env_that_seeds_global_rng_gets_that_sequence(register_env):
    steps = collect_steps(
        register_env(start=lambda _: random.seed(7), reward=lambda _: random.random()), steps=3
    )
    expected = random.Random(7)
    assert [step.score[0].tolist() for step in steps] == [
        pytest.approx([expected.random()] * 2) for _ in steps
    ]


def test_rng_first_used_after_validation_is_deterministic(register_env):
    name = register_env(done=lambda _: False, reward=lambda env: env.step_count > 110 and random.random())
    first_scores, second_scores = (
        torch.stack([step.score for step in collect_steps(name, steps=120)[110:]]) for _ in range(2)
    )
    assert torch.equal(first_scores, second_scores) and first_scores.unique().numel() == first_scores.numel()


def test_nondeterministic_env_gets_note(register_env):
    name = register_env(reward=lambda _: random.SystemRandom().random())
    assert "does not repeat" in describe_task(name).notes[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(obs=lambda env: np.float32([np.nan])), "observation that is NaN"),
        (dict(obs=lambda env: np.float32([1, 2, 3])), r"shape \(3,\), but its space has shape \(1,\)"),
        (dict(obs=lambda env: None), "of type NoneType, not numbers"),
        (dict(obs=lambda env: {"x": 1}), "of type dict, not numbers"),
        (
            dict(space=Discrete(2), obs=lambda env: 5),
            r"observation 5, which is not in its space, Discrete\(2\)",
        ),
        (dict(space=Discrete(2), obs=lambda env: -1), "observation -1, which is not in its space"),
        (
            dict(space=Box(0, 255, (40, 40, 3), np.uint8), obs=lambda _: np.full((40, 40, 3), 0.5)),
            "from 0 to 255",
        ),
        (
            dict(space=Box(0, 255, (40, 40, 3), np.uint8), obs=lambda _: np.zeros((3, 40, 40), np.uint8)),
            "has shape",
        ),
        (dict(reward=lambda _: np.nan), "reward of nan"),
        (dict(reward=lambda _: None), "reward must be one number"),
        (dict(reward=lambda _: np.ones(2)), r"reward must be one number, but it is an array of shape \(2,\)"),
        (dict(step=lambda values: values[:4]), "step must return five values"),
        (dict(step=lambda values: None), "step must return five values"),
        (dict(reset=lambda values: values[0]), "reset must return two values"),
        (
            dict(entry_point=lambda: type("Old", (CounterEnv,), {"reset": lambda self: 0})()),
            "reset must take a seed",
        ),
        (
            dict(entry_point=lambda: wrappers.NormalizeReward(CounterEnv())),
            "remove its NormalizeReward wrapper",
        ),
        (
            dict(entry_point=lambda: wrappers.NormalizeObservation(CounterEnv())),
            "remove its NormalizeObservation wrapper",
        ),
    ],
)
def test_contract_violation_raises_one_line_error(register_env, overrides, message):
    with pytest.raises(EnvError, match=f"^the environment User-v0 cannot be used: [^\n]*{message}[^\n]*$"):
        describe_task(register_env(**overrides))


@pytest.mark.parametrize("field_name", ["obs", "reward"])
def test_violation_after_validation_raises_env_error(register_env, field_name):
    name = register_env(
        done=lambda _: False, **{field_name: lambda env: np.float32([np.inf if env.step_count == 150 else 0])}
    )
    assert describe_task(name)
    with pytest.raises(EnvError, match="the environment User-v0"):
        collect_steps(name, steps=150)


@pytest.mark.parametrize(("outer_limit", "time_limit"), [(None, 20_000), (2, 2)])
def test_nested_make_keeps_wrappers_and_time_limit(register_env, outer_limit, time_limit):
    def make_wrapped_env():
        return wrappers.TransformReward(
            gymnasium.make("CartPole-v1", max_episode_steps=20_000), lambda r: 2 * r
        )

    name = register_env(make_wrapped_env, outer_limit)
    assert describe_task(name).time_limit == time_limit and (collect_steps(name)[0].score == 2).all()


def test_every_environment_is_closed(register_env):
    name = register_env(init=lambda _: created_envs.append(1))
    gc.collect()
    created_envs, initial_close_count = [], CounterEnv.close_count
    collect_steps(name)
    gc.collect()
    assert CounterEnv.close_count - initial_close_count == len(created_envs) > 0
