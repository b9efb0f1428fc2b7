"""Measures EnvPool's tasks in their reference packages, for references.csv.

With those packages installed, `python tests/envs/conformance/references.py [PACKAGE...]` prints the table's rows.
PACKAGE is a key of LOADERS.
"""

import contextlib
import csv
import importlib
import importlib.metadata
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import optree

from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.spaces import Actions

STEP_COUNT = 10
# Entry points that need mujoco-py, MuJoCo 2 or Flax. Another id of the same task may be available.
UNAVAILABLE = re.compile(r"MujocoPy|_v[23]:|pusher_v4|tabular")


class Reference(NamedTuple):
    """Statistics of the first STEP_COUNT steps of episodes that all take the actions of `sample_actions`."""

    task: str
    distribution: str
    version: str
    time_limit: int | None
    seed_dependent: bool
    return_mean: float
    return_std: float


def get_episode_count(task_id):
    """Return the sample size for a seed-dependent task. MyoHand's random starts vary too much for the usual one."""
    return 32 if task_id.startswith("MyoHand") else 8


def read_references():
    with Path(__file__).with_suffix(".csv").open() as file:
        _, *rows = csv.reader(file)
    return {
        task: Reference(
            task, name, version, int(limit) if limit else None, seeded == "True", *map(float, rest)
        )
        for task, name, version, limit, seeded, *rest in rows
    }


def sample_actions(continuous, action_count):
    generator = np.random.default_rng(0)
    if continuous:
        return generator.uniform(-1, 1, (STEP_COUNT, action_count)).astype(np.float32)
    return generator.integers(action_count, size=STEP_COUNT)


def make_registry_loader(module):
    """Return a function that imports `module` and makes the env of one of a task's ids, with its time limit."""

    def load_env(task_ids):
        importlib.import_module(module)
        for task_id in sorted(task_ids, reverse=True):
            spec = gymnasium.registry.get(task_id)
            if spec and isinstance(spec.entry_point, str) and not UNAVAILABLE.search(spec.entry_point):
                env = gymnasium.make(task_id, disable_env_checker=True)
                return env, spec.max_episode_steps
        return None, None

    return load_env


def load_highway(task_ids):
    env, time_limit = make_registry_loader("highway_env")(task_ids)
    config = env.unwrapped.config
    if time_limit is None and "duration" in config:  # in seconds
        time_limit = config["duration"] * config["policy_frequency"]
    return env, time_limit


def load_metaworld(task_ids):
    from metaworld.env_dict import ALL_V3_ENVIRONMENTS

    classes = {name.replace("-", ""): cls for name, cls in ALL_V3_ENVIRONMENTS.items()}
    env = classes[task_ids[0].removeprefix("MetaWorld/").replace("-", "").lower()]()
    # Without these, the package samples the goal once, in `set_task`.
    env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
    env.seed(0)
    return env, env.max_path_length


class ControlSuiteEnv:
    def __init__(self, env):
        self.env, spec = env, env.action_spec()
        self.action_space = gymnasium.spaces.Box(spec.minimum, spec.maximum, spec.shape, np.float64)

    def reset(self, seed):
        self.env.task.random.seed(seed)
        return self.env.reset().observation, {}

    def step(self, action):
        step = self.env.step(action)
        return step.observation, step.reward, step.last(), False, {}


def load_control_suite(task_ids):
    from dm_control import suite

    name = task_ids[0].removesuffix("-v1").lower()
    domain, task = next(pair for pair in suite.ALL_TASKS if "".join(pair).replace("_", "").lower() == name)
    env = suite.load(domain, task, {"random": 0})
    return ControlSuiteEnv(env), round(env._step_limit) if math.isfinite(env._step_limit) else None


def load_jumanji(task_ids):
    import jumanji
    from jumanji.wrappers import JumanjiToGymWrapper, MultiToSingleWrapper

    if task_ids[0] == "Sokoban-v0":  # it would download its levels
        return None, None
    env = jumanji.make(task_ids[0])
    time_limit = getattr(env, "time_limit", None)
    return JumanjiToGymWrapper(MultiToSingleWrapper(env) if env.reward_spec.shape else env), time_limit


# By EnvPool's package: the reference's distribution, and a function from a task's ids to its env and time limit.
LOADERS = {
    "mujoco.gym": ("gymnasium", make_registry_loader("mujoco")),
    "box2d": ("gymnasium", make_registry_loader("Box2D")),
    "toy_text": ("gymnasium", make_registry_loader("gymnasium")),
    "highway": ("highway-env", load_highway),
    "mujoco.myosuite": ("myosuite", make_registry_loader("myosuite")),
    "mujoco.robotics": ("gymnasium-robotics", make_registry_loader("gymnasium_robotics")),
    "mujoco.metaworld": ("metaworld", load_metaworld),
    "mujoco.dmc": ("dm-control", load_control_suite),
    "jumanji": ("jumanji", load_jumanji),
}


def run_episode(env, seed):
    """Return the total reward of up to STEP_COUNT steps, and one array of their observations and that total."""
    actions = Actions(env.action_space)
    observations, episode_return = [env.reset(seed=seed)[0]], 0.0
    for action in actions(sample_actions(actions.continuous, actions.count)):
        observation, reward, terminated, truncated, _ = env.step(action if action.ndim else action.item())
        observations.append(optree.tree_map(np.array, observation))
        episode_return += float(reward)
        if terminated or truncated:
            break
    leaves = [np.ravel(leaf) for leaf in optree.tree_leaves([observations, episode_return])]
    numeric_leaves = [leaf for leaf in leaves if leaf.dtype.kind != "U"]  # excludes mission text
    return episode_return, np.concatenate(numeric_leaves)


def measure_reference(task_id):
    """Return the `Reference` of `task_id`, or None if the reference package does not have the task."""
    distribution, load_env = LOADERS[envpool.list_registered_tasks()[task_id][0]]
    env, time_limit = load_env(envpool.get_aliases(task_id))
    return None if env is None else measure_env(task_id, distribution, env, time_limit)


def measure_env(task_id, distribution, env, time_limit):
    (first_return, first), (second_return, second) = run_episode(env, 0), run_episode(env, 1)
    seed_dependent = first.shape != second.shape or not np.allclose(first, second, atol=1e-5)
    returns = [first_return, second_return]
    if seed_dependent:
        returns += [run_episode(env, seed)[0] for seed in range(2, get_episode_count(task_id))]
    mean, std = (float(f"{value:.6g}") for value in (np.mean(returns), np.std(returns, ddof=1)))
    version = importlib.metadata.version(distribution)
    return Reference(task_id, distribution, version, time_limit, seed_dependent, mean, std)


def print_references(packages):
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(Reference._fields)
    for package in packages:
        for task_id, entry in envpool.list_registered_tasks().items():
            if entry == (package, 1) and task_id == envpool.get_aliases(task_id)[0]:
                with contextlib.redirect_stdout(sys.stderr):  # MyoSuite prints a banner
                    reference = measure_reference(task_id)
                if reference:
                    writer.writerow(reference)


if __name__ == "__main__":
    print_references(sys.argv[1:] or LOADERS)
