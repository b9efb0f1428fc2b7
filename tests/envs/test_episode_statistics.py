import math
from dataclasses import replace

import pytest
import torch

from curiobench.envs.contract import Step
from curiobench.envs.episode_statistics import EpisodeStatistics
from curiobench.envs.tasks.registry import TASKS

CPU = torch.device("cpu")


def make_steps(shape, **overrides):
    flags = {name: torch.zeros(shape, dtype=torch.bool) for name in ("terminated", "truncated", "life_lost")}
    return Step(
        **dict.fromkeys(Step._fields, torch.zeros(shape))
        | {"position": None, "success": None}
        | flags
        | overrides
    )


@pytest.mark.parametrize("block_size", [1, 7, 70])
def test_totals_match_reference_for_any_block_size(make_test_envs, play_randomly, block_size):
    envs = make_test_envs("CartPole-v1", "tensor", time_limit=25)
    history = [step for _, _, step in play_randomly(envs, 70)]
    episode_statistics = EpisodeStatistics(TASKS["CartPole-v1"], 2, CPU)
    for start in range(0, 70, block_size):
        *fields, _position, _success = zip(*history[start : start + block_size], strict=True)
        episode_statistics.add(Step(*(torch.stack(x, 1) for x in fields)))

    assert episode_statistics.steps == 210
    for seed in range(2):
        lengths, current_lengths, first_success = [], [0, 0, 0], None
        for step_number, step in enumerate(history, 1):
            if first_success is None and step.truncated[seed].any():
                first_success = [3 * step_number, len(lengths) + 1]
            for env in range(3):
                current_lengths[env] += 1
                if step.terminated[seed, env] or step.truncated[seed, env]:
                    lengths.append(current_lengths[env])
                    current_lengths[env] = 0
        assert episode_statistics.totals[seed].tolist() == [len(lengths), sum(lengths), sum(lengths), 210]
        assert episode_statistics.first_success[seed].tolist() == (first_success or [math.inf] * 2)
    assert episode_statistics.first_success.isfinite().any()


@pytest.mark.parametrize(("success", "step_number"), [("truncated", 2), ("terminated", 3), ("reward", 4)])
def test_first_success_uses_task_criterion(success, step_number):
    episode_statistics = EpisodeStatistics(replace(TASKS["Pong-v5"], success=success), 2, CPU)
    batch = make_steps((2, 5, 3))
    batch = batch._replace(score=torch.zeros(2, 5, 3))
    batch.truncated[0, 1, 0] = batch.terminated[0, 2, 1] = True
    batch.score[0, 0, 0], batch.score[0, 3, 2] = -1, 5
    episode_statistics.add(batch)
    episode_statistics.add(batch)
    assert episode_statistics.first_success.tolist() == [
        [3 * step_number, step_number - 1],
        [math.inf, math.inf],
    ]


def test_totals_use_raw_score_and_ignore_life_loss():
    episode_statistics = EpisodeStatistics(TASKS["MsPacman-v5"], 1, CPU)
    score = torch.full((1, 2, 1), 10.0)
    episode_statistics.add(make_steps((1, 2, 1), score=score, reward=score.sign(), life_lost=score > 0))
    assert episode_statistics.totals.tolist() == [[0, 0, 0, 20]]


def test_coverage_and_max_position():
    episode_statistics = EpisodeStatistics(TASKS["MountainCar-v0"], 2, CPU)
    next_obs = torch.tensor([[[-1.2, -0.07], [0.6, 0.07], [-1.1, 0.001]], [[-0.5, 0.001]] * 3])
    episode_statistics.add(make_steps((2, 1, 3), next_obs=next_obs[:, None]))
    episode_statistics.add(make_steps((2, 1, 1), next_obs=next_obs[:, None, :1]))
    assert episode_statistics.visited.nonzero().tolist() == [[0, 0], [0, 30], [0, 399], [1, 150]]
    assert episode_statistics.max_position.tolist() == pytest.approx([0.6, -0.5])


def test_coverage_decodes_angle_from_cosine_and_sine():
    episode_statistics = EpisodeStatistics(TASKS["Pendulum-v1"], 1, CPU)
    episode_statistics.add(make_steps((1, 1, 1), next_obs=torch.tensor([[[[math.cos(2), math.sin(2), -8]]]])))
    assert episode_statistics.visited.nonzero().tolist() == [[0, 16 * 20]]


@pytest.mark.parametrize("backend", ["envpool", "tensor"])
def test_minigrid_coverage_counts_visited_squares(make_test_envs, play_randomly, backend):
    name = "MiniGrid-ObstructedMaze-1Dlhb-v0"
    episode_statistics = EpisodeStatistics(TASKS[name], 2, CPU)
    for _, _, step in play_randomly(make_test_envs(name, backend, num_envs=40, time_limit=3), 30):
        episode_statistics.defer(step)
    episode_statistics.flush_deferred_steps()
    # Three steps reach only the first of the two rooms, which is 4 x 4.
    assert episode_statistics.visited.view(2, 9, 4).tolist() == [[[1] * 4] * 4 + [[0] * 4] * 5] * 2


@pytest.mark.parametrize("block_size", [1, 7, 120])
def test_episodes_to_learn_is_first_above_success_share(block_size):
    # Two-step episodes in two environments. A success rate of exactly 0.1 is too low, and later failures are ignored.
    successful_episodes = {0: [0], 1: [9, 19, 20], 2: [9, 19], 3: [], 4: [*range(100, 120)]}
    batch = make_steps((5, 120, 2), score=torch.full((5, 120, 2), -0.005))
    batch.terminated[:, 1::2] = True
    for seed, episodes in successful_episodes.items():
        for episode in episodes:
            batch.score[seed, episode // 2 * 2 + 1, episode % 2] = 0.995
    episode_statistics = EpisodeStatistics(TASKS["DeepSea-2"], 5, CPU)
    for start in range(0, 120, block_size):
        episode_statistics.add(
            Step(*(None if x is None else x[:, start : start + block_size] for x in batch))
        )
    assert episode_statistics.episodes_to_learn.tolist() == [2, 22, math.inf, math.inf, 112]
