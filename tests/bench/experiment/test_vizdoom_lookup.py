"""ViZDoom's ids and `env_kwargs`."""

import pytest
from envpool import list_all_envs
from envpool.registration import registry

from curiobench.bench.experiment.vizdoom_lookup import find_vizdoom_task
from curiobench.bench.input_errors import InputError
from curiobench.envs.tasks.vizdoom import VIZDOOM_REFUSALS, VIZDOOM_TASKS


def test_every_envpool_id_is_offered_or_refused():
    expected = [name for name in list_all_envs() if registry.specs[name][0] == "envpool.vizdoom"]
    assert sorted([*(task.name for task in VIZDOOM_TASKS), *VIZDOOM_REFUSALS]) == sorted(expected)
    assert find_vizdoom_task("CartPole-v1", {}) is None
    with pytest.raises(InputError, match=r"MultiDuel-v1 cannot be used: it is a multi-player"):
        find_vizdoom_task("multi-duel", {})


def test_env_kwargs_set_shape_time_limit_and_protocol():
    task = find_vizdoom_task(
        "mywayhome", {"frame_skip": 2, "img_height": 42, "img_width": 48, "stack_num": 1}
    )
    assert (task.obs_shape, task.frame_stack, task.time_limit) == ((3, 42, 48), 1, 1050)
    assert task.protocol != find_vizdoom_task("mywayhome", {}).protocol
    assert find_vizdoom_task("Basic-v1", {"max_episode_steps": 9}).time_limit == 9


@pytest.mark.parametrize(
    "kwargs", [{"cfg_path": "a.cfg"}, {"max_episode_steps": -5}, {"frame_skip": "4"}, {"stack_num": True}]
)
def test_invalid_env_kwargs_are_refused(kwargs):
    with pytest.raises(InputError, match=f"`[$.]*{next(iter(kwargs))}`"):
        find_vizdoom_task("Basic-v1", kwargs)
