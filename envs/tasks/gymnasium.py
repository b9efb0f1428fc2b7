"""Describes any registered Gymnasium environment as a task, and validates it with a short rollout."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.wrappers import TimeLimit

from curiobench.envs.tasks.checked_env import CheckedEnv, get_registered_spec
from curiobench.envs.tasks.env_kwargs import (
    EnvParameter,
    check_kwargs,
    check_time_limit,
    drop_registered_scores,
    get_parameters,
)
from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT, ExternalTask
from curiobench.envs.tasks.global_rng import IsolatedRng, preserve_global_rng
from curiobench.envs.tasks.registry import TASKS
from curiobench.envs.tasks.task import Task

VALIDATION_STEPS, VALIDATION_EPISODES = 100, 3
# For an environment that ends its own episodes, and so may have an unregistered limit. ale-py's is 108,000 frames.
EPISODIC_TIME_LIMIT = 120_000


@dataclass(frozen=True)
class GymnasiumTask(ExternalTask):
    success_key: str | None = "is_success"
    backends: tuple[str, ...] = ("gymnasium",)
    # The global generators that it neither imports nor used during validation.
    unused_generators: tuple[str, ...] = ()

    family, title = "gymnasium", "Gymnasium"


def describe_task(name: str, kwargs: Mapping[str, Any] = {}, validate_kwargs: bool = True) -> Task:
    """Build the task for the Gymnasium id `name` under `kwargs`. Raise EnvError if it is unsupported."""
    spec = get_registered_spec(name, kwargs)
    parameters = _get_registered_parameters(get_registered_spec(name)) if kwargs else {}
    if validate_kwargs:
        check_kwargs(spec.id, kwargs, parameters)
        check_time_limit(spec.id, spec.max_episode_steps)
    with preserve_global_rng():
        env = CheckedEnv(spec, seed=0)
        builtin_task = TASKS.get(spec.id)
        is_unmodified = not env.needs_rng_isolation and not spec.kwargs
        if builtin_task and is_unmodified and spec.max_episode_steps == builtin_task.time_limit:
            return replace(builtin_task, name=name)
        # An environment that wraps another `gymnasium.make` inherits its time limit.
        inner_limits = [
            getattr(layer.spec, "max_episode_steps", None)
            for layer in env.list_layers()
            if isinstance(layer, TimeLimit)
        ]
        declared_limit = min(filter(None, [spec.max_episode_steps, *inner_limits]), default=None)
        time_limit = int(declared_limit or DEFAULT_TIME_LIMIT)
        trajectory = _record_trajectory(env, time_limit)
        is_deterministic = trajectory == _record_trajectory(CheckedEnv(spec, seed=0), time_limit)
        unused_generators = env.rng.list_unused_generators() if isinstance(env.rng, IsolatedRng) else ()
        if declared_limit is None and _is_episodic(env):
            time_limit = EPISODIC_TIME_LIMIT
    determinism_note = f"{name} does not repeat from its seed, so neither do these runs."
    task = GymnasiumTask(
        name,
        env.shape,
        time_limit,
        continuous=env.continuous,
        env_kwargs=repr(dict(kwargs)),
        time_limit_imposed=declared_limit is None,
        binary_features=env.observations.binary,
        observations=env.observations,
        threshold=spec.reward_threshold,
        unused_generators=unused_generators,
        notes=() if is_deterministic else (determinism_note,),
    )
    return drop_registered_scores(task, kwargs, parameters)


def _get_registered_parameters(spec: EnvSpec) -> dict[str, EnvParameter]:
    """Return the parameters of the constructor of `spec`, with the registered arguments as their defaults."""
    constructor = (
        load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    )
    parameters = get_parameters(constructor) if constructor else {}
    for name, value in (spec.kwargs | {"max_episode_steps": spec.max_episode_steps}).items():
        parameters[name] = replace(parameters.get(name, EnvParameter()), default=value)
    return parameters


def _is_episodic(env: CheckedEnv) -> bool:
    """Return whether `env` ends an episode of random actions within EPISODIC_TIME_LIMIT steps."""
    action_space, obs = copy.deepcopy(env.env.action_space), np.zeros(env.shape, env.dtype)
    action_space.seed(0)
    env.reset(obs)
    # A failure within DEFAULT_TIME_LIMIT is reported by the checked steps of training. A later one is never reached.
    with contextlib.suppress(Exception), env.rng:
        for _ in range(EPISODIC_TIME_LIMIT):
            _, _, terminated, truncated, _ = env.env.step(action_space.sample())
            if terminated or truncated:
                return True
    return False


def _record_trajectory(env: CheckedEnv, time_limit: int) -> list[object]:
    """Return the observation hashes and rewards of a few short episodes of random actions in `env`."""
    action_space, obs = copy.deepcopy(env.env.action_space), np.zeros(env.shape, env.dtype)
    action_space.seed(0)
    trajectory: list[object] = []

    def record_step(*values: object) -> None:
        env.check_finite(obs)
        trajectory.append((hash(obs.tobytes()), *values))

    for _ in range(VALIDATION_EPISODES):
        env.reset(obs)
        record_step()
        for _ in range(min(time_limit, VALIDATION_STEPS - len(trajectory))):
            reward, terminated, truncated, _ = env.step(action_space.sample(), obs)
            record_step(reward)
            if terminated or truncated:
                break
    return trajectory
