"""A wrapper that seeds one Gymnasium environment, validates every step, and normalises the result types."""

import contextlib
import copy
import importlib
import inspect
import warnings
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from curiobench.envs.tasks.global_rng import IsolatedRng
from curiobench.envs.tasks.spaces import Actions, LeafSpace, Observations
from curiobench.envs.tasks.task import EnvError

Array = NDArray[Any]

# Each instance has separate running statistics, so evaluation and training would use different scales.
_UNSUPPORTED_WRAPPERS = {
    wrappers.NormalizeReward: "scores would not be the task's own; --normalize-reward scales rewards for learning only",
    wrappers.NormalizeObservation: "evaluation would start from other statistics; use --standardize-obs instead",
}


def get_registered_spec(name: str, kwargs: Mapping[str, Any] = {}) -> EnvSpec:
    """Return the spec of `name`, which is `Id` or `module:Id`, with `kwargs` applied as in `gymnasium.make`.

    An id without a version resolves to the newest version.
    """
    module, _, env_id = name.rpartition(":")
    if module:
        with warnings.catch_warnings():
            # A user's module is executed again on each import.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            importlib.import_module(module)
    versions = [spec for spec in gymnasium.registry.values() if spec.id == f"{env_id}-v{spec.version}"]
    spec = max(versions, key=lambda spec: spec.version or 0) if versions else gymnasium.spec(env_id)
    arguments = spec.kwargs | dict(kwargs)
    time_limit = arguments.pop("max_episode_steps", spec.max_episode_steps)
    return replace(spec, max_episode_steps=time_limit, kwargs=arguments)


class CheckedEnv:
    """A seeded, validated environment. Use it within `preserve_global_rng()`. It adds no time limit."""

    def __init__(
        self, spec: EnvSpec, seed: int, render: bool = False, excluded_generators: Collection[str] = ()
    ) -> None:
        self.name = spec.id
        self.seed: int | None = seed  # until the first reset
        # Gymnasium's checking wrappers would slow every step, and are stricter than most trainers.
        unchecked_spec = replace(spec, disable_env_checker=True, order_enforce=False, max_episode_steps=None)
        render_kwargs: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        with IsolatedRng(seed, purpose=1):
            self.env = gymnasium.make(unchecked_spec, **render_kwargs)
        weakref.finalize(self, self.env.close)
        # Gymnasium's own environments draw only from `np_random`.
        self.needs_rng_isolation = not str(spec.entry_point).startswith("gymnasium.")
        # Separate from the constructor's state, where `np.random.seed(0)` would make all instances identical.
        self.rng = (
            IsolatedRng(seed, excluded_generators=excluded_generators)
            if self.needs_rng_isolation
            else contextlib.nullcontext()
        )
        try:
            self.observations = Observations(getattr(self.env, "observation_space", None))
            self.continuous = Actions(getattr(self.env, "action_space", None)).continuous
        except ValueError as error:
            raise self.make_error(str(error)) from None
        self._check_compatibility()
        self.space = self.env.observation_space
        self.shape, self.dtype = self.observations.shape, self.observations.dtype
        needs_encoding = self.observations.image_axes or self.observations.parts[0].one_hot_ranges
        # An observation of this shape is copied without conversion.
        self.passthrough_shape = self.shape if not needs_encoding and self.shape == self.space.shape else None
        unwrapped = self.env.unwrapped
        unwrapped.np_random = np.random.default_rng(seed)  # in case `reset` does not forward the seed
        for offset, attribute in enumerate(("observation_space", "action_space"), 1):
            if attribute in vars(unwrapped) or isinstance(
                getattr(type(unwrapped), attribute, None), gymnasium.Space
            ):
                # A class attribute is shared by all instances.
                space = copy.deepcopy(getattr(unwrapped, attribute))
                setattr(unwrapped, attribute, space)
                if isinstance(space, gymnasium.Space):
                    space.seed(seed + offset * 2**31)

    def list_layers(self) -> list[gymnasium.Env[Any, Any]]:
        """Return the wrappers, outermost first, followed by the unwrapped environment."""
        layers = [self.env]
        while isinstance(layers[-1], gymnasium.Wrapper):
            layers.append(layers[-1].env)
        return layers

    def reset(self, out: Array) -> None:
        """Start an episode, and write its first observation to `out`."""
        with self.rng:
            result, self.seed = self.env.reset(seed=self.seed), None
        if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], dict | None):
            raise self.make_error(
                f"reset must return two values, (observation, info), but it returned {_describe_value(result)}"
            )
        self._write_obs(result[0], out, "reset")

    def step(self, action: Any, out: Array) -> tuple[float, bool, bool, bool]:
        """Apply `action`, write the observation to `out`, and return (reward, terminated, truncated, success)."""
        with self.rng:
            result = self.env.step(action)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise self.make_error(
                "step must return five values, (observation, reward, terminated, truncated, info),"
                f" but it returned {_describe_value(result)}"
            )
        obs, reward, terminated, truncated, info = result
        self._write_obs(obs, out, "step")
        if type(reward) is not float:
            reward = self._to_scalar(reward, "reward")
        if not abs(reward) < 3e38:  # in float32
            raise self.make_error(f"step returned a reward of {reward}, which is not a finite number")
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = (
                bool(terminated is not None and self._to_scalar(terminated, "terminated")),
                bool(truncated is not None and self._to_scalar(truncated, "truncated")),
            )
        return reward, terminated, truncated, isinstance(info, dict) and self._read_success(info)

    def check_finite(self, observations: Array) -> None:
        """Raise EnvError for NaN or infinity in `observations`. `step` does not, as checking a batch is faster."""
        if not np.isfinite(observations).all():
            raise self.make_error("it returned an observation that is NaN, infinite or too large for float32")

    def make_error(self, cause: str) -> EnvError:
        """Return an EnvError whose one-line message names the environment and `cause`."""
        return EnvError(f"the environment {self.name} cannot be used: {' '.join(cause.split())}")

    def _read_success(self, info: Mapping[str, Any]) -> bool:
        """Return whether `info` reports success, under the same keys as on EnvPool.

        `success` is a common key, so its value is ignored unless it is a scalar.
        """
        if (value := info.get("is_success")) is not None:
            return self._to_scalar(value, "is_success") > 0
        array = None if (value := info.get("success")) is None else _to_numeric_array(value)
        return array is not None and array.size == 1 and bool(array.item() > 0)

    def _check_compatibility(self) -> None:
        """Raise EnvError if the environment has an unsupported wrapper, or if its `reset` takes no seed."""
        for layer in self.list_layers():
            for wrapper, reason in _UNSUPPORTED_WRAPPERS.items():
                if isinstance(layer, wrapper):
                    raise self.make_error(f"remove its {wrapper.__name__} wrapper, with which {reason}")
        parameters = inspect.signature(self.env.unwrapped.reset).parameters.values()
        if not any(
            parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters
        ):
            raise self.make_error("reset must take a seed, as in reset(self, *, seed=None, options=None)")

    def _write_obs(self, obs: Any, out: Array, method_name: str) -> None:
        """Validate `obs` and write its features to `out`. They are copied, as the environment may reuse its array."""
        if type(obs) is np.ndarray and obs.shape == self.passthrough_shape and obs.dtype == self.space.dtype:
            out[:] = obs  # the fast path
            return
        for part in self.observations.parts:
            values = self._extract_part(obs, part, method_name)
            if axes := self.observations.image_axes:
                out[...] = values.transpose(axes)
                continue
            out[part.start : part.stop] = features = part.encode_values(values[None])[0]
            if part.one_hot_ranges and np.count_nonzero(features) < values.size:
                raise self.make_error(
                    f"{method_name} returned the observation{_format_path(part)} {part.select_values(obs)!r},"
                    f" which is not in its space, {part.space}"
                )

    def _extract_part(self, obs: Any, part: LeafSpace, method_name: str) -> Array:
        """Return the values of `part` in `obs`, in the shape of its space. Raise EnvError if they are invalid."""
        try:
            value, shape = part.select_values(obs), part.space.shape
        except (LookupError, TypeError):
            raise self.make_error(
                f"{method_name} returned an observation without{_format_path(part)}, which its space has"
            ) from None
        if type(value) is np.ndarray and value.shape == shape and value.dtype == part.space.dtype:
            return value
        prefix = f"{method_name} returned an observation{_format_path(part)}"
        if (array := _to_numeric_array(value)) is None:
            raise self.make_error(f"{prefix} that is {_describe_value(value)}, not numbers for {part.space}")
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise self.make_error(f"{prefix} of shape {array.shape}, but its space has shape {shape}")
        if self.observations.image_axes and not (
            array.min() >= 0 and array.max() <= 255 and (array.max() > 1 or (array % 1 == 0).all())
        ):
            raise self.make_error(
                f"{prefix} from {array.min():g} to {array.max():g},"
                " but its space holds integers from 0 to 255"
            )
        return array.reshape(shape)

    def _to_scalar(self, value: Any, field_name: str) -> float:
        """Return `value` as a float. Raise EnvError, naming `field_name`, if it is not a scalar."""
        if (array := _to_numeric_array(value)) is None or array.size != 1:
            raise self.make_error(f"its {field_name} must be one number, but it is {_describe_value(value)}")
        return float(array.item())


def _format_path(part: LeafSpace) -> str:
    """Format `part.path` as subscripts after a space, such as ` ['goal'][0]`. An empty path gives an empty string."""
    return " " * bool(part.path) + "".join(f"[{key!r}]" for key in part.path)


def _to_numeric_array(value: Any) -> Array | None:
    """Convert a number, nested lists, an array or a tensor to an array. Return None if `value` is not numeric."""
    try:
        array = np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)
        if array.dtype == object:  # such as a Decimal, or a row of a mixed table
            array = np.reshape([float(item) for item in array.flat], array.shape)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _describe_value(value: Any) -> str:
    """Describe the type and size of `value`, for an error message."""
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} values"
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    return f"of type {type(value).__name__}"
