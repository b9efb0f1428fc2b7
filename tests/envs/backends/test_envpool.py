"""The EnvPool simulator, and its workarounds for EnvPool's behaviour."""

import subprocess
import sys

import envpool
import numpy as np
import pytest
import torch

from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.registry import TASKS


@pytest.mark.parametrize(("game", "lives"), [("Breakout-v5", 5), ("MsPacman-v5", 3)])
def test_episode_return_is_raw_score_of_whole_game(make_test_envs, play_randomly, game, lives):
    seed = int(derive_environment_keys([1], 1, evaluation=False)) % 2**31
    reference_pool = envpool.make_gymnasium(game, num_envs=1, num_threads=1, seed=[seed])
    reference_pool.reset()
    total_score, rewards, lives_lost = 0, set(), 0
    for _, action, step in play_randomly(make_test_envs(game, seeds=[1], num_envs=1), 3000, [1]):
        frames, score, terminated, _, _ = reference_pool.step(action[0].numpy())
        total_score, lives_lost = total_score + score[0], lives_lost + int(step.life_lost)
        rewards.add(float(step.reward))
        assert np.array_equal(step.next_obs[0], frames)
        assert (float(step.episode_return), bool(step.terminated)) == (total_score, terminated[0])
        if terminated[0]:
            break
        assert torch.equal(step.obs, step.next_obs)  # a lost life resets nothing
    assert step.terminated
    assert lives_lost == lives
    assert rewards == {0, 1}
    assert total_score >= (100 if game == "MsPacman-v5" else 1)


def test_lives_reset_each_game(make_test_envs, play_randomly):
    lives_lost, game_count = 0, 0
    for _, _, step in play_randomly(make_test_envs("Breakout-v5", seeds=[0], num_envs=1), 700, [0]):
        lives_lost += int(step.life_lost)
        if step.terminated:
            assert lives_lost == 5
            lives_lost, game_count = 0, game_count + 1
    assert game_count >= 2


def test_pong_reports_no_life_loss(make_test_envs, play_randomly):
    steps = [step for _, _, step in play_randomly(make_test_envs("Pong-v5", seeds=[0], num_envs=1), 150, [0])]
    assert any(step.score != 0 for step in steps)
    assert not any(step.terminated or step.truncated or step.life_lost for step in steps)


def test_sticky_actions_are_off_by_default(make_test_envs, play_randomly):
    def collect_frames(**options):
        envs = make_test_envs("Pong-v5", seeds=[0], num_envs=1, **options)
        return torch.stack([step.obs for _, _, step in play_randomly(envs, 40, [0])])

    assert TASKS["Pong-v5"].protocol["sticky_actions"] == 0
    assert not torch.equal(collect_frames(), collect_frames(sticky_actions=0.25))


def test_difference_preprocessing_matches_pong_screen(make_test_envs, play_randomly):
    seed = int(derive_environment_keys([0], 1, evaluation=False)) % 2**31
    reference_pool = envpool.make_gymnasium("Pong-v5", num_envs=1, seed=[seed], img_height=210, img_width=160)
    reference_pool.reset()
    envs = make_test_envs("Pong-v5", seeds=[0], num_envs=1, preprocessing="difference")
    assert not envs.obs.any()
    changed_pixel_count = 0
    # 150 steps are enough for the score above the court to change.
    for _, action, step in play_randomly(envs, 150, [0]):
        court = reference_pool.step(action[0].numpy())[0][0, -2:, 34:194]
        previous_frame, current_frame = (court != 87).reshape(2, 80, 2, 80, 2).any((2, 4)).astype(int)
        assert np.array_equal(step.obs[0, 0, 0], 255 * (current_frame - previous_frame))
        changed_pixel_count += int(step.obs.count_nonzero())
    assert changed_pixel_count > 1000


def test_action_subset_keeps_given_order(make_test_envs, play_randomly):
    full_envs = make_test_envs("Pong-v5", num_envs=1)
    subset_envs = make_test_envs("Pong-v5", num_envs=1, action_subset=(3, 0, 2))
    assert (full_envs.spaces.actions, subset_envs.spaces.actions) == (6, 3)
    for _, action, step in play_randomly(subset_envs, 40):
        assert torch.equal(step.obs, full_envs.step(torch.tensor([3, 0, 2])[action]).obs)
    with pytest.raises(ValueError, match="from 0 to 2"):
        subset_envs.step(torch.full((2, 1), 3))


def test_adjacent_seeds_share_no_environment(make_test_envs):
    initial_obs = make_test_envs("CartPole-v1", seeds=(1, 2, 3), num_envs=16).obs.flatten(0, 1)
    assert len(initial_obs.unique(dim=0)) == 48


def test_thread_count_does_not_change_results(make_test_envs, play_randomly):
    def collect_obs(threads):
        envs = make_test_envs("CartPole-v1", num_envs=600, threads=threads)
        return torch.stack([step.obs for _, _, step in play_randomly(envs, 40)])

    assert torch.equal(collect_obs(3), collect_obs(1))


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
@pytest.mark.parametrize(
    "action",
    [torch.full((2, 3), 2), torch.full((2, 3), -1), torch.full((2, 3), 0.5), torch.zeros(2, 2).long()],
    ids=["high", "negative", "fraction", "shape"],
)
def test_invalid_action_is_rejected_before_simulator(make_test_envs, backend, action):
    envs, valid_action = make_test_envs("CartPole-v1", backend), torch.zeros(2, 3).long()
    envs.step(valid_action)  # EnvPool checks shapes on the first call only
    with pytest.raises(ValueError, match="actions"):
        envs.step(action)
    assert (envs.step(valid_action).length == 2).all()


@pytest.mark.parametrize("backend", ["envpool", "tensor", "gymnasium"])
def test_termination_at_time_limit_is_truncation_only_in_envpool(make_test_envs, backend):
    def run_to_last_step(time_limit):
        envs = make_test_envs("CartPole-v1", backend, seeds=[0], num_envs=1, time_limit=time_limit)
        while not ((step := envs.step(torch.ones(1, 1).long())).terminated or step.truncated):
            pass
        return step

    step = run_to_last_step(int(run_to_last_step(500).length))
    assert (bool(step.terminated), bool(step.truncated)) == (backend != "envpool", True)


@pytest.mark.parametrize("name", ["DoorKey-5x5", "KeyCorridorS3R1"])
def test_minigrid_features_are_unique_per_square_type(make_test_envs, play_randomly, name):
    name, pairs = f"MiniGrid-{name}-v0", set()
    seeds = (derive_environment_keys([0], 16, evaluation=False)[0] % 2**31).tolist()
    reference_pool = envpool.make_gymnasium(name, num_envs=16, num_threads=1, seed=seeds)
    reference_pool.reset()
    for _, action, step in play_randomly(make_test_envs(name, seeds=[0], num_envs=16), 200, [0]):
        raw_obs, _, terminated, truncated, _ = reference_pool.step(action[0].numpy())
        kinds = raw_obs["image"].astype(int) @ (100, 10, 1)
        codes = step.next_obs.view(-1, 16) @ 2.0 ** torch.arange(16)
        pairs |= set(zip(kinds.ravel().tolist(), codes.tolist(), strict=True))
        if (done := terminated | truncated).any():
            reference_pool.reset(done.nonzero()[0].astype(np.int32))
    assert len(pairs) == len({kind for kind, _ in pairs}) == len({code for _, code in pairs}) >= 5


@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-v5", "MiniGrid-MultiRoom-N2-S4-v0"])
def test_inactive_envs_do_not_affect_active_envs(name):
    keys = derive_environment_keys([0, 1], 3, evaluation=True)
    full_envs, masked_envs = (make_envs(TASKS[name], "envpool", keys, threads=2) for _ in range(2))
    is_active = torch.tensor([[False, True, True], [True, False, True]])
    masked_envs.simulator.set_active_envs(is_active)
    for action in torch.randint(2, (60, 2, 3), generator=torch.Generator().manual_seed(0)):
        expected, actual = full_envs.step(action), masked_envs.step(action)
        for a, b in zip(expected, actual, strict=True):
            assert a is b is None or torch.equal(a[is_active], b[is_active])
        assert not actual.next_obs[~is_active].any()


def test_skip_registration_registers_only_used_family():
    script = """
from curiobench.envs.backends.envpool import EnvPoolSimulator, skip_registration
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.registry import TASKS

skip_registration()
EnvPoolSimulator(TASKS["CartPole-v1"], derive_environment_keys([0], 1, evaluation=False), 1).reset()
import envpool
print("Acrobot-v1" in envpool.list_all_envs(), "Pong-v5" in envpool.list_all_envs())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
