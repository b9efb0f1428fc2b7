"""The interface that every back end implements."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.distributions import uniform_action
from curiobench.algos.runtime.collector import run_steps
from curiobench.algos.runtime.rollout_buffer import RolloutBuffer
from curiobench.algos.runtime.rollout_context import RolloutContext
from curiobench.bench.experiment.cells import configure_task
from curiobench.bench.experiment.task_lookup import find_task
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.episode_statistics import EpisodeStatistics
from curiobench.envs.streams import Stream, derive_environment_keys, derive_keys

BACKENDS = ("envpool", "tensor", "gymnasium")
TIME_LIMIT = 14
CASES = [
    *((name, backend, 0) for name in ("CartPole-v1", "Pendulum-v1") for backend in BACKENDS),
    *(("CartPole-v1", backend, 3) for backend in BACKENDS),
    ("MiniGrid-DoorKey-6x6-v0", "envpool", 0),
    ("MiniGrid-MultiRoom-N2-S4-v0", "envpool", 2),
    ("MiniGrid-DoorKey-6x6-v0", "tensor", 0),
    ("MiniGrid-KeyCorridorS3R3-v0", "tensor", 2),
    ("Pong-v5", "envpool", 0),
    pytest.param("MyWayHome-v1", "vizdoom", 0, marks=pytest.mark.slow),
    *((f"Random{name}-v0", "gymnasium", 0) for name in ("Offset", "Image", "Matrix")),
]
parametrize_cases = pytest.mark.parametrize(("name", "backend", "noisy_tv"), CASES)


def compare_obs(a, b):
    """Return whether observations `a` and `b` differ, for each seed and environment."""
    return (a != b).flatten(2).any(2)


@parametrize_cases
def test_steps_satisfy_contract(make_test_envs, play_randomly, name, backend, noisy_tv):
    task = find_task(name, backend).task
    envs = make_test_envs(name, backend, time_limit=TIME_LIMIT, noisy_tv=noisy_tv)
    shape = (task.obs_shape[0] + noisy_tv, *task.obs_shape[1:])
    assert (envs.spaces.obs_shape, envs.spaces.continuous) == (shape, task.continuous)

    # Read only at the end, since no step may overwrite an earlier one's results.
    history = list(play_randomly(envs, 4 * TIME_LIMIT))
    episode_return, length, expected_obs, changed_on_reset = (
        torch.zeros(2, 3),
        torch.zeros(2, 3),
        history[0][0],
        [],
    )
    for obs, _, step in history:
        for step_obs in (step.obs, step.next_obs):
            assert step_obs.shape == (2, 3, *shape)
            assert step_obs.dtype == (torch.uint8 if task.pixels else torch.float32)
        for scalar in (step.reward, step.score, step.episode_return, step.length):
            assert (scalar.shape, scalar.dtype) == ((2, 3), torch.float32)
        for flag in (step.terminated, step.truncated, step.life_lost):
            assert (flag.shape, flag.dtype) == ((2, 3), torch.bool)

        done = step.terminated | step.truncated
        episode_return, length = episode_return + step.score, length + 1
        assert torch.equal(obs, expected_obs)
        assert torch.equal(step.episode_return, episode_return)
        assert torch.equal(step.length, length)
        assert torch.equal(step.truncated, length == TIME_LIMIT)
        assert torch.equal(step.reward, step.score.sign() if task.family == "atari" else step.score)
        assert not compare_obs(step.obs, step.next_obs)[~done].any()
        changed_on_reset += compare_obs(step.obs, step.next_obs)[done].tolist()
        episode_return, length, expected_obs = episode_return * ~done, length * ~done, step.obs
    assert len(changed_on_reset) >= 24
    # A first observation may equal the previous final one by chance.
    assert sum(changed_on_reset) > 0.8 * len(changed_on_reset)


@parametrize_cases
def test_trajectory_is_independent_of_stack(make_test_envs, play_randomly, name, backend, noisy_tv):
    def collect_obs(seeds):
        envs = make_test_envs(name, backend, seeds, num_envs=2, threads=2, time_limit=5, noisy_tv=noisy_tv)
        return torch.stack([step.obs for _, _, step in play_randomly(envs, 12, seeds)], 1)

    stacked_obs, single_seed_obs = collect_obs((3, 4)), collect_obs((4,))
    assert_close(stacked_obs[1], single_seed_obs[0])
    assert not torch.equal(stacked_obs[0], stacked_obs[1])


@parametrize_cases
def test_two_env_groups_match_one(name, backend, noisy_tv):
    task = replace(configure_task(find_task(name, backend).task, {"noisy_tv": noisy_tv}), time_limit=5)

    def collect_rollout(group_count):
        key_groups = derive_environment_keys([0], 3, evaluation=False).tensor_split(group_count, dim=1)
        groups = [make_envs(task, backend, group_keys.contiguous()) for group_keys in key_groups]
        spaces, episode_statistics = groups[0].spaces, EpisodeStatistics(task, 1, torch.device("cpu"))
        noise = Stream(derive_keys([0], "actions", 1)[:, 0]).uniform(12, 3, spaces.noise)
        buffer = RolloutBuffer(groups, 12, {})
        context = RolloutContext(
            groups, lambda _, noise: uniform_action(spaces, noise), None, None, buffer, episode_statistics
        )
        buffer.replace(*run_steps(context, noise))
        return buffer.to_batch(), episode_statistics.totals

    assert_close(collect_rollout(2), collect_rollout(1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_autoreset_keeps_final_obs_and_uses_no_step(make_test_envs, play_randomly, backend):
    episode_count = 0
    for obs, action, step in play_randomly(make_test_envs("CartPole-v1", backend), 80):
        done = step.terminated
        episode_count += done.sum()
        assert torch.equal(step.next_obs[..., 2].abs() > 0.20944, done)
        assert (step.obs[done].abs() <= 0.05).all()
        # A step spent on a reset would pay nothing and ignore its push.
        assert (step.score == 1).all()
        assert torch.equal(step.next_obs[..., 1] > obs[..., 1], action == 1)
    assert episode_count > 10


@pytest.mark.parametrize("backend", BACKENDS)
def test_continuous_actions_are_clipped_and_nan_is_zeroed(make_test_envs, backend):
    unclipped_envs, clipped_envs = (
        make_test_envs("Pendulum-v1", backend),
        make_test_envs("Pendulum-v1", backend),
    )
    unclipped_action = torch.tensor([[torch.nan, 7, -torch.inf], [0.5, -3, torch.inf]])[..., None]
    clipped_action = torch.tensor([[0, 1, -1], [0.5, -1, 1]])[..., None]
    assert_close(unclipped_envs.step(unclipped_action), clipped_envs.step(clipped_action), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_noisy_tv_only_appends_independent_noise(make_test_envs, play_randomly, backend):
    def collect_obs(noisy_tv):
        envs = make_test_envs("CartPole-v1", backend, noisy_tv=noisy_tv)
        return torch.stack([step.obs for _, _, step in play_randomly(envs, 100)])

    clean_obs, noisy_obs = collect_obs(0), collect_obs(8)
    noise = noisy_obs[..., 4:]
    assert torch.equal(noisy_obs[..., :4], clean_obs)
    assert noise.mean().abs() < 0.06
    assert (noise.std() - 1).abs() < 0.06
    assert noise.unique().numel() > 0.99 * noise.numel()


def test_noisy_tv_uses_per_env_stream(make_test_envs, play_randomly):
    envs = make_test_envs("CartPole-v1", time_limit=4, noisy_tv=2)
    noise = Stream(~derive_environment_keys((0, 1), 3, evaluation=False))
    assert torch.equal(envs.obs[..., 4:], noise.normal(2))
    for _, _, step in play_randomly(envs, 10):
        expected_noise = noise.normal(2)
        assert torch.equal(step.obs[..., 4:], expected_noise) and torch.equal(
            step.next_obs[..., 4:], expected_noise
        )


@pytest.mark.parametrize("backend", ["envpool", "tensor"])
@pytest.mark.parametrize(
    ("name", "idle_action"), [("MountainCar-v0", 1), ("Acrobot-v1", 1), ("DoorKey-5x5", 6)]
)
def test_tv_remote_adds_noise_only_after_idle_action(
    make_test_envs, play_randomly, name, idle_action, backend
):
    remote_envs = make_test_envs(name, backend, time_limit=4, noisy_tv=5, tv_remote=True)
    always_on_envs = make_test_envs(name, backend, time_limit=4, noisy_tv=5)
    assert not remote_envs.obs[..., -5:].any()
    idle_truncation_count = 0
    for _, action, step in play_randomly(remote_envs, 60):
        always_on_step, is_idle = always_on_envs.step(action), action == idle_action
        for actual, expected, has_noise in (
            (step.next_obs, always_on_step.next_obs, is_idle),
            (step.obs, always_on_step.obs, is_idle & ~step.truncated),  # an episode starts without noise
        ):
            assert torch.equal(actual[..., :-5], expected[..., :-5])
            assert torch.equal(actual[..., -5:], expected[..., -5:] * has_noise[..., None])
        assert torch.equal(step.score, always_on_step.score)
        idle_truncation_count += int((is_idle & step.truncated).sum())
    assert idle_truncation_count > 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("MountainCar-v0", {}, "requires noisy_tv"),
        *((name, {"noisy_tv": 2}, "has none") for name in ("cartpole", "DeepSea-5", "Dynamic-Obstacles-5x5")),
    ],
)
def test_tv_remote_requires_noisy_tv_and_idle_action(make_test_envs, name, options, message):
    with pytest.raises(ValueError, match=message):
        make_test_envs(name, None, tv_remote=True, **options)


@pytest.mark.parametrize(
    ("name", "backend", "slots"),
    [("KeyCorridorS3R1", "envpool", 49), ("KeyCorridorS3R1", "tensor", 49), ("DeepSea-6", "tensor", 6)],
)
def test_codes_expand_to_uncoded_features(make_test_envs, play_randomly, name, backend, slots):
    task, env_keys = find_task(name, backend).task, derive_environment_keys((0, 1), 3, evaluation=False)
    uncoded, coded = make_test_envs(name, backend), make_envs(task, backend, env_keys, coded=True)
    assert (coded.obs.shape[2:], coded.obs.dtype, uncoded.obs.dtype) == ((slots,), torch.uint8, torch.float32)
    assert uncoded.spaces.obs_shape == coded.spaces.obs_shape == task.obs_shape
    for _, action, step in play_randomly(uncoded, 30):
        coded_step = coded.step(action)
        assert torch.equal(coded.spaces.features(coded_step.obs), step.obs)
        assert torch.equal(coded.spaces.features(coded_step.next_obs), step.next_obs)
