import pytest
import torch

from curiobench.algos import state
from curiobench.bench.input_errors import InputError


def is_target_synchronized(agent):
    target = agent.stack.checkpoint_registry.trees["target"]
    return torch.equal(target.head.weights, agent.policy.head.weights)


@pytest.mark.parametrize("num_envs", [1, 7, 64])
@pytest.mark.parametrize("resume", [False, True])
def test_update_and_target_intervals(make_agent, num_envs, resume):
    settings = dict(num_envs=num_envs, learning_starts=5 * num_envs, updates_per_step=0.5, target_interval=3)
    settings |= dict(buffer_size=1000, steps=10_000)
    agent, update_counts, target_copy_steps = make_agent("dqn", **settings), [], []
    for step in range(1, 25):
        if resume and step == 15:
            agent = make_agent("dqn", saved=agent.copy_checkpoint(), **settings)
        update_counts.append(int(agent.train(1).stack.checkpoint_registry.trees["optimizer"].count))
        if update_counts[-1] and is_target_synchronized(agent):
            target_copy_steps.append(step)
    assert update_counts == [max(step - 5, 0) // 2 for step in range(1, 25)]
    assert target_copy_steps == [11, 12, 17, 18, 23, 24]


def test_multiple_updates_per_step(make_agent):
    agent = make_agent("dqn", learning_starts=12, updates_per_step=2.5).train(7)
    assert agent.stack.checkpoint_registry.trees["optimizer"].count == 10


def test_target_shares_no_tensor_with_policy(make_agent):
    agent = make_agent("dqn").train(1)
    networks = [agent.policy, agent.stack.checkpoint_registry.trees["target"]]
    assert len(state.tensors(networks)) == 2 * len(state.tensors(agent.policy))


def test_epsilon_decays_linearly_to_final_value(make_agent):
    agent = make_agent("dqn", steps=80, exploration_fraction=0.5, final_epsilon=0.2).train(15)
    expected = [max(1 - 0.08 * step, 0.2) for step in range(3, 16)]
    assert [float(metrics["epsilon"][0]) for metrics in agent.metrics[2:]] == pytest.approx(expected)


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 1.0])
def test_epsilon_greedy_action_frequencies(make_agent, epsilon):
    policy = make_agent("dqn", "MountainCar-v0", seeds=(0,), eval_epsilon=epsilon).policy
    obs, noise = torch.ones(1, 3000, 2), ((torch.arange(3000) + 0.5) / 3000).view(1, -1, 1)
    expected = epsilon / 3 + (1 - epsilon) * torch.eye(3)[policy.compute_q(obs)[0, 0].argmax()]
    frequencies = policy(obs, noise)[0].bincount(minlength=3) / 3000
    assert frequencies.tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_continuous_actions_are_rejected(make_agent):
    with pytest.raises(InputError, match="dqn needs discrete actions"):
        make_agent("dqn", "Pendulum-v1")
