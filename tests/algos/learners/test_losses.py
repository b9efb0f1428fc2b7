"""Losses and their gradients in the training loops, against values computed by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from curiobench.algos.layers.flat_parameters import split_layers
from curiobench.algos.learners import a2c, ppo
from curiobench.algos.learners.dqn import compute_huber_loss
from curiobench.algos.optimizer import Adam

LINEAR_SETTINGS = dict(
    center_values=False, hidden=(), standardize_obs=False, reward_scale=0.5, num_envs=16, rollout_steps=1
)


def compute_reward(_, action):
    return 2.0 + 4 * action


@pytest.fixture
def gradients(monkeypatch):
    """Replace `Adam.step` with a stub, and return the dict in which it records the gradient of each weight tensor."""
    gradients_by_weights = {}

    def record_gradients(self, loss, learning_rate):
        gradients_by_weights.update(
            zip(self.weights, torch.autograd.grad(loss.sum(), self.weights), strict=True)
        )

    monkeypatch.setattr(Adam, "step", record_gradients)
    return gradients_by_weights


def set_outputs(network, *outputs):
    with torch.no_grad():
        ((_, bias),) = split_layers(network.weights.zero_(), network.shapes)
        bias[..., 0] = torch.tensor(outputs)


def get_bias_gradient(network, gradients):
    return split_layers(gradients[network.weights], network.shapes)[0][1][..., 0]


def test_a2c_losses():
    inputs = torch.tensor([[-1.0, -2], [1, 2], [3, -1], [4, 1]])
    log_prob, values, advantage, returns = inputs.view(4, 1, 2, 1)
    assert [float(x) for x in a2c.compute_losses(log_prob, values, advantage, returns)] == [0.5, 5]


def test_ppo_clips_only_improving_ratios():
    log_ratio = torch.tensor([[1.5], [1.5], [0.5], [0.5], [1.1]]).log().requires_grad_()
    loss = ppo.compute_clipped_loss(log_ratio, torch.tensor([[2.0], [-2], [2], [-2], [2]]), 0.2)
    assert_close(loss, torch.tensor([-2.4, 3, -1, 1.6, -2.2]))
    assert_close(torch.autograd.grad(loss.sum(), log_ratio)[0][:, 0], torch.tensor([0, 3, -1, 0, -2.2]))


@pytest.mark.parametrize("algo", ["a2c", "reinforce", "ppo"])
def test_policy_gradients_on_bandit(make_probe_agent, gradients, algo):
    settings = dict(entropy_weight=0.1, value_weight=0.5, baseline="value", epochs=1, minibatches=1)
    agent = make_probe_agent(
        algo,
        compute_reward,
        standardize_advantages=False,
        standardize_returns=False,
        **settings,
        **LINEAR_SETTINGS,
    )
    set_outputs(agent.policy.actor, 0, math.log(3))  # so the second action has probability 3/4
    set_outputs(agent.policy.critic, 0.25)
    action = (agent.train(1).stack.env_groups[0].simulator.action).float()

    error = advantage = 0.5 * compute_reward(None, action) - 0.25
    entropy_slope = -0.75 * 0.25 * math.log(3)
    second_logit_gradient = -((action - 0.75) * advantage).mean(1) - 0.1 * entropy_slope
    assert_close(
        get_bias_gradient(agent.policy.actor, gradients),
        torch.stack([-second_logit_gradient, second_logit_gradient], 1),
    )
    assert_close(get_bias_gradient(agent.policy.critic, gradients), -error.mean(1, keepdim=True))


@pytest.mark.parametrize(("double", "next_value"), [(True, 2.0), (False, 4.0)])
def test_dqn_gradient_on_bandit(make_probe_agent, gradients, double, next_value):
    settings = dict(n_step=1, gamma=0.5, double=double, batch_size=64, target_interval=1000)
    agent = make_probe_agent("dqn", compute_reward, end="truncated", **settings, **LINEAR_SETTINGS)
    set_outputs(agent.policy.head, 2.0, 4.0)  # the target network is copied from this
    agent.train(1)
    set_outputs(agent.policy.head, 2.5, -1.0)
    (metrics,) = agent.train(1).metrics

    action_fraction = (2.5 - metrics["q_value"]) / 3.5  # of the second action in the batch
    assert ((action_fraction > 0.1) & (action_fraction < 0.9)).all()
    small_error, large_error = 2.5 - (1 + 0.5 * next_value), -1 - (3 + 0.5 * next_value)
    assert_close(
        metrics["td_loss"],
        (1 - action_fraction) * small_error**2 / 2 + action_fraction * (abs(large_error) - 0.5),
    )
    assert_close(
        get_bias_gradient(agent.policy.head, gradients),
        torch.stack([(1 - action_fraction) * small_error, -action_fraction], 1),
    )


@pytest.mark.parametrize("algo", ["a2c", "reinforce", "ppo"])
def test_critic_offset_absorbs_mean_error(make_probe_agent, gradients, algo):
    agent = make_probe_agent(
        algo, compute_reward, epochs=1, minibatches=1, **LINEAR_SETTINGS | dict(center_values=True)
    )
    set_outputs(agent.policy.critic, 0.25)
    action = agent.train(1).stack.env_groups[0].simulator.action.float()
    assert_close(agent.policy.critic.level, (0.5 * compute_reward(None, action) - 0.25).mean(1))
    assert_close(get_bias_gradient(agent.policy.critic, gradients), torch.zeros(2, 1))


def test_dqn_offset_uses_clipped_errors(make_probe_agent):
    agent = make_probe_agent("dqn", lambda *_: 100.0, n_step=1, **LINEAR_SETTINGS | dict(center_values=True))
    assert_close(agent.train(2).policy.head.level, torch.ones(2))


def test_huber_loss_matches_torch():
    error, reference_error = (torch.tensor([-3, -1, -0.3, 0, 0.7, 2.5], requires_grad=True) for _ in range(2))
    actual = compute_huber_loss(error)
    expected = F.huber_loss(reference_error, torch.zeros(6), reduction="none")
    assert_close(actual, expected)
    assert_close(*torch.autograd.grad(actual.sum() + expected.sum(), [error, reference_error]))
