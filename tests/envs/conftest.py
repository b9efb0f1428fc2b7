import copy
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from curiobench.algos.distributions import uniform_action
from curiobench.bench.experiment.cells import configure_task
from curiobench.bench.experiment.task_lookup import find_task
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import Stream, derive_environment_keys, derive_keys


class RandomEnv(gymnasium.Env):
    """Returns random observations, rewards the sum of the action, and terminates at random."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        obs, terminated = self.observation_space.sample(), self.np_random.random() < 0.1
        return obs, float(np.sum(action)), terminated, False, {}


SPACES = {
    "Offset": (Discrete(50, start=-7), Discrete(3, start=-1)),
    "Image": (Box(0, 255, (40, 48, 3), np.uint8), Discrete(4)),
    "Matrix": (Box(-1, 1, (2, 3), np.float64), Box(np.float32([[0, 10]]), np.float32([[1, 14]]))),
    "Nested": (
        Dict(
            a=Discrete(2), b=Tuple([Box(0, 1, (2,)), MultiDiscrete([2, 3], start=[1, 0])]), c=MultiBinary(2)
        ),
        Discrete(2),
    ),
    "ManyActions": (Discrete(2), MultiDiscrete([2, 3], start=[0, 10])),
    "Switches": (Discrete(2), MultiBinary(12)),
    "Words": (Dict(mission=Text(5)), Discrete(2)),
    "NestedActions": (Discrete(2), Tuple([Discrete(2)])),
    "Unbounded": (Discrete(2), Box(-np.inf, np.inf, (1,))),
}
for _name, (_observation_space, _action_space) in SPACES.items():
    _spaces = dict(observation_space=_observation_space, action_space=_action_space)
    gymnasium.register(f"Random{_name}-v0", RandomEnv, kwargs=_spaces)


@pytest.fixture
def make_test_envs():
    """Return a function that builds environments. Its extra keyword arguments are the task's options."""

    def make_test_envs(
        name, backend="envpool", seeds=(0, 1), num_envs=3, threads=1, time_limit=None, **options
    ):
        task = configure_task(find_task(name, backend).task, options)
        task = replace(task, time_limit=time_limit or task.time_limit)
        return make_envs(task, backend, derive_environment_keys(seeds, num_envs, evaluation=False), threads)

    return make_test_envs


@pytest.fixture
def play_randomly():
    """Return a generator function that takes uniformly random actions and yields (obs, action, step)."""

    def play_randomly(envs, steps, seeds=(0, 1)):
        noise = Stream(derive_keys(seeds, "wandering", envs.obs.shape[1]))
        for _ in range(steps):
            obs, action = envs.obs.clone(), uniform_action(envs.spaces, noise.uniform(envs.spaces.noise))
            yield obs, action, envs.step(action)

    return play_randomly
