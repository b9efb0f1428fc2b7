"""`Replay` against a list of all added transitions. Each reward is a unique transition id."""

from itertools import count, cycle
from types import SimpleNamespace

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from curiobench.algos import state
from curiobench.algos.replay import Replay
from curiobench.algos.rollout import Batch
from curiobench.envs.contract import Spaces
from curiobench.envs.streams import Stream, derive_keys

EPISODES = st.lists(
    st.tuples(
        st.integers(1, 3) | st.integers(1, 30), st.sampled_from(["terminated", "truncated", "abandoned"])
    ),
    min_size=1,
    max_size=6,
)


def generate_transitions(episodes, spaces):
    """Yield one environment's steps. All frames differ, and a resume may abandon an episode without any flag."""
    frame_ids = count()
    for episode_length, end in cycle(episodes):
        frame_stack = [next(frame_ids)] * spaces.frame_stack
        for length in range(1, episode_length + 1):
            previous_stack, frame_stack = frame_stack, [*frame_stack[1:], next(frame_ids)]
            ends = [
                length == episode_length and end == name for name in ("terminated", "truncated", "abandoned")
            ]
            yield previous_stack, frame_stack, length % 3, length % 4 == 0, float(length), *ends


def assert_sample_matches_history(sample, history, abandoned, retained_step_count):
    """Assert that each window of `sample` is a slice of `history`, and return the windows' start indices."""
    seed_count, step_count, num_envs = history.reward.shape
    transition_id, seed = sample.reward.long(), torch.arange(seed_count)[:, None, None]
    assert (transition_id % seed_count == seed).all()
    env, time_index = transition_id // seed_count % num_envs, transition_id // (seed_count * num_envs)
    assert (env == env[:, :1]).all()
    assert (time_index.diff(dim=1) == 1).all()
    assert time_index.min() >= step_count - retained_step_count
    expected = history._replace(truncated=history.truncated | abandoned)
    assert (sample.bonus is None) == (history.bonus is None)
    skipped_fields = {"last_obs", "memory", "outputs", "bonus" if history.bonus is None else ""}
    for name in set(Batch._fields) - skipped_fields:
        assert torch.equal(getattr(sample, name), getattr(expected, name)[seed, time_index, env]), name
    assert torch.equal(sample.last_obs, history.obs[seed, time_index[:, -1:] + 1, env[:, -1:]])
    return time_index[:, 0]


def set_reward_to_transition_id(batch, time):
    seed_count, _, num_envs = batch.reward.shape
    transition_id = (time * num_envs + torch.arange(num_envs)) * seed_count + torch.arange(seed_count)[
        :, None, None
    ]
    return batch._replace(reward=transition_id.float())


@settings(max_examples=60)
@given(
    episodes_by_env=st.lists(EPISODES, min_size=4, max_size=4),
    spaces=st.sampled_from(
        [Spaces((4, 1, 1), 3, False, 4), Spaces((3, 1, 1), 3, False), Spaces((2,), 3, False)]
    ),
    n=st.integers(1, 3),
    extra_row_count=st.integers(0, 12),
    episodic=st.booleans(),
)
@example(  # the first wrap-around, where several transitions need the very first frame
    episodes_by_env=[[(3, "terminated"), *[(1, "terminated")] * 3]] * 4,
    spaces=Spaces((4, 1, 1), 3, False, 4),
    n=1,
    extra_row_count=2,
    episodic=True,
)
def test_replay_matches_naive_buffer(
    concatenate_batches, episodes_by_env, spaces, n, extra_row_count, episodic
):
    row_count, shape = 2 * (n + 1) + extra_row_count, (2, 1, 2, *spaces.obs_shape)
    group = SimpleNamespace(
        obs=torch.zeros(shape, dtype=torch.uint8 if spaces.pixels else torch.float32)[:, 0]
    )
    stack = SimpleNamespace(
        spaces=spaces, device=group.obs.device, num_envs=2, seeds=(0, 1), budget=10**6, env_groups=[group]
    )
    stack.rewards = SimpleNamespace(episodic=episodic)
    replay, random = Replay(stack, 2 * row_count), Stream(derive_keys((0, 1), "replay", 1)[:, 0])
    sources = [generate_transitions(episodes, spaces) for episodes in episodes_by_env]
    batches = []
    abandoned = []
    for time in range(2 * row_count + 8):
        columns = [torch.tensor(column) for column in zip(*map(next, sources), strict=True)]
        obs, next_obs = (x.expand(4, shape[3]).reshape(shape).to(group.obs.dtype) for x in columns[:2])
        action, life_lost, length, terminated, truncated, is_abandoned = (
            x.view(2, 1, 2) for x in columns[2:]
        )
        batch = Batch(obs, action, length, next_obs, terminated, truncated, life_lost, length, next_obs)
        batch = set_reward_to_transition_id(batch, time)
        batches.append(batch._replace(bonus=-batch.reward / 7) if episodic else batch)
        abandoned.append(is_abandoned)
        replay.add(batches[-1])
        if time >= n:
            starts = assert_sample_matches_history(
                replay.sample(random, 200, n),
                concatenate_batches(batches),
                torch.cat(abandoned, 1),
                row_count,
            )
            # Short episodes may evict old frames, but never those of the newer half.
            guaranteed_count = row_count // 2 if spaces.pixels else row_count
            assert set(starts.flatten().tolist()) >= set(
                range(max(time + 1 - guaranteed_count, 0), time + 1 - n)
            )


def test_replay_rebuilds_atari_frames(make_agent, concatenate_batches):
    agent = make_agent("random", "Breakout-v5", seeds=(0,), time_limit=200, backend="envpool", num_envs=2)
    stack, batches = agent.stack, []
    replay, collect, random = Replay(stack, 80), stack.rollout(agent.policy, 1), stack.random("replay")
    for time in range(330):
        batches.append(set_reward_to_transition_id(collect(), time))
        replay.add(batches[-1])
        if time % 30 == 29:
            assert_sample_matches_history(
                replay.sample(random, 150, 2), concatenate_batches(batches), False, 40
            )
    history = concatenate_batches(batches)
    assert all(flag.any() for flag in (history.terminated, history.truncated, history.life_lost))


def test_atari_transition_takes_about_7_kb(make_agent):
    stack = make_agent("random", "Pong-v5", seeds=(0,), backend="envpool", num_envs=1, steps=10**6).stack
    assert 7056 < sum(x.nbytes for x in state.tensors(Replay(stack, 2000)).values()) / 2000 < 7200


def test_sampling_is_uniform(make_agent):
    agent = make_agent("random", seeds=(0,))
    replay, collect = Replay(agent.stack, 44), agent.stack.rollout(agent.policy, 1)
    for time in range(30):
        replay.add(set_reward_to_transition_id(collect(), time))
    _, counts = replay.sample(agent.stack.random("replay"), 40_000, 1).reward.unique(return_counts=True)
    assert len(counts) == 40  # the newest step is not sampled until its successor is stored
    assert (counts - 1000).abs().max() < 130
