"""The tensor back end's bank of levels."""

import numpy as np
import pytest
import torch

from curiobench.algos import state
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.backends.minigrid_levels import LEVEL_COUNT, SQUARE_CONTENTS, Levels
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.registry import TASKS


def list_rotations(task, grid):
    """Yield the occupied squares of `grid` under each of the four rotations, translated to the origin."""
    (squares,) = (grid != SQUARE_CONTENTS.index(("floor", "", ""))).nonzero()
    x, y = np.divmod(squares, task.height)
    for turn_count in range(4):
        positions = (x + 1j * y) * 1j**turn_count
        positions -= positions.real.min() + 1j * positions.imag.min()
        yield frozenset(zip(positions.tolist(), grid[squares].tolist(), strict=True))


def collect_grids(name, evaluation):
    """Return the distinct grids of the first two episodes, each as the set of its rotations."""
    task, grids = TASKS[f"MiniGrid-{name}-v0"], set()
    envs = make_envs(task, "tensor", derive_environment_keys([0], 500, evaluation=evaluation), coded=True)
    for _ in range(2):
        unique_grids = envs.simulator.grid[0].unique(dim=0).numpy()
        grids |= {frozenset(list_rotations(task, grid)) for grid in unique_grids}
        envs.simulator.elapsed_steps.fill_(task.time_limit)
        assert envs.step(torch.zeros(1, 500).long()).truncated.all()
    return grids


@pytest.mark.parametrize("name", ["DoorKey-8x8", "KeyCorridorS3R1", "MultiRoom-N6"])
def test_evaluation_grids_are_disjoint_from_training_grids(name):
    training, held_out = collect_grids(name, False), collect_grids(name, True)
    assert not training & held_out
    assert len(training) > len(held_out) > 30


@pytest.mark.parametrize(("name", "grid_count"), [("DoorKey-5x5", 6), ("MultiRoom-N2-S4", 96)])
def test_task_with_few_grids_trains_and_evaluates_on_all(name, grid_count):
    training = collect_grids(name, False)
    assert training == collect_grids(name, True) and len(training) == grid_count


def test_extreme_noise_stays_within_split():
    levels = Levels(TASKS["MiniGrid-DoorKey-8x8-v0"], torch.device("cpu"))
    indices = levels.sample_indices(torch.tensor([2**-24, 1 - 2**-24]), torch.tensor([[False], [True]]))
    assert indices.tolist() == [[0, levels.training_count - 1], [levels.training_count, LEVEL_COUNT - 1]]


def test_saved_state_excludes_level_bank_and_determines_steps(make_test_envs, play_randomly):
    options = dict(time_limit=20, noisy_tv=2, tv_remote=True)
    first, second = (make_test_envs("KeyCorridorS3R1", "tensor", **options) for _ in range(2))
    list(play_randomly(first, 37))
    saved = state.tensors(first)
    assert sum(tensor.nbytes for tensor in saved.values()) < first.obs.nbytes + 2000
    state.load(second, saved)
    torch.testing.assert_close(
        list(play_randomly(second, 50)), list(play_randomly(first, 50)), rtol=0, atol=0
    )
