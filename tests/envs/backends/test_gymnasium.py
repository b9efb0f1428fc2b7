"""Space conversion on the Gymnasium back end. conftest.py registers the `Random*` environments."""

from dataclasses import replace

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.gymnasium import EPISODIC_TIME_LIMIT, describe_task
from curiobench.envs.tasks.registry import TASKS

SEED = int(derive_environment_keys([0], 1, evaluation=False)) % 2**31


def test_discrete_spaces_support_start_offset(make_test_envs):
    envs = make_test_envs("RandomOffset-v0", "gymnasium", seeds=[0])
    assert envs.obs[0, 0].tolist() == torch.eye(50)[Discrete(50, seed=SEED).sample()].tolist()
    assert envs.step(torch.tensor([[0, 1, 2]])).score.tolist() == [[-1, 0, 1]]


def test_images_are_channels_first(make_test_envs):
    image = Box(0, 255, (40, 48, 3), "uint8", seed=SEED).sample()
    envs = make_test_envs("RandomImage-v0", "gymnasium", seeds=[0])
    assert torch.equal(envs.obs[0, 0], torch.from_numpy(image).permute(2, 0, 1))
    assert envs.spaces.frame_stack == 1


def test_nested_observations_match_gymnasium_flatten(make_test_envs):
    space = gymnasium.make("RandomNested-v0").observation_space
    space.seed(SEED)
    obs = make_test_envs("RandomNested-v0", "gymnasium", seeds=[0]).obs[0, 0]
    assert_close(obs, torch.from_numpy(gymnasium.spaces.flatten(space, space.sample())).float())


def test_multi_discrete_actions_are_enumerated_or_continuous(make_test_envs):
    enumerated_envs = make_test_envs("RandomManyActions-v0", "gymnasium", seeds=[0], num_envs=6)
    assert enumerated_envs.step(torch.arange(6)[None]).score.tolist() == [[10, 11, 12, 11, 12, 13]]
    continuous_envs = make_test_envs("RandomSwitches-v0", "gymnasium", seeds=[0])
    action = torch.tensor([-1, -0.01, 1])[None, :, None].repeat(1, 1, 12)
    assert continuous_envs.step(action).score.tolist() == [[0, 0, 12]]


def test_actions_are_scaled_to_bounds(make_test_envs):
    envs = make_test_envs("RandomMatrix-v0", "gymnasium", seeds=[0])
    step = envs.step(torch.tensor([[[-1, -1], [1, 0], [0, 1.0]]]))
    assert_close(step.score, torch.tensor([[0 + 10, 1 + 12, 0.5 + 14]]))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Words", "observation space holds Text"),
        ("NestedActions", "action space is Tuple"),
        ("Unbounded", "finite bounds"),
    ],
)
def test_unsupported_space_error_names_space(name, message):
    with pytest.raises(ValueError, match=message):
        describe_task(f"Random{name}-v0")


def test_every_environment_has_time_limit():
    assert describe_task("RandomOffset-v0").time_limit == EPISODIC_TIME_LIMIT
    assert describe_task("FrozenLake-v1").time_limit == 100


def test_classic_control_resolves_to_builtin_task():
    name = "gymnasium.envs:MountainCar-v0"
    assert describe_task(name) == replace(TASKS["MountainCar-v0"], name=name)
