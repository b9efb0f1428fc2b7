import pytest

from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import loader
from curiobench.envs.tasks.registry import TASKS


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("pong", "Pong-v5"),
        ("cartpole-v0", "CartPole-v0"),
        ("cartpole", "CartPole-v1"),
        (" mountain_car ", "MountainCar-v0"),
        ("Ms Pacman", "MsPacman-v5"),
        ("doorkey-5x5", "MiniGrid-DoorKey-5x5-v0"),
    ],
)
def test_task_name_spellings(spelling, name):
    assert find_task(spelling, "envpool").task.name == name


def test_lowercase_task_names_do_not_collide():
    assert [find_task(name.lower(), None).task.name for name in TASKS] == list(TASKS)


@pytest.mark.parametrize(("spelling", "name"), [("A2C", "a2c"), ("random-search", "random_search")])
def test_algorithm_name_spellings(spelling, name):
    assert loader.find_plugin("algorithm", spelling).name == name


@pytest.mark.parametrize(
    ("spelling", "hint"),
    [
        ("Pong-v0", "Pong-v5 --sticky-actions 0.25$"),
        ("ALE/Pong-v5", "Pong-v5 --sticky-actions 0.25$"),
        ("PongNoFrameskip-v4", "is Pong-v5$"),
        ("CartPole-v2", "did you mean 'CartPole-v"),
        ("cartpol", "did you mean 'CartPole'"),
        ("phys2d/CartPole-v1", "--backend gymnasium"),
        ("Antt-v4", "did you mean 'Ant-v4'"),
        ("mine:Maze-v0", "--backend gymnasium"),
    ],
)
def test_unknown_id_error_has_hint(spelling, hint):
    with pytest.raises(InputError, match=hint):
        find_task(spelling, "envpool")


@pytest.mark.parametrize(
    ("kwargs", "backend", "feature_count"),
    [({}, "envpool", 16), ({"size": 8}, "envpool", 64), ({"map_name": "8x8"}, "gymnasium", 64)],
)
def test_backend_is_first_that_accepts_kwargs(kwargs, backend, feature_count):
    task = find_task("frozenlake", None, kwargs=kwargs).task
    assert (task.backends[0], task.obs_shape) == (backend, (feature_count,))


@pytest.mark.parametrize("name", ["Nothing-v0", "nowhere:Nothing-v0"])
def test_unregistered_id_raises_input_error(name):
    with pytest.raises(InputError, match=name):
        find_task(name, "gymnasium")
