"""The recurrent policy."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.layers.flat_parameters import split_layers
from curiobench.algos.learners import ppo
from curiobench.algos.runtime.collector import Collector
from curiobench.algos.runtime.rollout_buffer import RolloutBuffer
from curiobench.algos.runtime.rollout_context import Recurrence, RolloutContext
from curiobench.bench.input_errors import InputError
from curiobench.bench.training.evaluation import evaluate_snapshots
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.contract import Envs, RawStep, Simulator
from curiobench.envs.streams import Stream, derive_environment_keys

RECURRENT_SETTINGS = dict(algo="a2c", recurrent=True, lstm_size=6)
EPISODE_LENGTH = 4


class CueSimulator(Simulator):
    """The first observation is a random sign, and the rest are 0. The reward is 1 if the last action matches it."""

    actions = 2

    def __init__(self, keys):
        self.random, self.step_index = Stream(keys), 0

    def reset(self):
        self.cue, self.step_index = self.random.uniform() < 0.5, 0
        return (2.0 * self.cue - 1)[..., None].repeat(1, 1, 4)

    def send(self, action):
        self.is_correct = action == self.cue

    def recv(self):
        self.step_index += 1
        blank = torch.zeros(*self.cue.shape, 4)
        done = torch.full_like(self.cue, self.step_index == EPISODE_LENGTH)
        all_false = torch.zeros_like(done)
        score = (self.is_correct & done).float()
        return RawStep(self.reset() if done.all() else blank, blank, score, done, all_false, all_false)


@pytest.mark.parametrize(
    ("algo", "recurrent", "min_score", "max_score"),
    [("a2c", True, 1, 1), ("a2c", False, 0.35, 0.65), ("ppo", True, 1, 1)],
)
def test_only_recurrent_policy_recalls_cue(make_agent, algo, recurrent, min_score, max_score):
    def make_cue_envs(task, backend, keys, *_, **__):
        return Envs(task, CueSimulator(keys), keys)

    with (
        mock.patch("curiobench.bench.training.agent.make_envs", make_cue_envs),
        mock.patch("curiobench.bench.training.evaluation.make_envs", make_cue_envs),
    ):
        # Rollouts of 6 steps cut episodes of 4, so some cues must be carried from one to the next.
        settings = dict(recurrent=recurrent, num_envs=16, rollout_steps=6, steps=20_000, learning_rate=0.02)
        settings |= dict(algo=algo, sequence_length=6, epochs=1)
        agent = make_agent(**RECURRENT_SETTINGS | settings, time_limit=100).train(
            150 if algo == "a2c" else 60
        )
        scores = {}
        list(evaluate_snapshots(agent.job, agent.policy, {0: agent.take_snapshot()}, 200, scores))
    assert all(min_score <= score <= max_score for score in scores[0])


@pytest.fixture
def collect_rollouts(make_agent):
    """Return a function that gives an agent, its rollouts of `lengths`, and the states that it acted on.

    Episodes end every 5 steps.
    """

    def collect_rollouts(*lengths, group_count=1):
        agent = make_agent(**RECURRENT_SETTINGS).train(3)
        policy, stack, acting_states = agent.policy, agent.stack, []
        keys = derive_environment_keys(stack.seeds, 4, evaluation=False).tensor_split(group_count, 1)
        envs = [make_envs(stack.task, "tensor", group.contiguous()) for group in keys]
        recurrence = Recurrence(policy.memory.step, policy.memory.blank(4))

        def act(state, noise):
            acting_states.append(state)
            return policy.sample(state, noise)

        batches = []
        for step_count in lengths:
            inputs, buffer = torch.full((3, step_count, 4, 1), 0.5), RolloutBuffer(envs, step_count, {})
            context = RolloutContext(
                envs, act, lambda _, x=inputs: x, recurrence, buffer, stack.episode_statistics
            )
            batches.append(Collector(context, None, stack.compiler, stack.timer)()[0])
        return agent, batches, acting_states

    return collect_rollouts


def test_unrolled_states_equal_acting_states(collect_rollouts):
    agent, batches, acting_states = collect_rollouts(3, 9)
    actual = torch.cat([agent.policy.seen(batch) for batch in batches], 1)
    assert_close(actual, torch.stack(acting_states, 1))


def test_state_is_cleared_at_episode_start(collect_rollouts):
    agent, (batch,), acting_states = collect_rollouts(7)
    states_from_zero = [
        agent.policy.memory.step(obs, agent.policy.memory.blank(4)) for obs in batch.obs.unbind(1)
    ]
    is_cleared = [torch.allclose(a, b) for a, b in zip(acting_states, states_from_zero, strict=True)]
    assert is_cleared == [1, 0, 0, 0, 0, 1, 0]


def test_rollout_is_independent_of_groups_and_splits(collect_rollouts, concatenate_batches):
    (_, (full_batch,), _) = collect_rollouts(12)
    (_, partial_batches, _) = collect_rollouts(3, 9, group_count=2)
    assert_close(concatenate_batches(partial_batches), full_batch)


@pytest.mark.parametrize("clear_ends", [False, True])
@pytest.mark.parametrize("length", [7, 10])
def test_next_values_carry_state_past_time_limit_but_not_reset(collect_rollouts, clear_ends, length):
    agent, (batch,), acting_states = collect_rollouts(length)
    policy, states = agent.policy, torch.stack(acting_states, 1)
    if clear_ends:  # as `clear_episode_ends` does for an intrinsic reward
        states = states * ~batch.done[..., None]
        following_obs = torch.cat([batch.obs[:, 1:], batch.last_obs], 1)
        batch = batch._replace(next_obs=following_obs, truncated=torch.zeros_like(batch.done))
    expected = policy.value(policy.memory.step(batch.next_obs, states))
    assert_close(policy.review(batch, agent.stack.task)[3], expected, rtol=1e-5, atol=1e-7)


def test_lstm_cell_matches_torch_with_forget_bias(make_agent):
    memory = make_agent(**RECURRENT_SETTINGS, seeds=(0,)).train(3).policy.memory
    cell = torch.nn.LSTMCell(4, 6)
    gate_order = torch.arange(24).view(4, 6)[[0, 1, 3, 2]].flatten()
    with torch.no_grad():
        for name, layer in (("ih", memory.from_input), ("hh", memory.from_output)):
            ((matrix, bias),) = split_layers(layer.weights, layer.shapes)
            getattr(cell, f"weight_{name}").copy_(matrix[0, gate_order])
            getattr(cell, f"bias_{name}").copy_(bias[0, gate_order, 0])
        cell.bias_ih[6:12] += 1
    obs, state = torch.randn(1, 5, 16, generator=torch.Generator().manual_seed(0)).split([4, 12], -1)
    expected = torch.cat(cell(memory.encoder(obs)[0], state[0].chunk(2, -1)), -1)
    assert_close(memory.step(obs, state)[0], expected)


@pytest.mark.parametrize("length", [1, 2, 6])
@pytest.mark.parametrize(
    "extra_settings", [{}, dict(shared=(8,), bonus="count", value_heads=2, env="Pendulum-v1")]
)
def test_ppo_first_minibatch_ratio_is_one(make_agent, monkeypatch, length, extra_settings):
    """Episodes of 5 steps end within sequences, at their boundaries, and across rollouts of 6."""
    ratios, compute_loss = [], ppo.compute_clipped_loss
    monkeypatch.setattr(
        ppo,
        "compute_clipped_loss",
        lambda x, *args: ratios.append(x.detach().exp()) or compute_loss(x, *args),
    )
    settings = dict(algo="ppo", rollout_steps=6, num_envs=32, sequence_length=length, learning_rate=0.02)
    make_agent(**RECURRENT_SETTINGS | settings | extra_settings).train(5)
    assert [bool((ratio == 1).all()) for ratio in ratios] == [True, False, False, False] * 5


def test_ppo_minibatches_partition_rollout_into_sequences(stack):
    config = ppo.Config(
        num_envs=3, rollout_steps=8, recurrent=True, sequence_length=4, epochs=2, minibatches=3
    )
    minibatch_indices = ppo.sample_minibatch_indices(config, stack.random("test"))
    assert minibatch_indices.shape == (6, 2, 4, 2)
    assert (minibatch_indices.diff(dim=2) == 3).all() and (minibatch_indices[:, :, 0] // 3 % 4 == 0).all()
    for epoch_indices in minibatch_indices.split(3):
        assert epoch_indices.transpose(0, 1).flatten(1).sort().values.tolist() == [list(range(24))] * 2


def test_sequence_length_must_divide_rollout_steps(make_agent):
    with pytest.raises(InputError, match="sequence_length must divide rollout_steps, 4"):
        make_agent("ppo", recurrent=True, sequence_length=3)
