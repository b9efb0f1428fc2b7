"""The task registry against the simulators."""

import envpool
import gymnasium
import pytest
import torch
from envpool.registration import registry

from curiobench.bench.training.evaluation import run_first_episodes
from curiobench.envs.streams import Stream, derive_keys
from curiobench.envs.tasks.atari import ATARI_PROTOCOL
from curiobench.envs.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*out of date")


def list_task_names(family):
    return [name for name, task in TASKS.items() if task.family == family]


def list_envpool_ids(package):
    names = [name for name in envpool.list_all_envs() if "/" not in name]  # the others are aliases
    return {name for name in names if registry.specs[name][0] == f"envpool.{package}"}


def test_registry_has_all_envpool_atari_and_classic_tasks():
    assert set(list_task_names("atari")) == list_envpool_ids("atari")
    assert set(list_task_names("classic")) == list_envpool_ids("classic_control")
    for name in list_task_names("atari"):
        assert TASKS[name].time_limit == registry.specs[name][2]["max_episode_steps"]


def test_57_games_have_reference_scores():
    scored_tasks = [task for task in TASKS.values() if getattr(task, "human", None)]
    assert len(scored_tasks) == 57
    assert all(task.human > task.random for task in scored_tasks)
    assert (TASKS["Pong-v5"].random, TASKS["Pong-v5"].human) == (-20.7, 14.6)


@pytest.mark.parametrize(
    "name",
    [
        *list_task_names("classic"),
        *list_task_names("minigrid"),
        *(
            pytest.param(name, marks=[] if name == "Pong-v5" else pytest.mark.slow)
            for name in list_task_names("atari")
        ),
    ],
)
def test_task_matches_envpool(make_test_envs, play_randomly, name):
    task, spec, envs = TASKS[name], envpool.make_spec(name), make_test_envs(name, seeds=[0], num_envs=1)
    ((_, _, step),) = play_randomly(envs, 1, [0])
    assert step.obs.shape[2:] == task.obs_shape
    assert task.time_limit == spec.config.max_episode_steps
    assert task.continuous == isinstance(spec.action_space, gymnasium.spaces.Box)
    if task.family == "atari":
        assert task.actions == envs.spaces.actions
        assert {option: getattr(spec.config, option) for option in ATARI_PROTOCOL} == ATARI_PROTOCOL


@pytest.mark.parametrize("name", [name for name in list_task_names("classic") if name in gymnasium.registry])
def test_task_matches_gymnasium(name):
    task, spec = TASKS[name], gymnasium.spec(name)
    assert task.time_limit == spec.max_episode_steps
    assert spec.reward_threshold in (task.threshold, None)


@pytest.mark.parametrize("name", list_task_names("classic"))
def test_random_and_worst_scores_match_measurement(make_test_envs, name):
    task, envs = TASKS[name], make_test_envs(name, seeds=[0], num_envs=200)

    def sample_action(_, noise):
        return 2 * noise - 1 if task.continuous else (noise[..., 0] * envs.spaces.actions).long()

    *_, returns = run_first_episodes(sample_action, envs, Stream(derive_keys([0], "actions", 1)[:, 0]))
    assert float(returns.mean()) == pytest.approx(task.random, rel=0.1)
    assert task.worst <= returns.min()
    assert task.worst <= task.random < task.threshold


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(
            pytest.param(name, "envpool", marks=[] if "Key" in name else pytest.mark.slow)
            for name in list_task_names("minigrid")
        ),
        ("MiniGrid-DoorKey-5x5-v0", "tensor"),
    ],
)
def test_minigrid_episodes_last_until_time_limit(make_test_envs, name, backend):
    envs, turn_action = make_test_envs(name, backend, seeds=[0], num_envs=1), torch.zeros(1, 1).long()
    while not ((step := envs.step(turn_action)).terminated or step.truncated):
        pass
    assert (int(step.length), bool(step.terminated)) == (TASKS[name].time_limit, False)
