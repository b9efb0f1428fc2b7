"""DeepSea (Osband et al. 2020, bsuite): of the 2^N action sequences on an N x N grid, only one reaches the goal."""

from collections.abc import Sequence

from curiobench.envs.tasks.task import Axis, Task

SIZES = range(2, 101)
MOVE_COST = 0.01  # the total cost of moving right on every step


class DeepSeaTask(Task):
    family, title = "deep_sea", "DeepSea"
    tensor_simulator = "deep_sea:DeepSeaSimulator"
    binary_features = True
    success_share = 0.1
    simulator_bytes = 1_000

    @property
    def codebook(self) -> Sequence[Sequence[int]]:
        """One code for each grid row: the agent's column plus 1, or 0 if the agent is in another row."""
        size = self.time_limit
        return [[int(code == column + 1) for column in range(size)] for code in range(size + 1)]


def make_deep_sea_task(size: int) -> DeepSeaTask:
    axes = Axis("column", (0,), 0, size + 1, size + 1), Axis("height", (1,), 0, size, size)
    return DeepSeaTask(
        f"DeepSea-{size}",
        (size * size,),
        size,
        threshold=0.9,
        worst=-MOVE_COST * (size - 1) / size,  # moving left only on the last step
        random=2**-size - MOVE_COST / 2,
        success="reward",
        axes=axes,
        backends=("tensor",),
    )
