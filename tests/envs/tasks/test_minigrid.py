"""Every MiniGrid task, on each of its back ends, against the `minigrid` package, which defines them."""

import collections
import functools
import itertools
from typing import Any, NamedTuple

import envpool
import gymnasium
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from minigrid.core.actions import Actions
from minigrid.core.constants import COLOR_TO_IDX, DIR_TO_VEC, IDX_TO_COLOR
from minigrid.core.grid import Grid
from minigrid.core.world_object import Key

from curiobench.bench.training.evaluation import run_first_episodes
from curiobench.envs.backends.minigrid_levels import SQUARE_CONTENTS
from curiobench.envs.streams import Stream, derive_keys
from curiobench.envs.tasks.minigrid import KINDS, MINIGRID_TASKS
from curiobench.envs.tasks.registry import TASKS

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

FLOOR, WALL, DOOR, KEY, BALL, BOX, GOAL, LAVA, LOCKED = 1, 2, 4, 5, 6, 7, 8, 9, 2
COLOURED = (DOOR, KEY, BALL, BOX)
CHANNELS = [(FLOOR, 0), (WALL, 0), (DOOR, 0), (DOOR, 1), (DOOR, LOCKED)]
CHANNELS += [(kind, 0) for kind in (KEY, BALL, GOAL, BOX, LAVA)]
DIRECTION_VECTORS = [tuple(move.tolist()) for move in DIR_TO_VEC]
QUICK_TASK_SUBSTRINGS = (
    "DoorKey-5x5",
    "KeyCorridorS3R3",
    "N2-S4",
    "1Dlhb",
    "2Dlh-",
    "LavaGapS5",
    "Obstacles-5x5",
)


def is_quick(task):
    return any(substring in task.name for substring in QUICK_TASK_SUBSTRINGS)


def list_cases(tasks):
    return [
        pytest.param(task.name, backend, marks=[] if is_quick(task) else pytest.mark.slow)
        for task in tasks
        for backend in task.backends
    ]


parametrize_tasks = pytest.mark.parametrize(("name", "backend"), list_cases(MINIGRID_TASKS))


class Level(NamedTuple):
    grid: np.ndarray  # (object, colour, state) for each x and y
    boxed_keys: dict  # the colour of the key in each box that has one, by square
    position: tuple
    direction: int
    state: Any = None  # EnvPool's


def read_levels(name, simulator):
    """Yield the current levels of `simulator`, without EnvPool's extra rooms and with its box colours corrected."""
    task = TASKS[name]
    if not simulator.on_device:
        for state in simulator.pool.debug_states():
            grid, contained = (
                np.reshape(squares, (state.width, state.height, 3))[: task.width, : task.height]
                for squares in (state.grid, state.grid_contains)
            )
            if "ObstructedMaze" in name:
                grid[grid[..., 0] == BOX, 1] = COLOR_TO_IDX["grey"]
            boxed_keys = {
                (x, y): contained[x, y, 1] for x, y in np.argwhere(contained[..., 0] == KEY).tolist()
            }
            yield Level(grid, boxed_keys, tuple(state.agent_pos), state.agent_dir, state)
        return
    kinds = [(*KINDS.get(kind, (0, 0)), COLOR_TO_IDX.get(colour, 0)) for kind, colour, _ in SQUARE_CONTENTS]
    table = np.array(kinds)[:, [0, 2, 1]]
    for content_indices, square, direction in zip(
        *(x[0].tolist() for x in (simulator.grid, simulator.square, simulator.direction)), strict=True
    ):
        boxed_keys = {
            divmod(index, task.height): COLOR_TO_IDX[key]
            for index, content_index in enumerate(content_indices)
            if (key := SQUARE_CONTENTS[content_index][2])
        }
        yield Level(
            table[content_indices].reshape(task.width, -1, 3),
            boxed_keys,
            divmod(square, task.height),
            direction,
        )


def get_objects(reference):
    """Map each occupied position of the `reference` grid to its object."""
    return {divmod(i, reference.width)[::-1]: obj for i, obj in enumerate(reference.grid.grid) if obj}


@functools.cache
def generate_reference_levels(name):
    reference, levels = gymnasium.make(name).unwrapped, []
    for seed in range(200):
        reference.reset(seed=seed)
        boxed_keys = {
            position: obj.contains.encode()[1]
            for position, obj in get_objects(reference).items()
            if obj.contains
        }
        levels.append(
            Level(reference.grid.encode(), boxed_keys, tuple(reference.agent_pos), reference.agent_dir)
        )
    return levels


def find_targets(name, grid):
    """Return a mask of the squares of `grid` that hold the target of the task `name`."""
    kind, colour, _ = grid.transpose(2, 0, 1)
    if "ObstructedMaze" in name:
        return (kind == BALL) & (colour == COLOR_TO_IDX["blue"])
    target_kinds = {"KeyCorridor": BALL, "Memory": BALL, "Pickup": BOX, "Unlock": DOOR, "RedBlue": DOOR}
    target = next((target_kind for substring, target_kind in target_kinds.items() if substring in name), GOAL)
    return np.isin(kind, (BALL, KEY)) if "Memory" in name or "Playground" in name else kind == target


def measure_level(name, level):
    """Return whether `level` is solvable, its door count, its reachable area, and the distance to its target."""
    kind, colour, state = level.grid.transpose(2, 0, 1)
    locked, target, reachable = (kind == DOOR) & (state == LOCKED), find_targets(name, level.grid), np.False_
    for _ in range(locked.sum() + 2):
        key_colours = [
            *colour[reachable & (kind == KEY)],
            *(key for position, key in level.boxed_keys.items() if reachable.ndim and reachable[position]),
        ]
        components = scipy.ndimage.label(
            (kind != WALL) & (kind != LAVA) & ~(locked & ~np.isin(colour, key_colours))
        )[0]
        reachable = components == components[level.position]
    distances = np.abs(np.argwhere(target) - level.position).sum(1)
    return (
        (reachable & target).any(),
        (kind == DOOR).sum(),
        reachable.sum(),
        distances[0] if distances.size else 0,
    )


def extract_traits(name, level):
    """Return the set of the object positions, object counts by colour, and initial agent pose of `level`."""
    level_traits, counts = {("agent", *level.position), ("facing", level.direction)}, collections.Counter()
    level_traits.add(
        ("ahead", level.grid[tuple(np.add(level.position, DIRECTION_VECTORS[level.direction]))][0])
    )
    for x, y in np.argwhere(level.grid[..., 0] != FLOOR).tolist():
        kind, colour, state = level.grid[x, y].tolist()
        level_traits.add((x, y, kind, state))
        if kind in COLOURED:
            counts[kind, colour, state, (x, y) in level.boxed_keys] += 1
    return level_traits | set(counts.items())


def generate_levels(make_test_envs, name, backend, count=100):
    """Return the levels of the first two episodes of `count` environments."""
    envs = make_test_envs(name, backend, seeds=[0], num_envs=count, time_limit=1)
    first = list(read_levels(name, envs.simulator))
    envs.step(torch.zeros(1, count).long())
    return first + list(read_levels(name, envs.simulator))


# The package's wheels lack the patterns that it draws WFC's levels from.
@pytest.mark.parametrize(
    ("name", "backend"), list_cases(trait for trait in MINIGRID_TASKS if "WFC" not in trait.name)
)
def test_levels_are_solvable_and_match_reference_distribution(make_test_envs, name, backend):
    level_samples = generate_levels(make_test_envs, name, backend), generate_reference_levels(name)
    actual, expected = (
        np.array([measure_level(name, level) for level in levels]) for levels in level_samples
    )
    if any("cannot be solved" in note for note in TASKS[name].notes):
        assert 0.7 < actual[:, 0].mean() < 1 and 0.7 < expected[:, 0].mean() < 1
    else:
        assert actual[:, 0].all() and expected[:, 0].all()
    varying = np.ptp(np.concatenate([actual, expected]), axis=0) > 0
    assert (scipy.stats.mannwhitneyu(actual[:, varying], expected[:, varying]).pvalue > 1e-3).all()

    actual, expected = (
        collections.Counter(trait for level in levels for trait in extract_traits(name, level))
        for levels in level_samples
    )
    p_values = {
        trait: scipy.stats.hypergeom.cdf(min(actual[trait], expected[trait]), 400, total, 200)
        for trait, total in (actual + expected).items()
        if abs(actual[trait] - expected[trait]) > 10
    }
    assert not [trait for trait, p_value in p_values.items() if p_value < 1e-3 / len(actual + expected)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [task.name for task in MINIGRID_TASKS if "WFC" in task.name])
def test_wfc_levels_are_solvable_and_distinct(make_test_envs, name):
    levels = generate_levels(make_test_envs, name, "envpool", count=15)
    assert all(measure_level(name, level)[0] for level in levels)
    assert len({level.grid.tobytes() for level in levels}) == 30


@pytest.mark.parametrize("backend", ["envpool", "tensor"])
def test_one_door_maze_ball_positions_match_reference(make_test_envs, backend):
    name = "MiniGrid-ObstructedMaze-1Dlhb-v0"
    actual, expected = (
        {tuple(np.argwhere(find_targets(name, level.grid))[0]) for level in levels}
        for levels in (generate_levels(make_test_envs, name, backend), generate_reference_levels(name))
    )
    assert actual == expected and len(actual) == 11


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniGrid-ObstructedMaze-Full-v0", "MiniGrid-ObstructedMaze-Full-v1"])
def test_envpool_full_maze_still_differs_from_reference(name):
    pool = envpool.make_gymnasium(name, num_envs=50)
    pool.reset()
    envpool_levels = [(np.reshape(state.grid, (16, 16, 3)), state.agent_pos) for state in pool.debug_states()]
    summaries = [
        {(len(set(grid[grid[..., 0] == DOOR, 1])), x // 5, y // 5) for grid, (x, y) in levels}
        for levels in (
            envpool_levels,
            [(level.grid, level.position) for level in generate_reference_levels(name)],
        )
    ]
    assert summaries == [{(4, 2, 1)}, {(6, 1, 1)}]  # the doors' colours, and the agent's room


def test_registry_has_all_supported_envpool_tasks():
    names = {name for name in envpool.list_all_envs() if name.startswith("MiniGrid-")}
    faulty_names = {"MiniGrid-ObstructedMaze-Full-v0", "MiniGrid-ObstructedMaze-Full-v1"}
    assert not faulty_names & TASKS.keys()
    omitted_families = {name.split("-")[1] for name in names - faulty_names - TASKS.keys()}
    assert omitted_families == {"Fetch", "GoToDoor", "GoToObject", "PutNear"}
    for task in MINIGRID_TASKS:
        reference = gymnasium.make(task.name).unwrapped
        assert (task.width, task.height) == (reference.width, reference.height)
        assert task.time_limit == reference.max_steps


def encode_image(image):
    """Return the expected binary features for the reference's observation `image`."""
    kind, colour, state = image.transpose(2, 0, 1)
    kinds = [(kind == channel_kind) & (state == channel_state) for channel_kind, channel_state in CHANNELS]
    coloured = (kind >= DOOR) & (kind <= BOX)
    return np.stack([*kinds, *(coloured & (colour == colour_index) for colour_index in range(6))], -1).ravel()


def load_level(name, reference, level):
    """Start an episode of `reference` on `level`."""
    reference.grid, _ = Grid.decode(level.grid)
    reference.agent_pos, reference.agent_dir = level.position, level.direction
    reference.carrying, reference.step_count = None, 0
    objects = get_objects(reference)
    for position, obj in objects.items():
        obj.cur_pos = position
        if position in level.boxed_keys:
            obj.contains = Key(IDX_TO_COLOR[level.boxed_keys[position]])
    targets = [objects[x, y] for x, y in np.argwhere(find_targets(name, level.grid)).tolist()]
    if "RedBlue" in name:
        reference.blue_door, reference.red_door = sorted(targets, key=lambda door: door.color)
    elif "Memory" in name:
        cue, *choices = targets
        for choice in choices:
            x, y = choice.cur_pos
            adjacent_position = x, y + (1 if y < reference.height // 2 else -1)
            setattr(reference, "success_pos" if choice.type == cue.type else "failure_pos", adjacent_position)
    elif "Dynamic" in name:
        reference.obstacles = [objects[position] for position in get_obstacle_positions(level.state)]
    elif name == "MiniGrid-Unlock-v0":
        (reference.door,) = targets
    elif any(substring in name for substring in ("KeyCorridor", "ObstructedMaze", "Pickup")):
        (reference.obj,) = targets


def get_obstacle_positions(state):
    return [tuple(position) for position in np.reshape(state.obstacle_positions, (-1, 2)).tolist()]


def patch_obstacle_moves(reference, positions):
    """Make `reference` move its obstacles to `positions` on its next step. Fail if a move is invalid."""
    positions = iter(positions)

    def place_obstacle(ball, top, size, max_tries):
        neighbours = itertools.product(
            *(range(start, start + length) for start, length in zip(top, size, strict=True))
        )
        free_positions = [
            position
            for position in neighbours
            if not reference.grid.get(*position) and position != tuple(reference.agent_pos)
        ]
        if (position := next(positions)) not in (free_positions or [ball.cur_pos]):
            # The reference would catch an AssertionError.
            pytest.fail(f"invalid obstacle move from {ball.cur_pos} to {position}")
        if not free_positions:
            raise RecursionError
        reference.put_obj(ball, *position)

    reference.place_obj = place_obstacle


def find_paths(reference, objects):
    """Map each square that the agent can face without a key to the actions that make it face that square."""
    start = (*map(int, reference.agent_pos), reference.agent_dir)
    paths, queue, paths_by_square = {start: []}, collections.deque([start]), {}
    while queue:
        x, y, direction = pose = queue.popleft()
        ahead = x + DIRECTION_VECTORS[direction][0], y + DIRECTION_VECTORS[direction][1]
        paths_by_square.setdefault(ahead, paths[pose])
        successors = {
            (x, y, (direction - 1) % 4): [Actions.left],
            (x, y, (direction + 1) % 4): [Actions.right],
        }
        if (obj := objects.get(ahead)) is None and ahead != getattr(reference, "failure_pos", None):
            successors[*ahead, direction] = [Actions.forward]
        elif obj and obj.type == "door" and not obj.is_locked and not hasattr(reference, "red_door"):
            successors[*ahead, direction] = [Actions.toggle] * (not obj.is_open) + [Actions.forward]
        for next_pose in successors.keys() - paths.keys():
            paths[next_pose] = paths[pose] + successors[next_pose]
            queue.append(next_pose)
    return paths_by_square


def plan_actions(reference, rng):
    """Return the actions to the highest-priority subgoal, using the full state, or random actions if there is none."""
    objects, carried = get_objects(reference), reference.carrying
    locks = {position: obj.color for position, obj in objects.items() if getattr(obj, "is_locked", False)}
    pickup_actions = [Actions.left] * rng.integers(1, 4) + [Actions.drop] if carried else [Actions.pickup]
    doors = [getattr(reference, name, None) for name in ("red_door", "blue_door")]
    next_door = next((door for door in doors if door and not door.is_open), None)
    paths, subgoals = find_paths(reference, objects), []
    for (x, y), path in paths.items():
        obj = objects.get((x, y))
        kind = obj and obj.type
        if kind == "goal" or (x, y) == getattr(reference, "success_pos", None):
            subgoals.append((0, [*path, Actions.forward]))
        elif not obj:
            continue
        elif obj is getattr(reference, "obj", None):
            subgoals.append((0, path + pickup_actions))
        elif obj is next_door or (carried and (carried.type, carried.color) == ("key", locks.get((x, y)))):
            subgoals.append((1, [*path, Actions.toggle]))
        elif obj.can_pickup() and any(
            (x + i, y + j) in locks.keys() - paths.keys() for i, j in DIRECTION_VECTORS
        ):
            subgoals.append((2, path + pickup_actions))
        elif kind == "key" and obj.color in [locks[position] for position in locks.keys() & paths.keys()]:
            subgoals.append((3, path + pickup_actions))
        elif kind == "box" and obj.contains:
            subgoals.append((4, [*path, Actions.toggle]))
    if hasattr(reference, "obstacles"):
        subgoals.append((5, [Actions.left]))  # wait for the obstacles to move
    if not subgoals:
        return list(rng.integers(reference.action_space.n, size=9))
    return min(subgoals, key=lambda subgoal: subgoal[0])[1]


def step_with_reference(name, envs, rng, epsilon):
    """Step `envs` and the reference with the same actions, and assert that their results are equal.

    Yields (reference, action, reward, done). `epsilon` is the probability of starting a sequence of random actions.
    """
    reference, simulator, task = gymnasium.make(name).unwrapped, envs.simulator, TASKS[name]
    assert envs.spaces.actions == reference.action_space.n
    final_states = []
    if has_obstacles := "Dynamic" in name:
        reset_envs = simulator._reset_envs
        simulator._reset_envs = lambda ids: (
            final_states.extend(simulator.pool.debug_states()) or reset_envs(ids)
        )
    while True:
        load_level(name, reference, *read_levels(name, simulator))
        assert np.array_equal(envs.obs[0, 0], encode_image(reference.gen_obs()["image"]))
        actions, terminated, truncated = [], False, False
        while not (terminated or truncated):
            if rng.random() < epsilon:
                actions = list(rng.integers(envs.spaces.actions, size=6))
            action, *actions = (
                plan_actions(reference, rng)
                if has_obstacles and rng.random() > 2 * epsilon
                else actions or plan_actions(reference, rng)
            )
            step = envs.step(torch.tensor([[int(action)]]))
            if has_obstacles:
                state = final_states.pop() if final_states else simulator.pool.debug_states()[0]
                patch_obstacle_moves(reference, get_obstacle_positions(state))
            reference_obs, reward, terminated, truncated, _ = reference.step(action)
            assert np.array_equal(step.next_obs[0, 0], encode_image(reference_obs["image"]))
            assert (float(step.score), bool(step.truncated)) == (pytest.approx(reward, abs=1e-6), truncated)
            assert bool(step.terminated) == (terminated and (simulator.on_device or not truncated))
            x, y = reference.agent_pos
            assert step.position.tolist() == [[[x, task.height - 1 - y]]]
            yield reference, action, reward, terminated or truncated


@parametrize_tasks
def test_steps_match_reference(make_test_envs, name, backend):
    envs, event_counts = make_test_envs(name, backend, seeds=[0], num_envs=1), collections.Counter()
    steps = step_with_reference(name, envs, np.random.default_rng(0), epsilon=0.08)
    for count, (reference, action, reward, done) in enumerate(itertools.islice(steps, 20_000)):
        event_counts.update(["success"] * (reward > 0) + ["done"] * done + [Actions(action).name])
        event_counts[reference.carrying and reference.carrying.type] += 1
        if count >= 600 and event_counts["success" if TASKS[name].success else "done"] >= 3:
            break
    else:
        pytest.fail(f"fewer than 3 qualifying episodes in 20,000 steps: {event_counts}")
    assert all(event_counts[action.name] for action in list(Actions)[: envs.spaces.actions])
    assert event_counts["key"] or not any(
        substring in name for substring in ("Key", "Obstructed", "lock", "Lock")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [task.name for task in MINIGRID_TASKS if task.threshold])
def test_solver_exceeds_threshold(make_test_envs, name):
    envs = make_test_envs(name, seeds=[0], num_envs=1)
    steps = step_with_reference(name, envs, np.random.default_rng(0), epsilon=0)
    returns = list(itertools.islice((reward for *_, reward, done in steps if done), 10))
    assert np.mean(returns) > TASKS[name].threshold


@pytest.mark.slow
@pytest.mark.parametrize("name", [task.name for task in MINIGRID_TASKS])
def test_random_and_worst_scores_match_measurement(make_test_envs, name):
    task = TASKS[name]
    count = 40 if "WFC" in name else min(400, 100_000 // task.time_limit)
    envs = make_test_envs(name, seeds=[0], num_envs=count)

    def sample_action(_, noise):
        return (noise[..., 0] * envs.spaces.actions).long()

    *_, returns = run_first_episodes(sample_action, envs, Stream(derive_keys([0], "actions", 1)[:, 0]))
    # A sample without a success has zero variance, so the expected score sets a lower bound.
    std = max(float(returns.std()), abs(task.random - task.worst) ** 0.5 / 2, 0.05)
    assert float(returns.mean()) == pytest.approx(task.random, abs=0.005 + 3.5 * std / count**0.5)
    assert task.worst == returns.min()
    assert task.worst <= task.random < (task.threshold or 1)


@pytest.mark.parametrize("backend", ["envpool", "tensor"])
def test_success_is_rewarded_only_within_time_limit(make_test_envs, backend):
    name = "MiniGrid-DoorKey-5x5-v0"
    envs = make_test_envs(name, backend, seeds=[0], num_envs=1)
    steps = step_with_reference(name, envs, np.random.default_rng(0), epsilon=0)
    actions = []
    for _, action, _, done in steps:
        actions.append(torch.tensor([[int(action)]]))
        if done:
            break
    for time_limit, score in ((len(actions), 0.1), (len(actions) - 1, 0)):
        envs = make_test_envs(name, backend, seeds=[0], num_envs=1, time_limit=time_limit)
        *earlier_steps, last_step = (envs.step(action) for action in actions[:time_limit])
        assert (float(last_step.score), bool(last_step.truncated)) == (pytest.approx(score), True)
        assert not any(step.terminated or step.truncated for step in earlier_steps)
