"""`Batch`, the transitions of a rollout, and functions that index them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from curiobench.envs.tracing import materialized

# Maps observations `[seeds, envs, ...]` and an input for each environment, usually noise, to actions.
# If the rollout declares `outputs`, it returns a dict of those tensors too.
Act = Callable[[Tensor, Tensor], Tensor | tuple[Tensor, dict[str, Tensor]]]


class Recurrent(Protocol):
    """The memory of a policy that acts on a state, `[seeds, envs, size]`, instead of the observation."""

    def blank(self, num_envs: int) -> Tensor: ...
    def step(self, obs: Tensor, state: Tensor) -> Tensor: ...


class Batch(NamedTuple):
    """Consecutive transitions, `[seeds, time, envs, ...]`. `envs.contract.Step` describes the fields."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor
    truncated: Tensor
    life_lost: Tensor
    length: Tensor
    last_obs: Tensor  # `[seeds, 1, envs, ...]`: the observation to act on after the last step
    memory: tuple[Tensor, ...] = ()  # a recurrent policy's state before `obs[:, 0]`, and before `last_obs`
    bonus: Tensor | None = None  # an episodic bonus, computed during collection
    outputs: dict[str, Tensor] | None = None  # what the acting policy computed, such as log-probabilities

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated

    @property
    def terminal(self) -> Tensor:
        """True where later rewards are excluded from the return."""
        return self.terminated | self.life_lost

    def scaled(self, factor: Tensor | float) -> "Batch":
        """Return a copy with `reward` multiplied by `factor`, which is a scalar or `[seeds]`."""
        return self._replace(
            reward=self.reward * (factor.view(-1, 1, 1) if isinstance(factor, Tensor) else factor)
        )


def take(items: Tensor, index: Tensor) -> Tensor:
    """Index each seed's `items`, `[seeds, n, ...]`, with its row of `index`, giving `[*index.shape, ...]`."""
    seed_count, item_count = items.shape[:2]
    offsets = item_count * torch.arange(seed_count, device=index.device)
    return select_rows(items.flatten(0, 1), index + offsets.view(-1, *[1] * (index.dim() - 1)))


def select_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[index]`. Unlike advanced indexing, this copies whole rows at a time."""
    rows = materialized(table.index_select(0, materialized(index).flatten()))
    return rows.view(*index.shape, *table.shape[1:])


def get_frame_indices(newest_index: Tensor, length: Tensor, stack_size: int) -> Tensor:
    """Return the `stack_size + 1` frames of each transition, oldest first, on a new last axis.

    Frames are stored consecutively, and `newest_index` is that of the newest frame of `next_obs`. Where the episode's
    `length` is under `stack_size`, its first frame repeats.
    """
    ages = torch.arange(stack_size, -1, -1, device=length.device).minimum(length.long()[..., None])
    return newest_index[..., None] - ages
