"""A task that is not in `registry.TASKS`, and is described only by its simulator's metadata."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from curiobench.envs.tasks.task import Task

DEFAULT_TIME_LIMIT = 10_000  # for environments that have none, so that evaluation ends


@dataclass(frozen=True)
class ExternalTask(Task):
    env_kwargs: str = "{}"  # as a Python literal, since JSON has no tuples
    time_limit_imposed: bool = False  # whether curiobench chose `time_limit`, as the simulator declares none
    binary_features: bool = False
    observations: Callable[[Any], Any] = field(default=list, compare=False, repr=False)

    truncates_early = True

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(ast.literal_eval(self.env_kwargs))

    @property
    def protocol(self) -> dict[str, object]:
        return super().protocol | ({"env_kwargs": self.env_kwargs} if self.kwargs else {})

    @property
    def preset_keys(self) -> tuple[str, ...]:
        applies = {"continuous": self.continuous, "binary": self.binary_features, "frames": self.pixels}
        return (
            "general",
            *(f"general.{suffix}" for suffix in applies if applies[suffix]),
            *super().preset_keys,
        )

    def preprocess_observations(self, raw_obs: Any) -> Any:
        return self.observations(raw_obs)
