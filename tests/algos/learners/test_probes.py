"""Learners on minimal environments with known values. `ProbeSimulator` is in conftest.py."""

import pytest
import torch
from torch.testing import assert_close

UPDATE_COUNT = 200
SETTINGS = dict(
    num_envs=8, hidden=(), standardize_obs=False, reward_scale=1.0, learning_rate=0.05, final_rate=0.0,
    gamma=0.5, gae_lambda=0.9, entropy_weight=0.0, epochs=1, baseline="value", greedy=True, log_std=-1.0,
    batch_size=32, buffer_size=1000, final_epsilon=1.0, eval_epsilon=0.0,
)  # fmt: skip
parametrize_learners = pytest.mark.parametrize("algo", ["a2c", "ppo", "reinforce", "dqn"])


@pytest.fixture
def train_policy(make_probe_agent):
    def train_policy(algo, reward_function, length=1, **settings):
        """Train `algo`, and return its policy and the observation at each step of an episode."""
        budget = UPDATE_COUNT * (8 if algo == "dqn" else 32)
        agent = make_probe_agent(algo, reward_function, length, steps=budget, **SETTINGS | settings).train(
            UPDATE_COUNT
        )
        return agent.policy, torch.eye(length + 1)[:-1].expand(2, -1, -1)

    return train_policy


def assert_values(policy, obs, expected):
    actual = policy.compute_q(obs).amax(-1) if hasattr(policy, "compute_q") else policy.value(obs)
    assert_close(actual, torch.tensor(expected).float().expand(2, -1), rtol=0, atol=0.05)


@parametrize_learners
@pytest.mark.parametrize(("end", "value"), [("terminated", 1), ("life_lost", 1), ("truncated", 2)])
def test_only_truncation_bootstraps(train_policy, algo, end, value):
    assert_values(*train_policy(algo, lambda *_: 1, end=end), [value])


@parametrize_learners
def test_delayed_reward_is_discounted(train_policy, algo):
    assert_values(*train_policy(algo, lambda step, _: step == 2, length=3), [0.25, 0.5, 1])


@parametrize_learners
def test_truncation_within_rollout_bootstraps(train_policy, algo):
    assert_values(*train_policy(algo, lambda step, _: 3 * step, length=2, end="truncated"), [2, 4])


@pytest.mark.parametrize(
    ("algo", "baseline"), [("a2c", "value"), ("ppo", "value"), ("reinforce", "mean"), ("dqn", "value")]
)
def test_action_depends_on_observation(train_policy, algo, baseline):
    policy, obs = train_policy(algo, lambda step, action: action == 2 - step, 3, actions=3, baseline=baseline)
    assert policy(obs, torch.full((2, 3, 1), 0.5)).tolist() == [[2, 1, 0]] * 2


@pytest.mark.parametrize("algo", ["a2c", "ppo", "reinforce"])
def test_continuous_action_converges_to_optimum(train_policy, algo):
    policy, obs = train_policy(
        algo, lambda _, action: -(action[..., 0] - 0.4).square(), actions=1, continuous=True
    )
    assert_close(policy(obs, torch.full((2, 1, 1), 0.5)), torch.full((2, 1, 1), 0.4), rtol=0, atol=0.05)


def test_dqn_learns_optimal_values_from_random_actions(train_policy):
    policy, obs = train_policy("dqn", lambda _, action: action, length=2, n_step=1)
    assert_close(policy.compute_q(obs), torch.tensor([[0.5, 1.5], [0, 1]]).expand(2, 2, 2), rtol=0, atol=0.05)


def test_reinforce_cut_at_points_ends_returns(train_policy):
    assert_values(
        *train_policy("reinforce", lambda step, _: step % 2, 4, cut_at_points=True), [0.5, 1, 0.5, 1]
    )
