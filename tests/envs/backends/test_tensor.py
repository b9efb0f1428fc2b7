"""The tensor dynamics against Gymnasium and EnvPool."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch.testing import assert_close

from curiobench.envs.backends.classic_dynamics import DYNAMICS
from curiobench.envs.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

CLASSIC_NAMES = [name for name, task in TASKS.items() if task.family == "classic"]
STATE_BOUNDS = {  # of the sampled states, which cover every boundary, velocity limit and goal
    "CartPole-v1": ([-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
    "Acrobot-v1": ([-math.pi, -math.pi, -12.5, -28], [math.pi, math.pi, 12.5, 28]),
}


def step_dynamics(name, state, action):
    """Return the observation, reward and termination flag that the tensor dynamics give for `state` and `action`."""
    dynamics = DYNAMICS[name.rpartition("-")[0]]
    next_state, reward, terminated = dynamics.step(state.unbind(-1), action)
    return torch.stack(list(dynamics.compute_obs(next_state)), -1), reward, terminated


def decode_state(name, obs):
    """Recover the state from `obs`, converting each (cosine, sine) pair to an angle."""
    angle_count = 2 if "Acrobot" in name else 1 if "Pendulum" in name else 0
    pairs = obs[..., : 2 * angle_count]
    return torch.cat([torch.atan2(pairs[..., 1::2], pairs[..., ::2]), obs[..., 2 * angle_count :]], -1)


@pytest.mark.parametrize("name", STATE_BOUNDS)
def test_step_matches_gymnasium(name):
    env, rng, sample_count = gymnasium.make(name).unwrapped, np.random.default_rng(0), 1500
    states = rng.uniform(*STATE_BOUNDS[name], (sample_count, len(STATE_BOUNDS[name][0])))
    if continuous := TASKS[name].continuous:
        actions = rng.uniform(-1, 1, (sample_count, 1))
    else:
        actions = rng.integers(env.action_space.n, size=sample_count)
    expected = []
    for state, action in zip(states, actions, strict=True):
        env.reset(seed=0)
        env.state = state.copy()
        expected.append(env.step(action * env.action_space.high if continuous else action)[:3])
    obs, reward, terminated = (torch.tensor(np.array(column)) for column in zip(*expected, strict=True))

    actual = step_dynamics(name, torch.tensor(states), torch.tensor(actions))
    assert_close(actual, (obs, reward, terminated), rtol=1e-6, atol=1e-6, check_dtype=False)
    assert terminated.any() == ("Pendulum" not in name)


@pytest.mark.parametrize("name", CLASSIC_NAMES)
def test_step_matches_envpool(make_test_envs, name):
    task, envs = TASKS[name], make_test_envs(name, seeds=[0], num_envs=64)
    generator, history = torch.Generator().manual_seed(0), []
    for _ in range(300):
        # Accelerating in the direction of motion, with varying probability, reaches the boundaries and the goals.
        obs, (follow_noise, action_noise) = envs.obs.clone(), torch.rand(2, 1, 64, generator=generator)
        unit_action = torch.where(
            follow_noise < torch.linspace(0, 1, 64), (obs[..., -1] > 0) * 0.999, action_noise
        )
        action = (
            (2 * unit_action - 1)[..., None]
            if task.continuous
            else (unit_action * envs.spaces.actions).long()
        )
        step = envs.step(action)
        history.append((obs, action, step.next_obs, step.score, step.terminated, step.truncated))
    obs, action, next_obs, score, terminated, truncated = map(torch.cat, zip(*history, strict=True))

    actual, reward, actual_terminated = step_dynamics(name, decode_state(name, obs), action)
    assert_close(reward, score, rtol=1e-5, atol=1e-5)
    assert torch.equal(actual_terminated & ~truncated, terminated)
    assert terminated.any() == ("Pendulum" not in name)
    is_comparable = torch.ones_like(actual_terminated)
    if "Pendulum" in name:  # EnvPool moves the angle with the speed before it is clipped
        is_comparable = next_obs[..., 2].abs() < 8
        assert 0.001 < (actual - next_obs)[~is_comparable].abs().max() < 0.06
    assert_close(
        actual[is_comparable], next_obs[is_comparable], rtol=1e-4, atol=1e-4 if "Acrobot" in name else 1e-5
    )


@pytest.mark.parametrize("name", CLASSIC_NAMES)
def test_simulator_applies_dynamics_and_time_limit(make_test_envs, play_randomly, name):
    time_limit, envs = TASKS[name].time_limit, make_test_envs(name, "tensor")
    assert envs.spaces == make_test_envs(name).spaces
    if "CartPole" in name:  # only a balanced pole reaches the time limit
        gains = torch.tensor([0.1, 0.5, 10, 2])
        steps = [envs.step((envs.obs @ gains > 0).long()) for _ in range(time_limit + 1)]
    else:
        obs, action, steps = zip(*play_randomly(envs, time_limit + 1), strict=True)
        actual, _, _ = step_dynamics(name, decode_state(name, torch.stack(obs)), torch.stack(action))
        assert_close(actual, torch.stack([step.next_obs for step in steps]), rtol=1e-4, atol=1e-4)
    assert all(torch.equal(step.truncated, step.length == time_limit) for step in steps)
    assert steps[time_limit - 1].truncated.any()


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
@pytest.mark.parametrize("name", STATE_BOUNDS)
def test_start_state_distributions_match(make_test_envs, play_randomly, name, backend):
    def sample_start_states(backend):
        envs = make_test_envs(name, backend, num_envs=10, time_limit=1)
        return decode_state(name, torch.cat([obs for obs, _, _ in play_randomly(envs, 50)]).flatten(0, 1))

    actual, expected = sample_start_states("tensor"), sample_start_states(backend)
    assert ks_2samp(actual, expected, method="asymp").pvalue.min() > 1e-3
    state_range = expected.amax(0) - expected.amin(0)
    assert ((actual.amin(0) - expected.amin(0)).abs() <= 0.01 * state_range).all()
    assert ((actual.amax(0) - expected.amax(0)).abs() <= 0.01 * state_range).all()
    varying = actual[:, state_range > 0].T
    assert (varying.corrcoef() - torch.eye(len(varying))).abs().max() < 0.12


def test_reserve_does_not_change_results(make_test_envs, play_randomly):
    reserved, unreserved = (make_test_envs("CartPole-v1", "tensor", time_limit=3) for _ in range(2))
    reserved.simulator.reserve(7)
    assert_close(list(play_randomly(reserved, 12)), list(play_randomly(unreserved, 12)), rtol=0, atol=0)
