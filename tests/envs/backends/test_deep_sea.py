"""DeepSea against bsuite's definition."""

import itertools

import numpy as np
import pytest
import torch

from curiobench.envs.tasks.registry import TASKS


def run_reference_episode(size, actions):
    """Yield the observation and reward for each of `actions`, under bsuite's rules and the seed of its sweep."""
    right_actions, column = np.random.RandomState(42).binomial(1, 0.5, (size, size)), 0
    for row, action in enumerate(actions):
        moves_right = action == right_actions[row, column]
        reward = (column == size - 1) - 0.01 / size if moves_right else 0
        column = min(column + 1, size - 1) if moves_right else max(column - 1, 0)
        grid = np.zeros((size + 1, size), np.float32)
        grid[row + 1, column] = 1
        yield grid[:size].ravel(), reward


@pytest.mark.parametrize("size", [2, 3, 8])
def test_all_action_sequences_match_bsuite(make_test_envs, size):
    task, sequences = TASKS[f"DeepSea-{size}"], list(itertools.product((0, 1), repeat=size))
    envs = make_test_envs(task.name, "tensor", seeds=[5], num_envs=len(sequences))
    for _ in range(2):
        assert envs.obs[0].nonzero().tolist() == [[env, 0] for env in range(len(sequences))]
        expected = zip(*(run_reference_episode(size, sequence) for sequence in sequences), strict=True)
        for row, (action, outcomes) in enumerate(zip(torch.tensor(sequences).T, expected, strict=True), 1):
            step, (expected_obs, rewards) = envs.step(action[None]), zip(*outcomes, strict=True)
            assert np.array_equal(step.next_obs[0], expected_obs)
            assert step.score[0].tolist() == pytest.approx(rewards)
            assert (step.terminated == (row == size)).all() and not step.truncated.any()
        returns = step.episode_return[0]
        assert (
            returns[returns > 0].tolist()
            == returns[returns > task.threshold].tolist()
            == [pytest.approx(0.99)]
        )
        assert (float(returns.mean()), float(returns.min())) == pytest.approx(
            (task.random, task.worst), abs=1e-7
        )


def test_goal_is_reachable_at_largest_size(make_test_envs):
    envs = make_test_envs("DeepSea-100", "tensor", seeds=[0], num_envs=1)
    sequence = np.random.RandomState(42).binomial(1, 0.5, (100, 100)).diagonal().tolist()
    for row, (action, (expected_obs, _)) in enumerate(
        zip(sequence, run_reference_episode(100, sequence), strict=True), 1
    ):
        step = envs.step(torch.tensor([[action]]))
        assert np.array_equal(step.next_obs[0, 0], expected_obs)
        assert step.position.tolist() == [[[row, 100 - row]]]
    assert float(step.episode_return) == pytest.approx(0.99)
