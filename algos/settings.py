"""Types for the fields of a `Config`. The harness checks every setting against its type and range."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Heads = Annotated[int, Meta(ge=1, le=2)]
Layers = tuple[Count, ...]
Activation = Literal["relu", "tanh", "elu"]
FrameEncoder = Literal["nature", "small", "flat"]
OptimizerName = Literal["adam", "rmsprop"]

# `PerSeed[Fraction]` marks a number that the algorithm gets as a tensor `[seeds]`. Cells that differ only in such
# settings train in one stack, and share one compiled program.
PER_SEED = "per seed"
Real = TypeVar("Real", bound=float)
PerSeed = Annotated[Real, PER_SEED]

# Marks the size of a bonus's episodic memory, which defaults to the task's time limit. Above the field's own default,
# it is capped at the steps that one environment takes in the run.
EPISODE_STEPS = "episode steps"
EpisodeSteps = Annotated[Count, EPISODE_STEPS]

# Settings by each of `Task.preset_keys`, such as a family or a task. `steps` is the default budget.
Presets = dict[str, dict[str, Any]]
