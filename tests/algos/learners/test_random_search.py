import math

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.learners.random_search import compute_ars_step


def test_ars_step_matches_formula():
    plus_returns = torch.tensor([[5.0, 2, 3], [0, 0, 0]])
    minus_returns = torch.tensor([[1.0, 0, 7], [0, 0, 0]])
    # The elite are the first and last directions. Their returns 5, 3, 1 and 7 have variance 5.
    expected = torch.tensor([[4.0, 0, -4], [0, 0, 0]]) / (2 * math.sqrt(5))
    assert_close(
        compute_ars_step(torch.eye(3).expand(2, 3, 3), plus_returns, minus_returns, elite=2), expected
    )


def test_ars_generation_scores_first_complete_episode_per_env(make_agent):
    settings = dict(
        mode="refine", learning_rate=0.3, elite_fraction=1.0, noise_std=1.0, standardize_obs=False
    )
    agent, raw_steps = make_agent("random_search", seeds=(0,), time_limit=40, num_envs=8, **settings), []
    agent.patch_steps(lambda raw_step: raw_steps.append(raw_step) or raw_step).train(1)
    generation_start = 0
    for _ in range(3):
        weights = agent.policy.weights.clone()
        directions = agent.stack.checkpoint_registry.trees["directions"].clone()
        while torch.equal(agent.stack.checkpoint_registry.trees["directions"], directions):
            assert torch.equal(agent.policy.weights, weights)
            agent.train(1)
        done = torch.cat([raw_step.terminated | raw_step.truncated for raw_step in raw_steps])
        episode_starts = [[0, *(column.nonzero()[:, 0] + 1).tolist()] for column in done.T]
        episode_bounds = torch.tensor(
            [[time for time in times if time >= generation_start][:2] for times in episode_starts]
        )
        returns = episode_bounds.diff().T.float()  # CartPole's reward is always 1
        generation_start = len(raw_steps)
        assert episode_bounds.max() == generation_start
        step = compute_ars_step(directions, returns[:, :4], returns[:, 4:], 4)
        assert_close(agent.policy.weights, weights + 0.3 * step)
    assert agent.policy.weights.any()
    assert agent.stack.steps == 8 * len(raw_steps)


@pytest.mark.parametrize("trials", [1, 3])
def test_blind_mode_retains_best_candidate(make_probe_agent, trials):
    settings = dict(actions=1, continuous=True, mode="blind", hidden=(), trials=trials)
    agent = make_probe_agent(
        "random_search", lambda _, action: -(action[..., 0] - 0.4).abs(), length=2, **settings
    )
    best_returns = torch.stack([metrics["best_return"] for metrics in agent.train(400).metrics])
    assert best_returns[: 2 * trials - 1].isinf().all()
    assert (best_returns[2 * trials - 1 :].diff(dim=0) >= 0).all()
    assert (best_returns[-1] > -0.2).all()
    action = agent.policy(torch.eye(3)[:2].expand(2, 2, 3), None)
    assert_close(-(action - 0.4).abs().sum((1, 2)), best_returns[-1])


@pytest.mark.parametrize("hidden", [(), (4,)])
def test_refine_mode_converges_to_optimum(make_probe_agent, hidden):
    settings = dict(mode="refine", num_envs=16, noise_std=0.1, learning_rate=0.02, standardize_obs=False)
    settings |= dict(actions=1, continuous=True, hidden=hidden, elite_fraction=0.5)
    agent = make_probe_agent(
        "random_search", lambda _, action: -(action[..., 0] - 0.4).square(), **settings
    ).train(80)
    action = agent.policy(torch.eye(2)[:1].expand(2, 1, 2), None)
    assert_close(action, torch.full((2, 1, 1), 0.4), rtol=0, atol=0.05)
