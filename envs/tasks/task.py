"""A task's spaces, protocol and success criterion. Each family subclasses `Task`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta

_HOST_SIMULATORS = {
    "envpool": "envpool:EnvPoolSimulator",
    "gymnasium": "gymnasium:GymnasiumSimulator",
    "vizdoom": "vizdoom:VizdoomSimulator",
}


class EnvError(ValueError):
    """An environment violates the interface, or is unsupported. The message is one line."""


@dataclass(frozen=True)
class Axis:
    """One axis of the coverage grid, read from the simulator's position or else from the observation.

    Two columns are the sine and cosine of an angle.
    """

    name: str
    columns: tuple[int, ...]
    low: float
    high: float
    bins: int = 20


@dataclass(frozen=True)
class TaskOptions:
    """The options with which a user may modify a task. A family with more options subclasses this."""

    noisy_tv: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Features of pure noise to add to a vector observation."""
    tv_remote: bool = False
    """Keep those features at zero except after the task's idle action, so that the agent can choose to watch."""


@dataclass(frozen=True)
class Task:
    name: str
    obs_shape: tuple[int, ...]  # (features,) or (channels, height, width)
    time_limit: int
    continuous: bool = False
    threshold: float | None = None
    worst: float | None = None
    random: float | None = None  # the mean return of the uniform random policy
    success: Literal["terminated", "truncated", "reward"] | None = None
    success_key: str | None = None  # alternatively, the key of a step's `info` that reports success
    axes: tuple[Axis, ...] = ()
    position: int | None = None  # the column whose maximum is the furthest position
    idle_action: int | None = None  # the no-op action
    backends: tuple[str, ...] = ("envpool",)  # the first is the default
    notes: tuple[str, ...] = ()  # caveats that a report must show
    options: TaskOptions = field(default_factory=TaskOptions)

    # The attributes without an annotation are dataclass fields in subclasses of `ExternalTask`.
    family = title = ""
    binary_features = False  # whether every feature is 0 or 1
    simulator_bytes = 8_000  # for each environment
    envpool_package = ""
    envs_per_thread = 1  # with fewer, waking one of EnvPool's threads costs more than it saves
    tensor_simulator: ClassVar[str] = ""  # `module:Class` in `envs.backends`, if it has the tensor back end
    clip_rewards: ClassVar[bool] = False  # whether learners get only the sign of the score
    # If set, bsuite's metric applies: the number of episodes until the success rate exceeds this fraction.
    success_share: ClassVar[float | None] = None
    truncates_early: ClassVar[bool] = False  # whether an episode may be truncated before the time limit
    eval_episodes: ClassVar[int] = 20
    frames_per_second: ClassVar[int] = 25  # of a video
    eager_seconds: ClassVar[float] = 170e-6  # the time that compiling saves per step of the tensor back end
    slow_simulator: ClassVar[bool] = False  # whether to overlap simulation with GPU inference

    def apply_options(self, options: TaskOptions) -> Self:
        """Return the task with `options` applied. Raise ValueError if they are invalid for it."""
        if options.noisy_tv and self.pixels:
            raise ValueError(f"noisy_tv is for vector observations, and {self.name} has frames")
        if options.tv_remote and not options.noisy_tv:
            raise ValueError("tv_remote requires noisy_tv > 0, such as noisy_tv = 16")
        if options.tv_remote and self.idle_action is None:
            raise ValueError(f"tv_remote requires a no-op action, and {self.name} has none")
        return replace(self, options=options)

    @property
    def protocol(self) -> dict[str, object]:
        """The parameters that two results must share to count as results on the same task."""
        remote = {"tv_remote": True} if self.options.tv_remote else {}
        return {"time_limit": self.time_limit, "noisy_tv": self.options.noisy_tv, **remote}

    def get_simulator_name(self, backend: str) -> str:
        """Return the `module:Class` of the simulator. It is imported by name, so a cell depends on no other."""
        simulator = self.tensor_simulator if backend == "tensor" else _HOST_SIMULATORS[backend]
        return f"curiobench.envs.backends.{simulator}"

    def get_backend_protocol(self, backend: str) -> dict[str, object]:
        """Return `protocol`, with the entries that apply only on `backend`."""
        return self.protocol

    @property
    def preset_keys(self) -> tuple[str, ...]:
        """The presets that apply, each overriding those before it."""
        return self.family, self.name.rpartition(":")[2]

    @property
    def agent_settings(self) -> dict[str, object]:
        """The options that are not part of `protocol`, so arms that differ in them are still compared."""
        task_settings = self.protocol | asdict(TaskOptions())
        return {name: value for name, value in asdict(self.options).items() if name not in task_settings}

    @property
    def reference(self) -> float | None:
        """The return that counts as 1 on the normalised scale."""
        return self.threshold

    @property
    def pixels(self) -> bool:
        return len(self.obs_shape) == 3

    @property
    def frame_stack(self) -> int:
        """The number of consecutive frames in the channels."""
        return 1

    @property
    def codebook(self) -> Sequence[Sequence[int]]:
        """The features of each integer code, if the simulators report codes. Otherwise empty."""
        return ()

    @property
    def obs_bytes(self) -> int:
        return (math.prod(self.obs_shape) + self.options.noisy_tv) * (1 if self.pixels else 4)

    @property
    def action_subset(self) -> tuple[int, ...]:
        """The simulator's actions that the agent may take. Empty means all."""
        return ()

    @property
    def envpool_options(self) -> dict[str, object]:
        return {}

    def find_faulty_levels(self, pool: Any, env_ids: Any) -> list[int]:
        """Return those of the just-reset `env_ids` of `pool` whose level is invalid and must be resampled."""
        return []

    def preprocess_observations(self, raw_obs: Any) -> Any:
        """Return the agent's observations, as a NumPy array, for the simulator's batch `raw_obs`."""
        return raw_obs

    def extract_positions(self, info: Any) -> Any:
        """Return the agents' positions from EnvPool's `info`, or None if the observations contain them."""
        return None
