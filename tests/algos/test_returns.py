import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from curiobench.algos.learners.dqn import compute_n_step_return
from curiobench.algos.learners.reinforce import compute_window_returns
from curiobench.algos.returns import advantages, bootstrap_values, discounted_sum, standardized


def compute_batch_returns(batch, tail, gamma):
    return compute_window_returns(batch.reward, batch.terminal, batch.truncated, tail, gamma)


def make_time_series(*values):
    return torch.tensor(values).float().view(1, -1, 1)


@given(st.integers(1, 70))
def test_discounted_sum_solves_recurrence(step_count):
    terms, discounts = torch.rand(2, 2, step_count, 3, generator=torch.Generator().manual_seed(step_count))
    discounts, expected = discounts**0.01 * (discounts > 0.02), terms.clone()
    for step_index in reversed(range(step_count - 1)):
        expected[:, step_index] += discounts[:, step_index] * expected[:, step_index + 1]
    assert_close(discounted_sum(terms, discounts), expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [  # the TD errors are 1 + 2 - 2, 2 + 3 - 4 and 3 + 4 - 6, all 1, and gamma * lambda is 0.25
        ({}, [1.3125, 1.25, 1]),
        (dict(truncated=[1]), [1.25, 1, 1]),
        (dict(terminated=[1]), [0.5, -2, 1]),
        (dict(life_lost=[1]), [0.5, -2, 1]),
        (dict(terminated=[1], truncated=[1]), [0.5, -2, 1]),
    ],
)
def test_advantages_match_hand_computed_values(make_batch, flags, expected):
    actual = advantages(
        make_batch([1, 2, 3], **flags), make_time_series(2, 4, 6), make_time_series(4, 6, 8), 0.5, 0.5
    )
    assert_close(actual, make_time_series(*expected))


def test_lambda_one_gives_n_step_returns(make_batch):
    values = make_time_series(5, -3, 7)
    assert_close(
        advantages(make_batch([1, 2, 4]), values, make_time_series(-3, 7, 8), 0.5, 1) + values,
        make_time_series(4, 6, 8),
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [8, 14, 24]),
        (dict(truncated=[1]), [7, 12, 24]),
        (dict(terminated=[1]), [2, 2, 24]),
        (dict(life_lost=[1]), [2, 2, 24]),
        (dict(terminated=[2]), [3, 4, 4]),
        (dict(terminated=[1], truncated=[1]), [2, 2, 24]),
    ],
)
def test_monte_carlo_returns_match_hand_computed_values(make_batch, flags, expected):
    assert_close(
        compute_batch_returns(make_batch([1, 2, 4], **flags), make_time_series(10, 20, 40), 0.5),
        make_time_series(*expected),
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [  # the rewards, the observation to bootstrap from, and its discount
        ({}, [3, 102, 0.125]),
        (dict(truncated=[1]), [2, 101, 0.25]),
        (dict(truncated=[0], terminated=[1]), [1, 100, 0.5]),
        (dict(terminated=[1]), [2, 101, 0]),
        (dict(life_lost=[0], truncated=[2]), [1, 100, 0]),
        (dict(terminated=[2]), [3, 102, 0]),
    ],
)
def test_n_step_returns_match_hand_computed_values(make_batch, flags, expected):
    assert [float(x) for x in compute_n_step_return(make_batch([1, 2, 4], **flags), 0.5)] == expected


@pytest.mark.parametrize("end_flag", ["terminated", "truncated"])
def test_returns_exclude_next_episode(make_batch, end_flag):
    def compute_targets(next_episode_value):
        batch = make_batch([1, 2, next_episode_value, next_episode_value], **{end_flag: [1]})
        values = make_time_series(3, 4, next_episode_value, next_episode_value)
        next_values = make_time_series(4, 5, next_episode_value, next_episode_value)
        return (
            advantages(batch, values, next_values, 0.9, 0.9)[:, :2],
            compute_batch_returns(batch, next_values, 0.9)[:, :2],
            compute_n_step_return(batch, 0.9),
        )

    assert_close(compute_targets(0), compute_targets(1000), rtol=0, atol=0)


@pytest.mark.parametrize("time_limit", [1, 2, 3, 12, 500])
@pytest.mark.parametrize("step_count", [1, 2, 7, 25])
def test_bootstrap_values_match_direct_evaluation(make_agent, time_limit, step_count):
    agent = make_agent("a2c", time_limit=time_limit)
    collect, value = agent.stack.rollout(agent.policy.sample, step_count), agent.policy.value
    for _ in range(4):
        batch = collect()
        actual = bootstrap_values(value, batch, value(batch.obs), agent.stack.task)
        assert_close(actual[~batch.terminal], value(batch.next_obs)[~batch.terminal])


def test_bootstrap_values_handle_early_truncation(make_agent, make_batch):
    task = make_agent("a2c", "FrozenLake-v1", backend="gymnasium", time_limit=100).stack.task
    batch = make_batch([0] * 8, truncated=[1, 3, 5])
    actual = bootstrap_values(lambda obs: obs[..., 0], batch, batch.obs[..., 0], task)
    assert actual[batch.truncated].tolist() == [101, 103, 105]


def test_standardized_is_per_seed():
    x = torch.tensor([[[1.0, 3]], [[-100, 500]], [[7, 7]]])
    assert_close(standardized(x), torch.tensor([[[-1.0, 1]], [[-1, 1]], [[0, 0]]]))
