"""MiniGrid: grid worlds with a 7 x 7 partial view, and a reward only on success."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from curiobench.envs.tasks.task import Axis, Task

if TYPE_CHECKING:
    from numpy.typing import NDArray

VIEW = 7
COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
# Each kind of square, with MiniGrid's object and state indices. Each kind is a feature, as is each colour.
KINDS = {
    "floor": (1, 0), "wall": (2, 0), "open door": (4, 0), "closed door": (4, 1), "locked door": (4, 2),
    "key": (5, 0), "ball": (6, 0), "goal": (8, 0), "box": (7, 0), "lava": (9, 0),
}  # fmt: skip
# A square's code is its index in this list.
SQUARES = [
    *((kind, "") for kind in ("unseen", "floor", "wall", "goal", "lava")),
    *(
        (kind, colour)
        for kind in KINDS
        if kind not in ("floor", "wall", "goal", "lava")
        for colour in COLOURS
    ),
]
_CHANNELS = (*KINDS, *COLOURS)
_OBJECT_COUNT, _STATE_COUNT = 11, 3
_WALL, _GOAL = KINDS["wall"][0], KINDS["goal"][0]
_PASSABLE_BITS = bytes(ord("0") if kind == _WALL else ord("1") for kind in range(256))


@dataclass(frozen=True)
class MiniGridTask(Task):
    width: int = 0
    height: int = 0
    prizes: tuple[tuple[str, str], ...] = ()  # for the tensor back end: the objects whose pickup is rewarded
    box_colour: str = ""  # the colour of every box, where EnvPool's is wrong

    family, title = "minigrid", "MiniGrid"
    tensor_simulator = "minigrid:MiniGridSimulator"
    binary_features = True
    frames_per_second = 5
    eager_seconds = 1.3e-3
    envpool_package, envs_per_thread = "minigrid", 64

    @property
    def protocol(self) -> dict[str, object]:
        return super().protocol | {"solvable_levels": True}

    def get_backend_protocol(self, backend: str) -> dict[str, object]:
        # Results whose held-out levels could share a grid with training lack this entry.
        return self.protocol | ({"level_split": "grid"} if backend == "tensor" else {})

    @property
    def codebook(self) -> Sequence[Sequence[int]]:
        return [[int(channel in square) for channel in _CHANNELS] for square in SQUARES]

    def encode_squares(self, squares: "NDArray[Any]") -> "NDArray[Any]":
        """Map `squares`, with EnvPool's (object, colour, state) on the last axis, to indices of `SQUARES`."""
        table = _build_code_table(self.box_colour)
        return cast("NDArray[Any]", table[squares[..., 0], squares[..., 1], squares[..., 2]])

    def preprocess_observations(self, raw_obs: Any) -> Any:
        """Return the agent's view in `raw_obs` as one code for each square."""
        return self.encode_squares(raw_obs["image"]).reshape(-1, VIEW * VIEW)

    def extract_positions(self, info: Any) -> Any:
        return info["agent_pos"] * (1, -1) + (0, self.height - 1)  # y increases upwards


class MultiRoomTask(MiniGridTask):
    def find_faulty_levels(self, pool: Any, env_ids: Any) -> list[int]:
        """Return the `env_ids` whose goal is unreachable.

        EnvPool may put a door in a corner, where it leads into a wall. The `minigrid` package never does.
        """
        levels = zip(env_ids, pool.debug_states(env_ids), strict=True)
        return [env_id for env_id, level in levels if not _is_goal_reachable(level)]


class OneDoorMazeTask(MiniGridTask):
    def find_faulty_levels(self, pool: Any, env_ids: Any) -> list[int]:
        """Return the `env_ids` whose ball is on or beside its room's centre, which the `minigrid` package excludes."""
        centre_squares = [(8, 3), (7, 3), (9, 3), (8, 2), (8, 4)]
        levels = zip(env_ids, pool.debug_states(env_ids), strict=True)
        return [env_id for env_id, level in levels if tuple(level.target_pos) in centre_squares]


def _is_goal_reachable(level: Any) -> bool:
    """Return whether the agent can reach the goal of `level`.

    This is a flood fill on an integer with one bit for each square. Walls enclose the agent, so it cannot wrap
    around.
    """
    objects, height = bytes(level.grid[::3]), level.height
    passable, (x, y) = int(objects.translate(_PASSABLE_BITS)[::-1], 2), level.agent_pos
    previous, reached = 0, 1 << x * height + y
    while reached != previous:
        previous = reached
        reached |= (reached << 1 | reached >> 1 | reached << height | reached >> height) & passable
    return _GOAL in objects and bool(reached >> objects.index(_GOAL) & 1)


@functools.cache
def _build_code_table(box_colour: str) -> "NDArray[Any]":
    """Return the array that maps (object, colour, state) to a code. A `box_colour` overrides that of every box."""
    import numpy as np

    table = np.zeros((_OBJECT_COUNT, len(COLOURS), _STATE_COUNT), np.uint8)
    for code, (kind, colour) in enumerate(SQUARES[1:], 1):
        table[KINDS[kind][0], COLOURS.index(colour) if colour else slice(None), KINDS[kind][1]] = code
    if box_colour:
        table[KINDS["box"][0]] = SQUARES.index(("box", box_colour))
    return table


def _define_task(name: str, width: int, height: int, time_limit: int) -> MiniGridTask:
    subclasses = (subclass for prefix, subclass in _TASK_CLASSES.items() if name.startswith(prefix))
    task_class = next(subclasses, MiniGridTask)
    task = task_class(
        f"MiniGrid-{name}" + ("" if name.endswith("-v1") else "-v0"),
        (VIEW * VIEW * len(_CHANNELS),),
        time_limit,
        threshold=0.5,  # success gives 1 - 0.9 * steps / limit, so this requires frequent, fast success
        worst=0,
        random=_RANDOM_RETURNS.get(name, 0),
        success="reward",
        axes=(Axis("x", (0,), 1, width - 1, width - 2), Axis("y", (1,), 1, height - 1, height - 2)),
        idle_action=6,
        width=width,
        height=height,
    )
    for prefix, overrides in _FIELD_OVERRIDES.items():
        if name.startswith(prefix):
            task = replace(task, **overrides)
    if f"{name}-v1" in _SIZES:
        note = f"Some levels of {task.name} cannot be solved, as a ball may cover a key. Its -v1 mends that."
        task = replace(task, notes=(note,))
    return task


_TASK_CLASSES = {"MultiRoom": MultiRoomTask, "ObstructedMaze-1D": OneDoorMazeTask}
_ALL_BACKENDS = ("tensor", "envpool")
_FIELD_OVERRIDES: dict[str, dict[str, Any]] = {
    "DoorKey": dict(backends=_ALL_BACKENDS),
    "MultiRoom": dict(backends=_ALL_BACKENDS),
    "KeyCorridor": dict(backends=_ALL_BACKENDS, prizes=tuple(("ball", colour) for colour in COLOURS)),
    "ObstructedMaze": dict(backends=_ALL_BACKENDS, prizes=(("ball", "blue"),), box_colour="grey"),
    "Dynamic-Obstacles": dict(worst=-1, idle_action=None),
    "Playground": dict(threshold=None, success=None),  # its reward is always 0
    "Memory": dict(threshold=0.75),  # a random choice between its two ends scores nearly 0.5
}
# The measured mean return of the uniform random policy, where it does not round to 0.
_RANDOM_RETURNS = {
    "Empty-5x5": 0.2, "Empty-6x6": 0.15, "Empty-8x8": 0.08, "Empty-16x16": 0.04, "Empty-Random-5x5": 0.3,
    "Empty-Random-6x6": 0.26, "DoorKey-5x5": 0.03, "DoorKey-6x6": 0.02, "DoorKey-8x8": 0.01,
    "KeyCorridorS3R1": 0.02, "MultiRoom-N2-S4": 0.01, "ObstructedMaze-2Q": 0.01, "ObstructedMaze-2Q-v1": 0.01,
    "Unlock": 0.02, "DistShift1": 0.01,
    "DistShift2": 0.01, "LavaGapS5": 0.04, "LavaGapS6": 0.02, "LavaGapS7": 0.01, "SimpleCrossingS9N1": 0.02,
    "SimpleCrossingS9N2": 0.01, "SimpleCrossingS9N3": 0.01, "SimpleCrossingS11N5": 0.01,
    "Dynamic-Obstacles-5x5": -0.98, "Dynamic-Obstacles-6x6": -1, "Dynamic-Obstacles-8x8": -1,
    "Dynamic-Obstacles-16x16": -1, "Dynamic-Obstacles-Random-5x5": -0.82,
    "Dynamic-Obstacles-Random-6x6": -0.85, "MemoryS7": 0.15, "MemoryS9": 0.17, "MemoryS11": 0.19,
    "MemoryS13": 0.19, "MemoryS13Random": 0.2, "MemoryS17Random": 0.29, "RedBlueDoors-6x6": 0.05,
    "RedBlueDoors-8x8": 0.04, "FourRooms": 0.02, "WFC-MazeSimple": 0.05, "WFC-DungeonMazeScaled": 0.13,
    "WFC-RoomsFabric": 0.04, "WFC-ObstaclesBlackdots": 0.05, "WFC-ObstaclesAngular": 0.1,
    "WFC-ObstaclesHogs3": 0.04,
}  # fmt: skip

# Width, height and time limit. Fetch, GoToDoor, GoToObject and PutNear are omitted, as they need the mission text.
# So is ObstructedMaze-Full, where EnvPool starts the agent in the wrong room and gives the doors too few colours.
_SIZES = {
    **{f"Empty-{n}x{n}": (n, n, 4 * n * n) for n in (5, 6, 8, 16)},
    **{f"Empty-Random-{n}x{n}": (n, n, 4 * n * n) for n in (5, 6)},
    **{f"DoorKey-{n}x{n}": (n, n, 10 * n * n) for n in (5, 6, 8, 16)},
    **{f"KeyCorridorS3R{rows}": (7, 2 * rows + 1, 270) for rows in (1, 2)},
    **{f"KeyCorridorS{n}R3": (3 * n - 2, 3 * n - 2, 30 * n * n) for n in (3, 4, 5, 6)},
    "MultiRoom-N2-S4": (25, 25, 40),
    "MultiRoom-N4-S5": (25, 25, 120),
    "MultiRoom-N6": (25, 25, 120),
    **{f"ObstructedMaze-{name}": (11, 6, 288) for name in ("1Dl", "1Dlh", "1Dlhb")},
    **{f"ObstructedMaze-{name}": (16, 16, 576) for name in ("2Dl", "2Dlh")},
    **{
        f"ObstructedMaze-{name}{version}": (16, 16, limit)
        for name, limit in {"2Dlhb": 576, "1Q": 720, "2Q": 1584}.items()
        for version in ("", "-v1")
    },
    "Unlock": (11, 6, 288),
    "UnlockPickup": (11, 6, 288),
    "BlockedUnlockPickup": (11, 6, 576),
    **{f"DistShift{n}": (9, 7, 252) for n in (1, 2)},
    **{f"LavaGapS{n}": (n, n, 4 * n * n) for n in (5, 6, 7)},
    **{
        f"{kind}CrossingS{n}N{crossing_count}": (n, n, 4 * n * n)
        for kind in ("Simple", "Lava")
        for n, crossing_count in ((9, 1), (9, 2), (9, 3), (11, 5))
    },
    **{f"Dynamic-Obstacles-{n}x{n}": (n, n, 4 * n * n) for n in (5, 6, 8, 16)},
    **{f"Dynamic-Obstacles-Random-{n}x{n}": (n, n, 4 * n * n) for n in (5, 6)},
    **{f"MemoryS{n}": (n, n, 5 * n * n) for n in (7, 9, 11, 13)},
    **{f"MemoryS{n}Random": (n, n, 5 * n * n) for n in (13, 17)},
    **{f"RedBlueDoors-{n}x{n}": (2 * n, n, 20 * n * n) for n in (6, 8)},
    "FourRooms": (19, 19, 100),
    "LockedRoom": (19, 19, 190),
    "Playground": (19, 19, 100),
    **{f"WFC-{name}": (25, 25, 500) for name in ("MazeSimple", "DungeonMazeScaled", "RoomsFabric")},
    **{f"WFC-Obstacles{name}": (25, 25, 500) for name in ("Blackdots", "Angular", "Hogs3")},
}

MINIGRID_TASKS = [_define_task(name, *size) for name, size in _SIZES.items()]
