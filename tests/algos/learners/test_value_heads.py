"""The bonus's value head and its propagation to earlier steps, on a `ProbeSimulator` with known values."""

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.actor_critic import ActorCritic
from curiobench.algos.optimizer import Adam

SETTINGS = dict(
    num_envs=8, hidden=(), standardize_obs=False, reward_scale=1.0, learning_rate=0.05, entropy_weight=0.0, epochs=1,
    minibatches=1, bonus="rnd", normalize_bonus=False, value_heads=2, gamma=0.5, intrinsic_gamma=0.75, steps=6400,
)  # fmt: skip
parametrize_learners = pytest.mark.parametrize("algo", ["a2c", "ppo"])


def patch_bonus(agent, bonus_function):
    """Replace the bonus of `agent` with `bonus_function(action, next_step_index)`, and return `agent`."""
    agent.stack.rewards.bonus = lambda _, action, next_obs: (
        bonus_function(action, next_obs.argmax(-1)).float(),
        {},
    )
    return agent


@parametrize_learners
@pytest.mark.parametrize(
    ("episodic", "expected"),
    [(True, [0.75, 1]), (False, [0.75 / (1 - 0.75**2), 1 / (1 - 0.75**2)])],
)
def test_heads_have_separate_rewards_discounts_and_ends(make_probe_agent, algo, episodic, expected):
    agent = make_probe_agent(algo, lambda step, _: 2 * step, 2, episodic_intrinsic=episodic, **SETTINGS)
    policy = patch_bonus(agent, lambda _, step: step == 2).train(200).policy
    _, _, values = policy.assess_heads(torch.eye(3)[:2].expand(2, -1, -1), torch.zeros(2, 2).long())
    assert_close(values, torch.tensor([[1, 2], expected]).T.expand(2, -1, -1), rtol=0, atol=0.05)


@parametrize_learners
def test_policy_maximizes_summed_advantages(make_probe_agent, algo):
    """The reward alone is best at action 0, the bonus alone at 1, and their sum at 2."""
    agent = make_probe_agent(algo, lambda _, action: torch.tensor([3, 0, 2])[action], actions=3, **SETTINGS)
    policy = patch_bonus(agent, lambda action, _: torch.tensor([0, 3, 2])[action]).train(60).policy
    assert policy(torch.eye(2)[:1].expand(2, 1, 2), torch.zeros(2, 1, 1)).tolist() == [[2], [2]]


@parametrize_learners
@pytest.mark.parametrize(("head_count", "discount"), [(1, 0.5), (2, 0.75)])
def test_final_bonus_propagates_to_first_advantage(make_probe_agent, monkeypatch, algo, head_count, discount):
    recorded_advantages, compute_advantages = [], ActorCritic.advantages
    monkeypatch.setattr(
        ActorCritic,
        "advantages",
        lambda *args: recorded_advantages.append(compute_advantages(*args)) or recorded_advantages[-1],
    )
    for bonus_size in (0, 8):
        agent = make_probe_agent(
            algo, lambda *_: 0, 4, **SETTINGS | dict(value_heads=head_count, gae_lambda=1.0)
        )
        patch_bonus(agent, lambda _, step, bonus_size=bonus_size: bonus_size * (step == 4)).train(1)
    assert_close(
        (recorded_advantages[1] - recorded_advantages[0])[:, 0].sum(-1), torch.full((2, 8), 8 * discount**3)
    )


@parametrize_learners
def test_second_head_requires_hybrid_reward(make_agent, algo):
    for reward, head_count in dict(extrinsic=1, intrinsic=1, hybrid=2).items():
        assert len(make_agent(algo, reward=reward, value_heads=2).train(1).policy.critics) == head_count


@parametrize_learners
@pytest.mark.parametrize("value_weight", [0.0, 0.5])
def test_value_loss_trains_shared_layers(make_probe_agent, monkeypatch, algo, value_weight):
    agent = make_probe_agent(
        algo, lambda *_: 1, shared=(5, 6), value_weight=value_weight, center_values=False, **SETTINGS
    )
    policy, gradients = agent.policy, []
    assert [policy.encoder.shared.shapes, policy.actor.shapes] == [[(5, 2), (6, 5)], [(2, 6)]]
    policy.actor.weights.detach().zero_()  # so that no gradient flows through the actor
    shared = policy.encoder.shared.weights
    monkeypatch.setattr(
        Adam, "step", lambda _, loss, __: gradients.extend(torch.autograd.grad(loss.sum(), shared))
    )
    patch_bonus(agent, lambda _, step: step).train(1)
    assert bool(gradients[0].any()) == bool(value_weight)
