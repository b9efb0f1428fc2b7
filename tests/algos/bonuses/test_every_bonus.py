"""Properties of every bonus, with every learner and every kind of observation."""

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos import state
from curiobench.bench.plugins import loader

EXACT = dict(rtol=0, atol=0)


def copy_bonus_tensors(agent):
    return {path: x for path, x in agent.copy_checkpoint().items() if path.startswith("rewards.bonus.")}


def test_bonus_is_nonzero_has_constant_size_and_resumes(make_agent, combination_settings):
    uninterrupted = make_agent(**combination_settings)
    initial_tensors = copy_bonus_tensors(uninterrupted)
    saved = uninterrupted.train(3 if combination_settings["algo"] != "dqn" else 7).copy_checkpoint()
    metrics = uninterrupted.train(4).metrics
    assert all(
        value.isfinite().all() and not value.requires_grad for row in metrics for value in row.values()
    )
    assert (sum(row["raw_bonus"] for row in metrics) > 0).all()
    assert {path: x.shape for path, x in copy_bonus_tensors(uninterrupted).items()} == {
        p: x.shape for p, x in initial_tensors.items()
    }
    assert uninterrupted.stack.checkpoint_registry.find_unsaved_state() is None

    resumed = make_agent(**combination_settings, saved=saved)
    if uninterrupted.stack.on_device:
        assert_close(resumed.train(4).copy_checkpoint(), uninterrupted.copy_checkpoint(), **EXACT)
    else:  # the environments are reset, so only the restored tensors are comparable
        assert_close(copy_bonus_tensors(resumed), {path: saved[path] for path in initial_tensors}, **EXACT)


def test_seeds_are_independent(make_agent, bonus_settings):
    settings = dict(
        algo="a2c", center_bonus=True, shuffle_bonus=True, bonus_scale="returns", **bonus_settings
    )
    reference, diverged = make_agent(**settings).train(4), make_agent(**settings, seeds=(0, 7, 2)).train(1)
    for tensor in state.tensors(diverged.stack.rewards).values():  # as if the middle seed had diverged
        if tensor.shape[:1] == (3,) and tensor.is_floating_point():
            tensor.detach()[1] = torch.nan
    assert diverged.train(3).metrics[-1]["intrinsic_reward"].isnan().tolist() == [False, True, False]
    outer_seed_tensors = [
        {path: x[::2] for path, x in agent.copy_checkpoint().items() if x.shape[:1] == (3,)}
        for agent in (reference, diverged)
    ]
    assert_close(*outer_seed_tensors, **EXACT)
    single_seed = make_agent(**settings, seeds=(2,)).train(4)
    assert_close(
        single_seed.metrics[-1]["raw_bonus"], reference.metrics[-1]["raw_bonus"][2:], rtol=1e-3, atol=0
    )


def test_copied_bonus_file_equals_builtin(make_agent, bonus_settings, tmp_path):
    source = loader.find_plugin("bonus", bonus_settings["bonus"]).source.text
    (path := tmp_path / "user_bonus.py").write_text(source)
    copy, original = (
        make_agent("dqn", **bonus_settings | override).train(5) for override in (dict(bonus=str(path)), {})
    )
    assert_close(copy.copy_checkpoint(), original.copy_checkpoint(), **EXACT)


@pytest.mark.parametrize("name", ["count", "e3b", "re3"])
def test_coded_obs_and_features_give_equal_bonus(make_agent, name, tmp_path):
    source = loader.find_plugin("bonus", name).source.text
    (path := tmp_path / "user_bonus.py").write_text(source + "CODED_OBS = False\n")
    agents = (make_agent("a2c", "DeepSea-4", bonus=file, scope="life", k=1) for file in (name, str(path)))
    assert_close(*(agent.train(3).metrics for agent in agents))


def test_dqn_stores_episodic_bonus_at_collection_time(make_agent):
    settings = dict(bonus="e3b", normalize_bonus=False, reward="intrinsic", updates_per_step=3.0, n_step=1)
    agent, calls = make_agent("dqn", **settings), []

    def count_calls(obs, action, next_obs, first):
        calls.append(first)
        return torch.full(first.shape, float(len(calls))), {"calls": torch.tensor(len(calls))}

    agent.stack.rewards.bonus = count_calls
    assert agent.train(12).metrics[-1]["calls"] == 12
    assert [bool(first.all()) for first in calls] == [step % 5 == 0 for step in range(12)]
    sample = agent.stack.checkpoint_registry.trees["replay"].sample(agent.stack.random("test"), 200, 1)
    rewards = agent.stack.rewards(sample)[0].reward
    assert set(rewards.flatten().tolist()) == set(range(1, 12))
    assert torch.equal((rewards - 1) % 5 + 1, sample.length)


def test_dqn_lifelong_count_uses_current_visits(make_agent):
    settings = dict(bonus="count", scope="life", normalize_bonus=False, reward="intrinsic", n_step=1)
    stack = make_agent("dqn", "DeepSea-2", **settings, updates_per_step=3.0).train(10).stack
    sample = stack.checkpoint_registry.trees["replay"].sample(stack.random("test"), 200, 1)
    for rewards, length in zip(stack.rewards(sample)[0].reward, sample.length, strict=True):
        # Each of 4 environments has begun 5 episodes, with a step to one of two cells.
        counts = (rewards[length == 1] ** -2).round().unique().tolist()
        assert counts == [10] or sum(counts) == 20


def test_missing_stored_bonus_is_rejected(make_agent):
    agent = make_agent("a2c", bonus="count")
    batch = agent.stack.rollout(agent.policy.sample, 2)()
    with pytest.raises(ValueError, match=r"keep `batch\.bonus`"):
        agent.stack.rewards(batch._replace(bonus=None))
