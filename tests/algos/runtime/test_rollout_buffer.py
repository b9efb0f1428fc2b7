"""The rollout buffer against a naive one, which stores every observation whole."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from curiobench.algos.runtime.rollout_buffer import FrameStore
from curiobench.envs.contract import Step


@settings(max_examples=60)
@given(
    stack_size=st.integers(2, 4),
    channel_count=st.integers(1, 3),
    step_count=st.integers(2, 6),
    end_probability=st.sampled_from([0, 0.3, 1]),
    seed=st.integers(0, 99),
)
def test_frame_store_rebuilds_stacks(stack_size, channel_count, step_count, end_probability, seed):
    generator, shape = torch.Generator().manual_seed(seed), (2, 3)

    def sample_frame():
        return torch.rand(*shape, channel_count, 1, 1, generator=generator)

    obs, length = sample_frame().repeat(1, 1, stack_size, 1, 1), torch.zeros(shape)
    store = FrameStore(obs, stack_size, step_count)
    for _ in range(3):
        first_index, rows = store.start(obs, slice(None)), []
        for _ in range(step_count):
            done = torch.rand(shape, generator=generator) < end_probability
            next_obs = torch.cat([obs[:, :, channel_count:], sample_frame()], 2)
            reset_obs = sample_frame().repeat(1, 1, stack_size, 1, 1)
            following_obs = torch.where(done[..., None, None, None], reset_obs, next_obs)
            step = Step(following_obs, next_obs, None, None, done, done, None, None, None)
            rows.append((obs, next_obs, store.append(step, slice(None)).next_obs, length + 1, done))
            obs, length = following_obs, (length + 1) * ~done
        *expected, indices, lengths, ends = (torch.stack(column, 1) for column in zip(*rows, strict=True))
        assert_close(list(store.gather_stacks(indices, lengths).values()), expected, rtol=0, atol=0)
        assert torch.equal(store.newest_index - first_index, step_count + ends.sum(1))


def test_atari_rollout_equals_simulator_steps(make_agent):
    agent = make_agent("random", "Breakout-v5", backend="envpool", num_envs=2, frame_size=36, time_limit=7)
    (envs,), steps = agent.stack.env_groups, []
    first_obs, receive_step = envs.obs.clone(), envs.recv
    envs.recv = lambda: steps.append(receive_step()) or steps[-1]
    collect = agent.stack.rollout(agent.policy, 5)
    batches = [collect() for _ in range(4)]
    obs, next_obs = (
        torch.cat([getattr(batch, name) for batch in batches], 1) for name in ("obs", "next_obs")
    )
    assert torch.equal(obs, torch.stack([first_obs, *(step.obs for step in steps[:-1])], 1))
    assert torch.equal(next_obs, torch.stack([step.next_obs for step in steps], 1))
    assert torch.equal(batches[-1].last_obs[:, 0], steps[-1].obs)


def test_undeclared_policy_output_is_rejected(make_agent):
    agent = make_agent("random")
    collect = agent.stack.rollout(lambda obs, noise: (agent.policy(obs, noise), {"value": obs[..., 0]}), 2)
    with pytest.raises(ValueError, match=r"shapes \{'value': \(\)\}; the rollout declares \{\}"):
        collect()
