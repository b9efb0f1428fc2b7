"""The tensor back end's MiniGrid levels, generated once by EnvPool and split between training and evaluation."""

import functools
import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from curiobench.envs.backends.envpool import EnvPoolSimulator
from curiobench.envs.backends.numpy_adapter import Array
from curiobench.envs.state_exclusion import ExcludedFromState
from curiobench.envs.streams import derive_keys
from curiobench.envs.tasks.minigrid import COLOURS, KINDS, MINIGRID_TASKS, SQUARES, MiniGridTask

LEVEL_COUNT, LEVEL_BATCH_SIZE = 8192, 512
HOLDOUT_MODULUS = 4  # one distinct grid in 4 is held out for evaluation
MIN_GRIDS_FOR_HOLDOUT = 100  # with fewer, evaluation on a quarter of them would not represent the task

# All contents of a square: those of `SQUARES`, then a box with a key inside for each pair of colours.
SQUARE_CONTENTS = [
    *((*square, "") for square in SQUARES),
    *(("box", box_colour, key_colour) for box_colour in COLOURS for key_colour in COLOURS),
]


class LevelBank(NamedTuple):
    """Levels, with those for training first."""

    grids: Tensor  # `[levels, width * height]`
    poses: Tensor  # `[levels, 2]`: the agent's square and direction
    views: Tensor  # `[levels, 49]`: the first observation
    training_count: int


class Levels(ExcludedFromState):
    """A task's `LevelBank` on `device`."""

    def __init__(self, task: MiniGridTask, device: torch.device) -> None:
        *tensors, self.training_count = _generate_levels(task.name)
        self.grids, self.poses, self.views = (tensor.to(device) for tensor in tensors)
        # If no level is held out, evaluation samples from the whole bank.
        self.evaluation_start = self.training_count % LEVEL_COUNT

    def sample_indices(self, uniform: Tensor, evaluation: Tensor) -> Tensor:
        """Map `uniform` noise to level indices: held-out ones where `evaluation` is true."""
        evaluation_index = self.evaluation_start + (uniform * (LEVEL_COUNT - self.evaluation_start)).long()
        return torch.where(evaluation, evaluation_index, (uniform * self.training_count).long())


@functools.lru_cache(maxsize=8)
def _generate_levels(name: str) -> LevelBank:
    """Generate `LEVEL_COUNT` levels of the task `name`, and order the held-out ones last."""
    (task,) = (task for task in MINIGRID_TASKS if task.name == name)  # without options, which change no level
    simulator = EnvPoolSimulator(task, derive_keys([0], "levels", LEVEL_BATCH_SIZE), threads=1)
    views, grids, poses = [], [], []
    for _ in range(LEVEL_COUNT // LEVEL_BATCH_SIZE):
        views.append(simulator.reset()[0])
        states = simulator.pool.debug_states(simulator.active_ids)
        grids.append(_encode_grids(task, states))
        poses += [(*state.agent_pos, state.agent_dir) for state in states]
    grid = np.concatenate(grids)
    hashes = [_hash_grid(level) for level in grid]
    has_holdout = len(set(hashes)) >= MIN_GRIDS_FOR_HOLDOUT
    is_held_out = torch.tensor([has_holdout and digest[0] % HOLDOUT_MODULUS == 0 for digest in hashes])
    order = is_held_out.argsort(stable=True)
    return LevelBank(
        torch.from_numpy(grid).flatten(1)[order],
        torch.tensor([(x * task.height + y, direction) for x, y, direction in poses])[order],
        torch.cat(views)[order],
        int((~is_held_out).sum()),
    )


def _encode_grids(task: MiniGridTask, states: list[Any]) -> Array:
    """Return the `SQUARE_CONTENTS` index of each square of EnvPool's `states`, `[levels, width, height]`.

    The rooms that EnvPool adds beyond a task's outer wall are cropped.
    """
    shape = len(states), states[0].width, states[0].height, 3
    objects, contained_objects = (
        np.frombuffer(b"".join(bytes(getattr(state, name)) for state in states), np.uint8).reshape(shape)
        for name in ("grid", "grid_contains")
    )
    contents = task.encode_squares(objects)
    has_key = contained_objects[..., 0] == KINDS["key"][0]
    box_colour_index = contents[has_key] - SQUARES.index(("box", COLOURS[0]))
    contents[has_key] = len(SQUARES) + box_colour_index * len(COLOURS) + contained_objects[has_key, 1]
    return contents[:, : task.width, : task.height]


def _hash_grid(grid: Array) -> bytes:
    """Hash `grid`, `[width, height]`, invariantly to translation and rotation, which the agent cannot observe."""
    is_occupied = grid != SQUARES.index(("floor", ""))
    cropped = grid[is_occupied.any(1)][:, is_occupied.any(0)]
    rotations = cropped, cropped.T[::-1], cropped[::-1, ::-1], cropped.T[:, ::-1]
    return hashlib.sha256(min(bytes(rotation.shape) + rotation.tobytes() for rotation in rotations)).digest()
