"""Every task that `list` shows conforms, and every withdrawn task has the fault that it is refused for."""

import importlib.metadata
import math
from fnmatch import filter as filter_names

import gymnasium
import numpy as np
import pytest
import torch

from curiobench.algos.distributions import uniform_action
from curiobench.bench.cli.listing import format_listing
from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.input_errors import InputError
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import Stream, derive_environment_keys, derive_keys
from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT
from curiobench.envs.tasks.registry import TASKS
from curiobench.envs.tasks.withdrawn import get_fault, read_faults
from tests.envs.conformance import references
from tests.envs.conformance.references import get_episode_count, sample_actions

REFERENCES = references.read_references()
SEED_CHECK_STEPS = 300  # some games are identical until their first random event
# Tasks without a reference measurement that need not differ. DeepSea is deterministic by definition. So is the Atari
# emulator without sticky actions, and in these games different numbers of no-ops can give the same episode.
DETERMINISTIC_PREFIXES = ("DeepSea-", "Backgammon-", "DonkeyKong-", "Hangman-")
# The reference has no time limit, but every episode ends within EnvPool's.
SELF_TERMINATING = ("Merge-v0", "GraphColoring-v1", "Knapsack-v1", "Minesweeper-v0", "TSP-v1")
SAMPLE = (
    *("CartPole-v1", "MiniGrid-Empty-Random-6x6-v0", "DeepSea-5", "Pong-v5", "Basic-v1"),
    *("Hopper-v4", "CartpoleBalance-v1"),
    *("PointMaze_UMaze-v3", "MetaWorld/Reach-v3", "motorFingerReachFixed-v0", "PandaPickCube-v1"),
    *("LunarLander-v3", "FrozenLake-v1", "CoinrunEasy-v0", "Parking-v0", "Sokoban-v0", "Play2048-v1"),
    *("gfootball/academy_empty_goal_close-v1", "Taxi-v4"),
)


def make_env_pair(task, backend):
    """Create one training environment and one evaluation environment of `task`."""
    pair = [derive_environment_keys([0], 1, evaluation=evaluation) for evaluation in (False, True)]
    return make_envs(task, backend, torch.cat(pair, 1))


def measure_returns(envs, episode_count):
    """Return the total rewards of `episode_count` episodes that take the same actions as the reference's."""
    actions, returns = sample_actions(envs.spaces.continuous, envs.spaces.actions), []
    for round_index in range(episode_count // 2):
        if round_index:
            envs.simulator.reset()
        total, active = torch.zeros(1, 2), torch.ones(1, 2, dtype=torch.bool)
        for action in torch.from_numpy(actions):
            step = envs.step(action.expand(1, 2, *action.shape).contiguous())
            total += step.score * active
            active &= ~(step.terminated | step.truncated)
        returns += total[0].tolist()
    return np.array(returns)


def is_seed_dependent(envs, step_count):
    """Return whether two environments that take the same random actions differ within `step_count` steps."""
    noise = Stream(derive_keys([0], "conformance", 1))
    for _ in range(step_count):
        action = uniform_action(envs.spaces, noise.uniform(envs.spaces.noise))
        step = envs.step(torch.cat([action, action], 1))
        if not all(torch.equal(*values[0]) for values in (step.obs, step.next_obs, step.score)):
            return True
    return False


def measure_random_return(task, backend):
    episode_count = 4 if task.pixels else task.eval_episodes
    envs = make_envs(task, backend, derive_environment_keys([0], episode_count, evaluation=True))
    noise = Stream(derive_keys([0], "conformance", episode_count))
    total, active = torch.zeros(1, episode_count), torch.ones(1, episode_count, dtype=torch.bool)
    while active.any():
        envs.simulator.set_active_envs(active)
        step = envs.step(uniform_action(envs.spaces, noise.uniform(envs.spaces.noise)))
        total += step.score * active
        active &= ~(step.terminated | step.truncated)
    return total.mean().item()


def matches_reference_return(mean, std, reference):
    """Return whether `mean` is within five standard errors of the reference's, plus 1% for rounding."""
    standard_error = math.sqrt((std**2 + reference.return_std**2) / get_episode_count(reference.task))
    tolerance = 5 * standard_error + 0.01 * abs(reference.return_mean) + 1e-3
    return abs(mean - reference.return_mean) <= tolerance


def find_reference(task):
    """Return the `Reference` of `task`, or None.

    Gymnasium and minigrid are test dependencies, so the built-in tasks' references are measured here.
    """
    if isinstance(task, envpool.EnvPoolTask):
        return REFERENCES.get(task.canonical_id)
    distribution = {"classic": "gymnasium", "gymnasium": "gymnasium", "minigrid": "minigrid"}.get(task.family)
    # The minigrid wheel lacks WFC's patterns.
    if not distribution or "WFC" in task.name:
        return None
    importlib.import_module(distribution)
    if task.name not in gymnasium.registry:
        return None
    env = gymnasium.make(task.name, disable_env_checker=True)
    time_limit = env.spec.max_episode_steps or env.unwrapped.max_steps
    return references.measure_env(task.name, distribution, env, time_limit)


def find_fault(task, backend, reference):
    """Return the first check that `task` fails, as named in withdrawn_tasks.csv, or None."""
    try:
        envs = make_env_pair(task, backend)
    except RuntimeError:
        return "start"
    expects_seed = reference.seed_dependent if reference else not task.name.startswith(DETERMINISTIC_PREFIXES)
    if expects_seed:
        if not is_seed_dependent(envs, SEED_CHECK_STEPS):
            return "seed"
        envs.simulator.reset()
    if reference:
        returns = measure_returns(envs, get_episode_count(reference.task) if reference.seed_dependent else 2)
        if not matches_reference_return(returns.mean(), returns.std(ddof=1), reference):
            return "reward"
    return None


def check_conformance(name):
    task = find_task(name, None).task
    reference = find_reference(task)
    assert task.name == name or name in envpool.get_aliases(task.name)
    for backend in task.backends:
        assert find_fault(task, backend, reference) is None
        if task.threshold is not None:
            assert measure_random_return(task, backend) < task.threshold
    if reference and name not in SELF_TERMINATING:
        assert task.time_limit == (reference.time_limit or DEFAULT_TIME_LIMIT)


def check_withdrawal(name):
    task = envpool.describe_task(name, {})
    reference = find_reference(task)
    if reference is None and get_fault(name) == "reward":
        pytest.skip("withdrawn by a pattern, and references.csv has only a sample of its tasks")
    assert find_fault(task, "envpool", reference) == get_fault(name)


def list_canonical_ids():
    """Return one id for each single-agent task of EnvPool that is not built in."""
    single_agent_ids = [
        name for name, (_, player_count) in envpool.list_registered_tasks().items() if player_count == 1
    ]
    return sorted({envpool.get_aliases(name)[0] for name in single_agent_ids})


def list_candidate_ids():
    """Return every task that `list` shows or omits, without aliases."""
    gymnasium_ids = [
        name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith("gymnasium.")
    ]
    known_ids = TASKS.keys() | envpool.list_registered_tasks().keys()
    return [*TASKS, *list_canonical_ids(), *(name for name in gymnasium_ids if name not in known_ids)]


def skip_unless_listed(name):
    """Skip the test if `list` omits the task `name`, after asserting that `find_task` rejects it."""
    try:
        is_listed = name in " ".join(format_listing(name)).split()
    except InputError:
        is_listed = False
    if not is_listed:
        with pytest.raises(InputError) as refusal:
            find_task(name, None)
        pytest.skip(str(refusal.value))


@pytest.mark.parametrize("name", SAMPLE)
def test_sample_of_each_family_conforms(name):
    if name.startswith("Coinrun"):  # needs the system's Qt 5
        skip_unless_listed(name)
    check_conformance(name)


@pytest.mark.parametrize("name", ["Sudoku-v0", "Tetris-v0", "myoLegWalk-v0"])
def test_sample_of_withdrawn_tasks_has_recorded_fault(name):
    assert get_fault(name)
    check_withdrawal(name)


def test_sample_covers_every_envpool_family():
    registered_tasks = envpool.list_registered_tasks()
    packages = {registered_tasks[name][0] for name in SAMPLE if name in registered_tasks}
    assert packages == set(envpool.FAMILIES)


def test_every_withdrawal_pattern_matches_a_task():
    names = list(envpool.list_registered_tasks())
    assert [pattern for pattern in read_faults() if not filter_names(names, pattern)] == []


@pytest.mark.slow
@pytest.mark.parametrize("candidate_id", list_candidate_ids())
def test_task_conforms_or_is_refused(candidate_id):
    if get_fault(candidate_id):
        check_withdrawal(candidate_id)
    else:
        skip_unless_listed(candidate_id)
        check_conformance(candidate_id)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", sorted({row.distribution for row in REFERENCES.values()}))
def test_reference_rows_match_installed_package(distribution):
    """Needs the version in references.csv, and the simulator that it imports."""
    rows = [row for row in REFERENCES.values() if row.distribution == distribution]
    installed = {package.version for package in importlib.metadata.distributions(name=distribution)}
    if not (rows := [row for row in rows if row.version in installed]):
        pytest.skip(f"needs {distribution} at the version in references.csv")
    for row in rows:
        try:
            measured = references.measure_reference(row.task)
        except ModuleNotFoundError:  # Gymnasium without MuJoCo or Box2D
            continue
        assert measured.time_limit == row.time_limit, row.task
        assert measured.seed_dependent == row.seed_dependent, row.task
        assert matches_reference_return(measured.return_mean, measured.return_std, row), row.task
