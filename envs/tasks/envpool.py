"""Describes any single-agent task of EnvPool from its spec."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT, ExternalTask
from curiobench.envs.tasks.task import EnvError


class Family(NamedTuple):
    name: str
    title: str
    simulator_bytes: int = 50_000
    envs_per_thread: int = 4
    options: Mapping[str, object] = {}  # passed to EnvPool for every task


# By EnvPool's package. All supported Atari, MiniGrid and ViZDoom tasks are in `registry.TASKS` instead.
FAMILIES = {
    "mujoco.gym": Family("mujoco", "MuJoCo", 2**20),
    "mujoco.dmc": Family("dm_control", "DM Control", 2**24),
    "mujoco.robotics": Family("robotics", "Gymnasium-Robotics", 2**23),
    "mujoco.metaworld": Family("metaworld", "Meta-World", 2**25),
    "mujoco.myosuite": Family("myosuite", "MyoSuite", 2**25),
    "mujoco.playground": Family("playground", "MuJoCo Playground", 2**25),
    "box2d": Family("box2d", "Box2D", 2**18),
    "toy_text": Family("toy_text", "Toy text", envs_per_thread=512),
    "procgen": Family("procgen", "Procgen", 2**22),
    "highway": Family("highway", "Highway"),
    "jumanji": Family("jumanji", "Jumanji", envs_per_thread=64),
    "pgx": Family("pgx", "Pgx", envs_per_thread=64),
    "gfootball": Family("gfootball", "Google Research Football", 2**25, 1),
}
# Stored policies still run on EnvPool's ViZDoom, whose action space is a real-valued Box without this option.
_LOADABLE_FAMILIES = FAMILIES | {
    "vizdoom": Family("vizdoom", "ViZDoom", 2**25, 1, {"use_combined_action": True})
}
# The packages that reimplement Gymnasium's own tasks.
_GYMNASIUM_PACKAGES = ("mujoco.gym", "box2d", "toy_text")
# EnvPool searches `envpool_assets` for these tasks' levels, but ships them in `envpool`. Without its levels,
# Sokoban uses one fixed level.
_MISPLACED_LEVELS = ("Sokoban-v0",)
# The reference has no time limit, and an episode can outlast the `max_episode_steps` that EnvPool declares.
_NO_TIME_LIMIT = ("Game2048-v1", "LqrLqr21-v1", "LqrLqr62-v1")
# The options that curiobench sets, which `env_kwargs` may not override.
_RESERVED_OPTIONS = {"num_envs", "batch_size", "num_threads", "thread_affinity_offset", "max_num_players"}
_RESERVED_OPTIONS |= {"base_path", "seed", "env_seed", "gym_reset_return_info"}


@dataclass(frozen=True)
class EnvPoolTask(ExternalTask):
    envpool_package: str = ""
    family: str = ""
    title: str = ""
    simulator_bytes: int = 0
    envs_per_thread: int = 1
    canonical_id: str = ""

    @property
    def protocol(self) -> dict[str, object]:
        # Results from the one fixed level lack this key, so they are not pooled with these.
        return super().protocol | ({"levels": "sampled"} if self.canonical_id in _MISPLACED_LEVELS else {})

    @property
    def envpool_options(self) -> dict[str, object]:
        from envpool.registration import package_base_path

        level_path = {"base_path": package_base_path} if self.canonical_id in _MISPLACED_LEVELS else {}
        return {**_LOADABLE_FAMILIES[self.envpool_package].options, **self.kwargs, **level_path}

    def preprocess_observations(self, raw_obs: Any) -> Any:
        # An observation with one key is a dict in a batch, but not in the space.
        return super().preprocess_observations(
            *raw_obs.values() if isinstance(raw_obs, dict) and len(raw_obs) == 1 else [raw_obs]
        )


def list_registered_tasks() -> dict[str, tuple[str, int]]:
    """Map each task id in the packages of `FAMILIES` to its package and its number of players."""
    from envpool.registration import registry

    entries = {
        name: (path.removeprefix("envpool."), options.get("max_num_players", 1))
        for name, (path, _, options) in registry.specs.items()
    }
    return {name: entry for name, entry in entries.items() if entry[0] in FAMILIES}


def get_aliases(name: str) -> list[str]:
    """Return every id under which EnvPool registers the task `name`. The first is its canonical id."""
    from envpool.registration import registry

    return [alias for alias, spec in registry.specs.items() if spec == registry.specs[name]]


def list_settable_kwargs(name: str) -> set[str]:
    """Return the names of the options of the task `name` that `env_kwargs` may set."""
    return set(_make_spec(name, {}).config._fields) - _RESERVED_OPTIONS


def describe_task(name: str, kwargs: Mapping[str, Any]) -> EnvPoolTask:
    """Build the task `name` from its EnvPool spec under `kwargs`. Raise EnvError if it is unsupported."""
    from envpool.registration import registry

    from curiobench.envs.tasks.spaces import Actions, Observations

    package = registry.specs[name][0].removeprefix("envpool.")
    family = _LOADABLE_FAMILIES[package]
    spec = _make_spec(name, {**family.options, **kwargs})
    try:
        if spec.config.max_num_players > 1:
            raise ValueError(
                f"it has {spec.config.max_num_players} players, and only single-agent tasks are supported"
            )
        with warnings.catch_warnings(action="ignore"):  # about the precision of float64 bounds
            observations, actions = Observations(spec.observation_space), Actions(spec.action_space)
    except ValueError as error:
        raise EnvError(f"{name} cannot be used: {error}") from None
    time_limit, state_keys = spec.config.max_episode_steps, spec.state_array_spec
    canonical_id = get_aliases(name)[0]
    has_limit = time_limit < 2**31 - 1 and (
        canonical_id not in _NO_TIME_LIMIT or "max_episode_steps" in kwargs
    )
    return EnvPoolTask(
        name,
        observations.shape,
        time_limit if has_limit else DEFAULT_TIME_LIMIT,
        time_limit_imposed=not has_limit,
        continuous=actions.continuous,
        threshold=_find_threshold(name) if package in _GYMNASIUM_PACKAGES else None,
        success_key=next((key for key in ("is_success", "success") if f"info:{key}" in state_keys), None),
        env_kwargs=repr(dict(kwargs)),
        binary_features=observations.binary,
        observations=observations,
        envpool_package=package,
        family=family.name,
        title=family.title,
        simulator_bytes=family.simulator_bytes,
        envs_per_thread=family.envs_per_thread,
        canonical_id=canonical_id,
    )


def _find_threshold(name: str) -> float | None:
    """Return Gymnasium's `reward_threshold` for `name` or, if that version is retired, for its newest version.

    EnvPool's own `reward_threshold` is not used: it is 0 on every robotics task, 10 on all of Meta-World, and Ant's
    on Hopper.
    """
    from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id, registry

    namespace, base_name, _ = parse_env_id(name)
    newest_id = get_env_id(namespace, base_name, find_highest_version(namespace, base_name))
    thresholds = (registry[env_id].reward_threshold for env_id in (name, newest_id) if env_id in registry)
    # Pusher's 0 is a placeholder too: all its rewards are negative.
    return next(filter(None, thresholds), None)


def _make_spec(name: str, options: Mapping[str, Any]) -> Any:
    """Return EnvPool's spec of `name` under `options`. Raise EnvError if EnvPool rejects them."""
    import envpool

    try:
        return envpool.make_spec(name, **options)
    except (ImportError, RuntimeError, ValueError) as error:  # such as Procgen without Qt
        raise EnvError(f"{name} cannot be used: {' '.join(str(error).split())}") from None
    except TypeError:  # its message lists C++ types
        defaults = envpool.make_spec(name).config
        default_values = ", ".join(f"{key}={getattr(defaults, key)!r}" for key in options)
        raise EnvError(
            f"{name} needs env_kwargs of the same types as its defaults, {default_values}"
        ) from None
