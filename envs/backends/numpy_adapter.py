"""Converts between the NumPy arrays of a simulator on the host and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from curiobench.envs.contract import RawStep

Array = NDArray[Any]


def derive_host_seeds(keys: Tensor) -> list[int]:
    """Return a seed below 2^31 for each of `keys`."""
    return (keys.flatten() & 0x7FFFFFFF).tolist()


class NumpyAdapter:
    """Converts between `[seeds, envs, ...]` tensors and a simulator's arrays, which have one batch axis."""

    def __init__(self, keys: Tensor, action_space: Any, subset: Sequence[int] = ()) -> None:
        from curiobench.envs.tasks.spaces import Actions  # the tensor back end must not import Gymnasium

        self.shape = tuple(keys.shape)
        self.actions = Actions(action_space, subset)

    def convert_actions(self, action: Tensor) -> Array:
        """Return the agent's `action` as a batch in the simulator's action space."""
        array: Array = action.numpy()
        if array.shape != ((*self.shape, self.actions.count) if self.actions.continuous else self.shape):
            raise ValueError(
                f"actions have shape {array.shape}, which is invalid for {self.shape} environments with"
                f" action space {self.actions.space}"
            )
        return self.actions(array)

    def to_tensor(self, array: Array) -> Tensor:
        """Return `array` as a tensor, with its batch axis split into `[seeds, envs]`."""
        return torch.from_numpy(array.reshape(self.shape + array.shape[1:]))

    def build_step(self, obs: Array, next_obs: Array, score: Array, *flags: Array) -> RawStep:
        """Build a `RawStep` from a simulator's arrays. `flags` are terminated, truncated and life_lost."""
        obs_tensor = self.to_tensor(obs)
        return RawStep(
            obs_tensor,
            obs_tensor if next_obs is obs else self.to_tensor(next_obs),
            self.to_tensor(score.astype(np.float32, copy=False)),
            *map(self.to_tensor, flags),
        )
