"""Tasks that are described from EnvPool's specs."""

import pytest
import torch

from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.input_errors import InputError
from curiobench.envs.episode_statistics import EpisodeStatistics
from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT


def test_families_cover_all_envpool_packages():
    from envpool.registration import registry

    packages = {path.removeprefix("envpool.") for path, _, _ in registry.specs.values()}
    assert packages - envpool.FAMILIES.keys() == {"atari", "classic_control", "minigrid", "vizdoom"}


@pytest.mark.parametrize(
    ("name", "shape", "continuous", "time_limit"),
    [
        ("HalfCheetah-v4", (17,), True, 1000),
        ("CheetahRun-v1", (17,), True, 1000),
        ("lunarlander", (8,), False, 1000),
        ("Taxi-v3", (500,), False, 200),
        ("CliffWalking-v1", (48,), False, DEFAULT_TIME_LIMIT),
        ("CarRacing-v3", (3, 96, 96), True, 1000),
    ],
)
def test_task_matches_spec(make_test_envs, play_randomly, name, shape, continuous, time_limit):
    task = find_task(name, None).task
    assert (task.obs_shape, task.continuous, task.time_limit) == (shape, continuous, time_limit)
    ((initial_obs, _, step),) = play_randomly(make_test_envs(name), 1)
    assert step.obs.shape == initial_obs.shape == (2, 3, *shape)


def test_continuous_actions_use_simulator_dtype(make_test_envs):
    """HalfCheetah takes float64, and its control cost is 0.1 times the squared action."""
    zero_action_step, max_action_step = (
        make_test_envs("HalfCheetah-v4").step(torch.full((2, 3, 6), x)) for x in (0.0, 1.0)
    )
    assert (max_action_step.next_obs - zero_action_step.next_obs)[..., 11:].mean() > 1  # the joints' speeds


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Hopper-v4", 3800),
        ("Hopper-v3", 3800),  # EnvPool declares Ant's 6,000, and Gymnasium has retired this version
        ("LunarLander-v2", 200),
        ("Humanoid-v4", None),
        ("Pusher-v5", None),
        ("PointMaze_UMaze-v3", None),
        ("AdroitHandDoor-v1", None),
        ("MetaWorld/Reach-v3", None),
    ],
)
def test_threshold_comes_only_from_gymnasium(name, expected):
    assert find_task(name, None).task.threshold == expected


def test_sokoban_samples_its_levels_under_a_new_protocol(make_test_envs):
    assert len(make_test_envs("Jumanji/Sokoban-v0").obs.flatten(0, 1).unique(dim=0)) == 6
    assert find_task("Sokoban-v0", None).task.protocol["levels"] == "sampled"


def test_time_limit_is_enforced_where_envpool_ignores_it(make_test_envs):
    envs = make_test_envs("CliffWalking-v1", time_limit=3)
    steps = [envs.step(torch.zeros(2, 3).long()) for _ in range(6)]
    assert [bool(step.truncated.all()) for step in steps] == [False, False, True] * 2


def test_success_comes_from_simulator_info(make_test_envs):
    """FetchReach's reward is 0 at the goal and -1 elsewhere."""
    task = find_task("FetchReach-v4", None).task
    envs, scores = make_test_envs(task.name, num_envs=1), []
    episode_statistics = EpisodeStatistics(task, 2, torch.device("cpu"))
    feature_slices = {part.path[0]: slice(part.start, part.stop) for part in task.observations.parts}
    for _ in range(20):
        goal_offset = (
            envs.obs[..., feature_slices["desired_goal"]] - envs.obs[..., feature_slices["achieved_goal"]]
        )
        episode_statistics.defer(step := envs.step(torch.nn.functional.pad(5 * goal_offset, (0, 1))))
        scores.append(step.score[:, 0].tolist())
    episode_statistics.flush_deferred_steps()
    expected_steps = [1 + row.index(0) for row in zip(*scores, strict=True)]
    assert episode_statistics.first_success[:, 0].tolist() == expected_steps


@pytest.mark.parametrize(
    ("name", "kwargs", "reason"),
    [
        ("Go9x9-v1", {}, "2 players"),
        ("BabyAI-GoToObj-v0", {}, "mission text"),
        ("MiniGrid-ObstructedMaze-Full-v0", {}, "levels differ"),
        ("Pong-v5", {"mode": 1}, "fixed protocol"),
        ("CheetahRun-v1", {"frame_skp": 2}, "did you mean 'frame_skip'"),
        ("CheetahRun-v1", {"frame_skip": "two"}, "frame_skip of CheetahRun-v1 must be an integer, got 'two'"),
    ],
)
def test_unsupported_task_error_gives_reason(name, kwargs, reason):
    with pytest.raises(InputError, match=reason):
        find_task(name, None, kwargs=kwargs)
