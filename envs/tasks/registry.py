"""Every built-in task, by name."""

from curiobench.envs.tasks.atari import ATARI_TASKS
from curiobench.envs.tasks.classic import CLASSIC_TASKS
from curiobench.envs.tasks.deep_sea import SIZES, make_deep_sea_task
from curiobench.envs.tasks.minigrid import MINIGRID_TASKS
from curiobench.envs.tasks.task import Task
from curiobench.envs.tasks.vizdoom import VIZDOOM_TASKS

TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        *CLASSIC_TASKS,
        *MINIGRID_TASKS,
        *map(make_deep_sea_task, SIZES),
        *ATARI_TASKS,
        *VIZDOOM_TASKS,
    )
}
FAMILIES = list({task.family: task for task in TASKS.values()}.values())  # one task of each
