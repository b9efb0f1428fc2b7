"""`BonusRewards`: how a bonus is normalised, weighted and combined with the environment's reward."""

import itertools

import optree
import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.runtime import bonus_rewards
from curiobench.bench.input_errors import InputError

EXACT = dict(rtol=0, atol=0)
parametrize_learners = pytest.mark.parametrize("algo", ["a2c", "ppo", "reinforce", "dqn"])
parametrize_bonus_scales = pytest.mark.parametrize("bonus_scale", ["rms", "batch", "returns", "minmax"])


def scramble_score(raw_step):
    return raw_step._replace(score=(raw_step.next_obs[..., 0] * 1000).round() % 3 - 1)


def apply_bonus_rewards(stack, batches, bonus_function, hybrid=False, shuffled=False, **settings):
    """Pass `batches` through `BonusRewards` with the bonus `bonus_function(next_obs)`, and return the last result."""
    config = bonus_rewards.Config(**dict(bonus_weight=1.0, normalize_bonus=True) | settings)
    rewards = bonus_rewards.BonusRewards(
        config, stack, lambda *x: (bonus_function(x[2]), {}), hybrid=hybrid, shuffled=shuffled
    )
    return [rewards(batch)[0] for batch in batches][-1]


def compute_feature_bonus(obs):
    return obs[..., 0].abs()


@pytest.fixture
def stack_and_batches(make_agent):
    """A stack, and two of its batches. The second has both terminated and truncated episodes."""
    agent = make_agent("random", time_limit=15)
    collect = agent.stack.rollout(agent.policy, 30)
    batches = [collect(), collect()]
    assert batches[1].terminated.any() and batches[1].truncated.any()
    return agent.stack, batches


@parametrize_learners
@pytest.mark.parametrize("reward", ["intrinsic", "hybrid"])
def test_only_intrinsic_learner_ignores_score(make_agent, algo, reward):
    settings = dict(reward=reward, cut_at_points=True)
    unmodified = make_agent(algo, **settings).train(6)
    scrambled = make_agent(algo, **settings).patch_steps(scramble_score).train(6)
    is_equal = all(map(torch.equal, unmodified.take_snapshot().values(), scrambled.take_snapshot().values()))
    assert is_equal == (reward == "intrinsic")


@parametrize_learners
@pytest.mark.parametrize("bonus", ["icm", "rnd", "shuffled", "e3b"])
def test_hybrid_at_zero_weight_equals_extrinsic(make_agent, algo, bonus):
    extrinsic = make_agent(algo).train(6).take_snapshot()
    zero_weight = make_agent(algo, bonus=bonus, bonus_weight=0.0).train(6).take_snapshot()
    assert_close(zero_weight, extrinsic, **EXACT)
    hybrid = make_agent(algo, bonus=bonus).train(6).take_snapshot()
    assert not all(map(torch.equal, hybrid.values(), extrinsic.values()))


def test_hybrid_adds_weighted_normalized_bonus(stack_and_batches):
    stack, batches = stack_and_batches
    raw_bonus = torch.cat([compute_feature_bonus(batch.next_obs) for batch in batches], 1)
    bonus = 0.3 * raw_bonus[:, 30:] / raw_bonus.square().mean((1, 2), keepdim=True).sqrt()
    actual = apply_bonus_rewards(stack, batches, compute_feature_bonus, hybrid=True, bonus_weight=0.3)
    assert_close(actual, batches[1]._replace(reward=batches[1].reward + bonus))


@parametrize_bonus_scales
@pytest.mark.parametrize("center", [False, True])
def test_bonus_scale_matches_formula(stack_and_batches, bonus_scale, center):
    stack, batches = stack_and_batches
    actual = apply_bonus_rewards(
        stack, batches, compute_feature_bonus, bonus_scale=bonus_scale, center_bonus=center
    ).reward
    for seed, seed_rewards in enumerate(actual):
        raw_bonus = [compute_feature_bonus(batch.next_obs[seed]).double() for batch in batches]
        earlier, last = (x - center * x.mean() for x in raw_bonus)
        sums = list(itertools.accumulate(torch.cat(raw_bonus), lambda total, step: 0.99 * total + step))
        expected = dict(
            rms=last / torch.cat([earlier, last]).square().mean().sqrt(),
            batch=last / last.square().mean().sqrt(),
            returns=last / torch.stack(sums).std(correction=0),
            minmax=(last if center else last - last.min()) / (last.max() - last.min()),
        )
        assert_close(seed_rewards, expected[bonus_scale].float())


def test_centering_without_normalization_preserves_scale(stack_and_batches):
    raw_bonus = compute_feature_bonus(stack_and_batches[1][1].next_obs)
    actual = apply_bonus_rewards(
        *stack_and_batches, compute_feature_bonus, center_bonus=True, normalize_bonus=False
    )
    assert_close(actual.reward, raw_bonus - raw_bonus.mean((1, 2), keepdim=True))


@parametrize_bonus_scales
@pytest.mark.parametrize("scale", [100, 1e-6])
def test_normalization_is_scale_invariant(stack_and_batches, bonus_scale, scale):
    scaled = apply_bonus_rewards(
        *stack_and_batches, lambda obs: scale * compute_feature_bonus(obs), bonus_scale=bonus_scale
    )
    assert_close(
        scaled, apply_bonus_rewards(*stack_and_batches, compute_feature_bonus, bonus_scale=bonus_scale)
    )


@parametrize_bonus_scales
def test_normalization_ignores_env_order(stack_and_batches, bonus_scale):
    stack, batches = stack_and_batches
    flipped = [optree.tree_map(lambda x: x.flip(2), batch) for batch in batches]
    actual = apply_bonus_rewards(stack, flipped, compute_feature_bonus, bonus_scale=bonus_scale)
    expected = apply_bonus_rewards(stack, batches, compute_feature_bonus, bonus_scale=bonus_scale)
    assert_close(actual.reward.flip(2), expected.reward)


@parametrize_bonus_scales
def test_zero_bonus_stays_zero(stack_and_batches, bonus_scale):
    actual = apply_bonus_rewards(*stack_and_batches, lambda obs: 0 * obs[..., 0], bonus_scale=bonus_scale)
    assert not actual.reward.any()


@parametrize_bonus_scales
def test_centered_constant_bonus_is_zero(stack_and_batches, bonus_scale):
    actual = apply_bonus_rewards(
        *stack_and_batches, lambda obs: 0 * obs[..., 0] + 0.7, bonus_scale=bonus_scale, center_bonus=True
    )
    assert actual.reward.abs().max() < 1e-3


@parametrize_learners
def test_bonus_weight_decays_linearly(make_agent, algo):
    settings = dict(bonus="rnd", normalize_bonus=False, bonus_weight=2.0, final_bonus_weight=0.25, steps=96)
    agent = make_agent(algo, **settings).train(2)
    for _ in range(5):
        (metrics,) = agent.train(1).metrics
        weight = 2 - 1.5 * min(agent.stack.steps / 96, 1)
        assert_close(metrics["intrinsic_reward"], weight * metrics["raw_bonus"])


def test_dqn_rejects_returns_scale(make_agent):
    with pytest.raises(InputError, match="needs whole rollouts"):
        make_agent("dqn", bonus="count", bonus_scale="returns")


def test_intrinsic_reward_clears_episode_ends_after_computing_bonus(stack_and_batches):
    stack, (_, batch) = stack_and_batches
    batch = batch._replace(life_lost=batch.length == 3)
    actual = apply_bonus_rewards(stack, [batch], compute_feature_bonus, normalize_bonus=False)
    assert_close(actual.reward, compute_feature_bonus(batch.next_obs))
    assert not (actual.terminal | actual.done).any()
    assert torch.equal(actual.next_obs, torch.cat([batch.obs[:, 1:], stack.env_groups[0].obs[:, None]], 1))
    episodic = apply_bonus_rewards(
        stack, [batch], compute_feature_bonus, normalize_bonus=False, episodic_intrinsic=True
    )
    assert_close(episodic, batch._replace(reward=actual.reward))


@parametrize_learners
@pytest.mark.parametrize("episodic", [False, True])
def test_value_of_constant_bonus_at_episode_end(make_probe_agent, algo, episodic):
    settings = dict(hidden=(), standardize_obs=False, reward_scale=1.0, gamma=0.5, learning_rate=0.05)
    agent = make_probe_agent(
        algo, lambda *_: 9, reward="intrinsic", episodic_intrinsic=episodic, steps=3200, **settings
    )
    agent.stack.rewards.bonus = lambda obs, *_: (torch.ones(obs.shape[:2]), {})
    policy, start = agent.train(150).policy, torch.eye(2)[:1].expand(2, 1, 2)
    value = policy.compute_q(start).amax(-1) if algo == "dqn" else policy.value(start)
    expected = 1.0 if episodic or algo == "reinforce" else 2.0  # Monte-Carlo returns need episode ends
    assert_close(value, torch.full((2, 1), expected), rtol=0, atol=0.1)


@parametrize_bonus_scales
@pytest.mark.parametrize("shuffle_option", ["shuffled", "shuffle_bonus"])
def test_shuffle_permutes_bonuses_within_each_seed(stack_and_batches, bonus_scale, shuffle_option):
    unshuffled, shuffled = (
        apply_bonus_rewards(
            *stack_and_batches, compute_feature_bonus, bonus_scale=bonus_scale, **{shuffle_option: flag}
        ).reward.flatten(1)
        for flag in (False, True)
    )
    assert_close(shuffled.sort().values, unshuffled.sort().values)
    assert (shuffled == unshuffled).float().mean() < 0.05


def test_dqn_computes_bonus_at_sampling_time(make_agent):
    settings = dict(normalize_bonus=False, gamma=0.0, reward_scale=1.0, center_values=False)
    agent = make_agent("dqn", reward="intrinsic", **settings).train(20)
    agent.stack.rewards.bonus = lambda obs, *_: (torch.full(obs.shape[:2], 1000.0), {})
    (metrics,) = agent.train(1).metrics
    assert_close(metrics["td_loss"], 1000 - metrics["q_value"] - 0.5)
