"""The bonuses' memories and nearest-neighbour search, against implementations with lists and sorting."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from curiobench.algos.episodes import EpisodicMemory, Window, nearest

ROLLOUT_LENGTHS = st.lists(st.integers(1, 9), min_size=1, max_size=6)


def make_stub_stack(time_limit=100):
    task = SimpleNamespace(time_limit=time_limit)
    return SimpleNamespace(seeds=(0, 1), num_envs=2, device="cpu", task=task)


def make_unique_items(step_count):
    """Return distinct items, `[seeds, time, envs]`. They are nonzero, since an empty slot holds 0."""
    return torch.arange(1.0, 4 * step_count + 1).view(2, step_count, 2)


@settings(max_examples=40)
@given(size=st.integers(1, 8), rollout_lengths=ROLLOUT_LENGTHS)
def test_window_stores_latest_items(size, rollout_lengths):
    window, items = Window(make_stub_stack(), size, 1), make_unique_items(sum(rollout_lengths))
    history, step_index = torch.cat([torch.zeros(2, size, 2), items], 1).mT[..., None], 0
    for rollout in items.split(rollout_lengths, 1):
        expected = history[:, :, step_index : step_index + size + rollout.shape[1]]
        assert torch.equal(window.extend(rollout[..., None]), expected)
        step_index += rollout.shape[1]
        assert torch.equal(window.items, history[:, :, step_index : step_index + size])


@settings(max_examples=60)
@given(
    size=st.integers(1, 12),
    time_limit=st.integers(1, 12),
    rollout_lengths=ROLLOUT_LENGTHS,
    start_items=st.sets(st.integers(0, 99)),
    history_block=st.sampled_from([1, 3, 1024]),
)
def test_episodic_memory_masks_other_episodes(size, time_limit, rollout_lengths, start_items, history_block):
    memory = EpisodicMemory(make_stub_stack(time_limit=time_limit), size)
    items = make_unique_items(sum(rollout_lengths))
    first, expected, actual = torch.zeros_like(items, dtype=torch.bool), {}, {}
    for seed, env in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        episode = []
        for time, item in enumerate(items[seed, :, env].tolist()):
            episode = [item] if item in start_items or len(episode) == time_limit else [*episode, item]
            first[seed, time, env], expected[item] = len(episode) == 1, episode[-size:]
    for rollout, rollout_first in zip(
        items.split(rollout_lengths, 1), first.split(rollout_lengths, 1), strict=True
    ):
        with mock.patch("curiobench.algos.episodes.HISTORY_BLOCK", history_block):
            history, mask = memory.extend(rollout, rollout_first)
        for seed, time, env in rollout.nonzero().tolist():
            actual[float(rollout[seed, time, env])] = history[seed, env][mask[seed, env, time]].tolist()
    assert actual == expected


@pytest.mark.parametrize("k", [1, 4, 50])
def test_nearest_equals_sorted_masked_distances(stack, k):
    random = stack.random("test")
    queries, items, mask = 100 + random.normal(5, 3), 100 + random.normal(9, 3), random.uniform(5, 9) < 0.4
    distances = (queries[:, :, None] - items[:, None]).square().sum(-1).masked_fill(~mask, torch.inf)
    assert_close(nearest(queries, items, mask, k), distances.sort().values[..., :k])


def test_repeated_item_has_zero_distance(stack):
    """Otherwise, once every item is a repeat, normalisation would scale rounding errors up to a full bonus."""
    items = 10 * stack.random("test").normal(40, 16)
    assert not nearest(items, items, torch.tensor(True), 1).any()
