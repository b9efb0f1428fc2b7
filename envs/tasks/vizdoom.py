"""ViZDoom: the scenarios, their protocol, and the button combinations that are their actions."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT, ExternalTask
from curiobench.envs.tasks.task import EnvError

# An action presses at most one button of each group. Stored policies depend on this order.
_BUTTON_GROUPS = (
    ("ATTACK",),
    ("SPEED",),
    ("STRAFE",),
    ("MOVE_RIGHT", "MOVE_LEFT"),
    ("MOVE_BACKWARD", "MOVE_FORWARD"),
    ("TURN_RIGHT", "TURN_LEFT"),
    tuple(f"SELECT_WEAPON{number}" for number in range(1, 7)),
    ("SELECT_NEXT_WEAPON", "SELECT_PREV_WEAPON"),
)


class VizdoomKwargs(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `env_kwargs` of a ViZDoom task, under EnvPool's names."""

    img_height: Annotated[int, Meta(ge=36, le=480)] = 84
    img_width: Annotated[int, Meta(ge=36, le=640)] = 84
    stack_num: Annotated[int, Meta(ge=1, le=64)] = 4
    frame_skip: Annotated[int, Meta(ge=1, le=100)] = 4
    max_episode_steps: Annotated[int, Meta(ge=1, le=2**24)] | None = None


@dataclass(frozen=True)
class VizdoomTask(ExternalTask):
    scenario: str = ""  # the stem of its .cfg file
    scenario_directory: tuple[str, str] = ("vizdoom", "scenarios")  # a package, and a path in it
    buttons: tuple[str, ...] = ()
    timeout_tics: int | None = None  # the scenario's episode_timeout
    channel_count: int = 3  # of one frame
    frame_skip: int = 4  # tics for each step

    family, title = "vizdoom", "ViZDoom"
    simulator_bytes = 2**25
    truncates_early = False
    frames_per_second = 9

    def apply_kwargs(self, kwargs: Mapping[str, Any]) -> Self:
        """Return the task with `kwargs` applied. Raise EnvError for an unknown name or an invalid value."""
        try:
            parsed = msgspec.convert(kwargs, VizdoomKwargs)
        except msgspec.ValidationError as error:
            supported_names = ", ".join(VizdoomKwargs.__struct_fields__)
            raise EnvError(
                f"invalid env_kwargs for {self.name}, which takes {supported_names}: {error}"
            ) from None
        scenario_time_limit = self.timeout_tics and math.ceil(self.timeout_tics / parsed.frame_skip)
        return replace(
            self,
            obs_shape=(parsed.stack_num * self.channel_count, parsed.img_height, parsed.img_width),
            time_limit=parsed.max_episode_steps or scenario_time_limit or DEFAULT_TIME_LIMIT,
            time_limit_imposed=not (parsed.max_episode_steps or scenario_time_limit),
            frame_skip=parsed.frame_skip,
            env_kwargs=repr(dict(kwargs)),
        )

    @property
    def protocol(self) -> dict[str, object]:
        # Results from EnvPool, which rewards changes in game variables, lack scenario_reward.
        return super().protocol | {"scenario_reward": True, "frame_skip": self.frame_skip}

    @property
    def frame_stack(self) -> int:
        return self.obs_shape[0] // self.channel_count

    @property
    def button_combinations(self) -> list[tuple[str, ...]]:
        """For each action, the names of the buttons that it presses."""
        choices = [("", *(button for button in group if button in self.buttons)) for group in _BUTTON_GROUPS]
        return [tuple(filter(None, combination)) for combination in itertools.product(*choices)]

    @property
    def envpool_options(self) -> dict[str, object]:
        """The options that give EnvPool's task of the same name the same observation shape and actions."""
        return {"use_combined_action": True} | self.kwargs

    def preprocess_observations(self, raw_obs: Any) -> Any:
        return raw_obs


def _define_task(
    scenario: str,
    buttons: tuple[str, ...],
    timeout_tics: int | None,
    success: Literal["terminated", "truncated", "reward"] | None = None,
    **fields: Any,
) -> VizdoomTask:
    name = "".join(word.capitalize() for word in scenario.split("_")) + "-v1"
    task = VizdoomTask(
        name,
        obs_shape=(),
        time_limit=0,
        success=success,
        backends=("vizdoom",),
        scenario=scenario,
        buttons=buttons,
        timeout_tics=timeout_tics,
        **fields,
    )
    return task.apply_kwargs({})  # sets obs_shape and time_limit


_STRAFE, _TURN = ("MOVE_LEFT", "MOVE_RIGHT"), ("TURN_LEFT", "TURN_RIGHT")
_STRAFE_AND_ATTACK, _TURN_AND_ATTACK = (*_STRAFE, "ATTACK"), (*_TURN, "ATTACK")
_NAVIGATE = (*_TURN, "MOVE_FORWARD")
_COMBAT = (*_NAVIGATE, *_STRAFE_AND_ATTACK, "MOVE_BACKWARD")
_DEATHMATCH = tuple(button for group in _BUTTON_GROUPS for button in group)
# The scenarios of Dosovitskiy and Koltun (2017) are not in the vizdoom package.
_ENVPOOL_ASSETS: dict[str, Any] = {
    "scenario_directory": ("envpool_assets", "vizdoom/maps"),
    "channel_count": 1,
}

VIZDOOM_TASKS = [
    _define_task("basic", _STRAFE_AND_ATTACK, 300, "reward"),
    _define_task("simpler_basic", _STRAFE_AND_ATTACK, 300, "reward", channel_count=1),
    _define_task("rocket_basic", _STRAFE_AND_ATTACK, 300, "reward", channel_count=1),
    _define_task("predict_position", _TURN_AND_ATTACK, 300, "reward"),
    _define_task("my_way_home", (*_NAVIGATE, *_STRAFE), 2100, "terminated"),
    _define_task("deadly_corridor", _COMBAT, 2100, "terminated"),
    _define_task("health_gathering", _NAVIGATE, 2100, "truncated"),
    _define_task("health_gathering_supreme", _NAVIGATE, 2100, "truncated"),
    _define_task("defend_the_center", _TURN_AND_ATTACK, 2100),
    _define_task("defend_the_line", _TURN_AND_ATTACK, None),
    _define_task("take_cover", _STRAFE, None),
    _define_task("deathmatch", _DEATHMATCH, 4200),
    _define_task("D1_basic", _NAVIGATE, 2100, "truncated", **_ENVPOOL_ASSETS),
    _define_task("D2_navigation", _NAVIGATE, 2100, "truncated", **_ENVPOOL_ASSETS),
    _define_task("D3_battle", (*_COMBAT, "SPEED"), 2100, **_ENVPOOL_ASSETS),
    _define_task("D4_battle2", (*_COMBAT, "SPEED"), 2100, **_ENVPOOL_ASSETS),
]

# The reason for each of EnvPool's ids that cannot be trained on.
VIZDOOM_REFUSALS = {
    "BasicAudio-v1": "its target is located by sound, and the observation has only frames",
    "BasicNotifications-v1": "its target is named in a text message, and the observation has only frames",
    "Cig-v1": "it is a multi-player scenario, which cannot start with one player",
    "MultiDuel-v1": "it is a multi-player scenario, which cannot start with one player",
    "VizdoomCustom-v1": "it has no scenario files; register your scenario as a Gymnasium environment",
}
