"""Converts Gymnasium spaces for an agent: observations to frames or a flat vector, actions from an index or vector."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.typing import NDArray

Array = NDArray[Any]

MIN_IMAGE_SIZE = 36  # the minimum height and width that the convolutions accept
MAX_ACTION_COMBINATIONS = 1024  # of several discrete actions, to be enumerated as one discrete action
MAX_CHOICE_SIZE = 2**20  # values of one integer action


@dataclass(frozen=True)
class LeafSpace:
    """A space without subspaces, at `path` within an observation space."""

    path: tuple[str | int, ...]
    space: Any
    start: int  # the index of its first feature

    @functools.cached_property
    def one_hot_ranges(self) -> tuple[Array, Array] | None:
        """The minimum and the value count of each component if the space is one-hot encoded, or else None."""
        return _get_integer_ranges(self.space) if isinstance(self.space, Discrete | MultiDiscrete) else None

    @functools.cached_property
    def stop(self) -> int:
        ranges = self.one_hot_ranges
        return self.start + int(ranges[1].sum() if ranges else math.prod(self.space.shape))

    def select_values(self, obs: Any) -> Any:
        """Return the values at `path` in `obs`."""
        return functools.reduce(operator.getitem, self.path, obs)

    def encode_values(self, values: Array) -> Array:
        """Flatten a batch of `values` to features, one-hot encoded if the space is discrete."""
        flat = values.reshape(len(values), -1)
        if self.one_hot_ranges is None:
            return flat
        one_hot: Array = flat.repeat(self.one_hot_ranges[1], 1) == self._one_hot_values
        return one_hot

    @functools.cached_property
    def _one_hot_values(self) -> Array:
        """The value that each one-hot feature represents."""
        assert self.one_hot_ranges
        ranges = zip(*self.one_hot_ranges, strict=True)
        return np.concatenate([minimum + np.arange(count) for minimum, count in ranges])


class Observations:
    """Converts observations of `space` to frames or a flat vector. Raises ValueError if `space` is unsupported."""

    def __init__(self, space: Any) -> None:
        self.parts: list[LeafSpace] = []
        for path, leaf in _iterate_leaves(space, ()):
            self.parts.append(LeafSpace(path, leaf, self.parts[-1].stop if self.parts else 0))
        if not self.parts or not self.parts[-1].stop:
            raise ValueError("its observation space is empty")
        first_space = self.parts[0].space
        # For frames, the permutation that puts the channels first. Otherwise empty.
        self.image_axes = () if self.parts[1:] else _find_image_axes(first_space)
        self.shape = tuple(first_space.shape[axis] for axis in self.image_axes) or (self.parts[-1].stop,)
        self.dtype = np.uint8 if self.image_axes else np.float32
        self.binary = not any(isinstance(part.space, Box) for part in self.parts)

    def __call__(self, batch: Any) -> Array:
        """Return the agent's observations for `batch`, which has one array for each leaf space."""
        if self.image_axes:
            batch_axes = 0, *(axis + 1 for axis in self.image_axes)
            frames = self.parts[0].select_values(batch).transpose(batch_axes)
            return np.ascontiguousarray(frames, np.uint8)
        features = [part.encode_values(part.select_values(batch)) for part in self.parts]
        return np.concatenate(features, 1, dtype=np.float32, casting="unsafe")


class Actions:
    """Converts the agent's actions to those of `space`. Raises ValueError if `space` is unsupported.

    Several discrete components become one discrete action over their combinations or, beyond
    `MAX_ACTION_COMBINATIONS`, continuous components that are rounded. A `subset` restricts a discrete action to those
    indices.
    """

    def __init__(self, space: Any, subset: Sequence[int] = ()) -> None:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise ValueError(
                f"its action space is {_describe_space(space)},"
                " and only Box, Discrete, MultiDiscrete and MultiBinary are supported"
            )
        if isinstance(space, Box) and not space.is_bounded():
            raise ValueError(f"its action space is {space}, but a Box of actions needs finite bounds")
        self.space: Any = space
        shape = space.shape or ()
        if isinstance(space, Box):
            _check_action_range(space)
        self.ranges = None if np.issubdtype(space.dtype, np.floating) else _get_integer_ranges(space)
        self.table: Array | None = None  # the simulator's action for each of the agent's
        if self.ranges and (
            self.ranges[1].size == 1 or math.prod(self.ranges[1].tolist()) <= MAX_ACTION_COMBINATIONS
        ):
            minimum, counts = self.ranges
            combinations = minimum + np.array(list(itertools.product(*map(range, counts))))
            table = combinations.reshape(-1, *shape).astype(space.dtype)
            self.table = table[list(subset)] if subset else table
        self.continuous = self.table is None
        self.count = math.prod(shape) if self.table is None else len(self.table)

    def __call__(self, actions: Array) -> Array:
        """Return the simulator's actions for a batch of the agent's `actions`."""
        space = self.space
        if self.table is not None:
            # EnvPool does not validate actions, and an invalid one is undefined behaviour in its Atari.
            # As uint64, a negative action is also out of range.
            if actions.dtype != np.int64 or actions.view(np.uint64).max() >= self.count:
                raise ValueError(f"actions must be int64 integers from 0 to {self.count - 1}")
            return self.table[actions.ravel()]
        if self.ranges:
            minimum, counts = self.ranges
            offsets = np.floor((actions.reshape(-1, self.count) + 1) / 2 * counts).clip(0, counts - 1)
            return np.asarray(minimum + offsets, space.dtype).reshape(-1, *space.shape)
        half_low, half_high = space.low / 2, space.high / 2  # the sum of the bounds may overflow
        scaled = half_high + half_low + actions.reshape(-1, *space.shape) * (half_high - half_low)
        return np.asarray(scaled.clip(space.low, space.high), space.dtype)


def _check_action_range(space: Box) -> None:
    """Raise ValueError for bounds such as a dtype's extremes, which mean unbounded, so scaling is meaningless."""
    is_float = np.issubdtype(space.dtype, np.floating)
    max_range = float(np.finfo(np.float32).max) if is_float else MAX_CHOICE_SIZE
    half_range = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
    if (half_range >= max_range / 2).any():
        raise ValueError(
            f"its action space is {space}, but high - low must be below {max_range:.7g}: give the Box the bounds"
            " of the actions that the environment expects"
        )


def _iterate_leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield the path and space of each leaf of `space`, which is at `path`. Raise ValueError for an unsupported one."""
    if isinstance(space, Dict | Tuple):
        for key, subspace in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from _iterate_leaves(subspace, (*path, key))
    elif isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        yield path, space
    else:
        raise ValueError(
            f"its observation space {'holds' if path else 'is'} {_describe_space(space)},"
            " and only Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple are supported"
        )


def _get_integer_ranges(space: Any) -> tuple[Array, Array]:
    """Return the minimum and the value count of each integer component of `space`."""
    if isinstance(space, Box):
        minimum = space.low.ravel().astype(np.int64)
        return minimum, space.high.ravel().astype(np.int64) - minimum + 1
    if isinstance(space, MultiBinary):
        return np.zeros(math.prod(space.shape), np.int64), np.full(math.prod(space.shape), 2)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(space.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def _find_image_axes(space: Any) -> tuple[int, ...]:
    """Return the axis permutation that puts the channels first, or () if `space` is not an image."""
    if isinstance(space, Box) and space.dtype == np.uint8 and len(space.shape) == 3:
        for axes in ((2, 0, 1), (0, 1, 2)):
            if min(space.shape[axis] for axis in axes[1:]) >= MIN_IMAGE_SIZE:
                return axes
    return ()


def _describe_space(space: object) -> str:
    return "missing" if space is None else type(space).__name__
