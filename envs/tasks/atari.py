"""Atari: the games, their protocol, and the options for preprocessing their frames."""

import csv
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from curiobench.envs.tasks.task import Task, TaskOptions

ATARI_PROTOCOL: dict[str, object] = {"frame_skip": 4, "stack_num": 4, "noop_max": 30, "use_fire_reset": True}

_COURT_SIZE = 80  # of Pong's playing area, at half the screen's resolution
_COURT_TOP = 17  # rows of scores and wall above it
_FOREGROUND_THRESHOLD = 110  # the background is grey 87, and a pixel that a paddle half covers is 118


@dataclass(frozen=True)
class AtariOptions(TaskOptions):
    sticky_actions: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Atari: the chance that a frame repeats the last action. ALE's own protocol uses 0.25."""
    frame_size: Annotated[int, Meta(ge=36, le=160)] = 84
    """Atari: the side of the grey frames, in pixels."""
    preprocessing: Literal["stack", "difference"] = "stack"
    """Atari: the last four frames or, for Pong, the change in the cropped, binarised court."""
    action_subset: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    """Atari: the only actions to use, such as 0,2,3 for Pong's stay, up and down. With none, all."""


@dataclass(frozen=True)
class AtariTask(Task):
    human: float | None = None
    actions: int = 0
    options: AtariOptions = field(default_factory=AtariOptions)

    family, title = "atari", "Atari"
    clip_rewards = True
    eval_episodes = 10
    frames_per_second = 15
    simulator_bytes = 3 * 2**20
    slow_simulator = True
    envpool_package, envs_per_thread = "atari", 1

    def apply_options(self, options: TaskOptions) -> Self:
        assert isinstance(options, AtariOptions)
        subset = options.action_subset
        if len(set(subset) & set(range(self.actions))) < len(subset) or len(subset) == 1:
            raise ValueError(
                f"action_subset must be two or more different actions of {self.name}'s {self.actions},"
                f" numbered from 0, not {','.join(map(str, subset))}"
            )
        shape = (self.obs_shape[0], options.frame_size, options.frame_size)
        if options.preprocessing == "difference":
            if self.name != "Pong-v5":
                raise ValueError(
                    f"preprocessing 'difference' crops Pong's court, so it is not for {self.name}"
                )
            if options.frame_size != AtariOptions.frame_size:
                raise ValueError("frame_size needs preprocessing 'stack', and here it is 'difference'")
            shape = (1, _COURT_SIZE, _COURT_SIZE)
        return replace(super().apply_options(options), obs_shape=shape)

    @property
    def protocol(self) -> dict[str, object]:
        return super().protocol | ATARI_PROTOCOL | {"sticky_actions": self.options.sticky_actions}

    @property
    def reference(self) -> float | None:
        return self.human

    @property
    def frame_stack(self) -> int:
        return self.obs_shape[0]

    @property
    def obs_bytes(self) -> int:
        return super().obs_bytes * (2 if self.options.preprocessing == "difference" else 1)

    @property
    def action_subset(self) -> tuple[int, ...]:
        return self.options.action_subset

    @property
    def envpool_options(self) -> dict[str, object]:
        # EnvPool's episodic_life and reward_clip stay off: with them, whole-game scores are lost.
        game_options = ATARI_PROTOCOL | {"repeat_action_probability": self.options.sticky_actions}
        if self.options.preprocessing == "difference":
            return game_options | {"stack_num": 2, "img_height": 105, "img_width": _COURT_SIZE}
        return game_options | {"img_height": self.obs_shape[1], "img_width": self.obs_shape[2]}

    def preprocess_observations(self, raw_obs: Any) -> Any:
        if self.options.preprocessing == "stack":
            return raw_obs
        # 255 where the ball or a paddle has appeared, and -255 where it has disappeared.
        court = raw_obs[:, :, _COURT_TOP : _COURT_TOP + _COURT_SIZE]
        foreground = (court > _FOREGROUND_THRESHOLD).view("int8")
        return (foreground[:, 1:] - foreground[:, :1]).astype("int16") * 255


# Random and human scores, for the 57 games that have them, are as tabulated in DeepMind's DQN Zoo.
ATARI_TASKS = [
    AtariTask(
        row["env"],
        (4, 84, 84),
        27_000,
        random=float(row["random"]) if row["random"] else None,
        human=float(row["human"]) if row["human"] else None,
        success="reward",
        actions=int(row["actions"]),
    )
    for row in csv.DictReader(
        resources.files(__package__).joinpath("atari_games.csv").read_text().splitlines()
    )
]
