"""The harness's settings. A task's settings are defined with its family, and an algorithm's in its file."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from curiobench.algos.settings import Count, Positive
from curiobench.bench.experiment.settings import get_field_types
from curiobench.envs.tasks.registry import FAMILIES


@dataclass(frozen=True)
class Options:
    """What every cell has, whatever its algorithm."""

    steps: Count = 100_000
    """Agent actions for each seed, such as 100k or 2.5M. The default is the preset's."""
    reward: Literal["extrinsic", "intrinsic", "hybrid"] = "extrinsic"
    """What the learner maximises: the environment's reward, a bonus, or both."""
    bonus: str = "icm"
    """One that `curiobench list` names, or a .py file. Naming one makes the reward hybrid by default."""
    backend: Literal["envpool", "tensor", "vizdoom", "gymnasium"] | None = None
    """The simulator. By default tensor for its MiniGrid tasks and DeepSea, else vizdoom, envpool or gymnasium."""
    env_kwargs: Any = ""
    """Arguments for the environment, such as is_slippery=false,map_name=8x8."""
    threshold: float | None = None
    """The mean return that counts as solved, in place of the task's own."""
    eval_episodes: Annotated[int, Meta(ge=1, le=1000)] = 20
    """Fresh episodes behind each final return (Atari: 10)."""
    init_from: str | None = None
    """Start each seed from its own final policy in this results folder, or in this arm of the experiment."""


# Each family's options, with the title of the first family that has them.
TASK_OPTIONS: dict[type, str] = {type(task.options): task.title for task in reversed(FAMILIES)}
CELL_OPTIONS = {name for options in (Options, *TASK_OPTIONS) for name in get_field_types(options)}


@dataclass(frozen=True)
class Hardware:
    """How work is spread over a machine. It is recorded, but only the precision is part of a cell's identity."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train."""
    workers: Annotated[int, Meta(ge=1, le=4096)] | None = None
    """Stacks that train at once. The default is one for each core or, as a rule, for each GPU."""
    stack_size: Count | None = None
    """The most seeds that train together."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Compile acting and updating. With auto, only where the job is long enough to repay it."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of convolutional encoders. With auto, bfloat16 where the hardware has it."""
    stall_timeout: Positive = 900.0
    """Seconds without a sign of life after which a worker counts as stalled."""


@dataclass(frozen=True)
class Execution(Hardware):
    """What a training command does besides."""

    executor: Literal["local", "ray"] = "local"
    """Run stacks in local processes, or as Ray tasks."""
    ray_address: str | None = None
    """An existing Ray cluster to use."""
    shard: str = "1/1"
    """Do only this part of the experiment: 2/8 is the second of eight."""
    tensorboard: bool = False
    """Also log to DIR/tensorboard, under CleanRL's tag names."""
    dry_run: bool = False
    """List the cells, what is done and what they need, and write nothing."""
    report: bool = True
    """Write the report at the end."""
