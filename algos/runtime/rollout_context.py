"""The inputs that all three collectors share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curiobench.algos.rollout import Act
from curiobench.algos.runtime.rollout_buffer import RolloutBuffer
from curiobench.envs.contract import Envs
from curiobench.envs.episode_statistics import EpisodeStatistics


class Recurrence(NamedTuple):
    step: Callable[[Tensor, Tensor], Tensor]  # maps an observation and the state to the next state
    state: Tensor  # carried from one rollout to the next


class RolloutContext(NamedTuple):
    env_groups: Sequence[Envs]
    act: Act
    make_inputs: Callable[[int], Tensor]  # the second argument of `act`, for a number of steps
    recurrence: Recurrence | None
    buffer: RolloutBuffer
    episode_statistics: EpisodeStatistics

    def get_recurrent_state(self) -> tuple[Tensor, ...]:
        """Return a 1-tuple of the masked state of all environments, or `()` if the policy is not recurrent."""
        if not self.recurrence:
            return ()
        states = self.recurrence.state.tensor_split(len(self.env_groups), 1)
        return (torch.cat(list(map(mask_recurrent_state, states, self.env_groups)), 1),)


def mask_recurrent_state(state: Tensor, envs: Envs) -> Tensor:
    """Return `state` with zeros for those of `envs` that are at the start of an episode."""
    return state * (envs.length > 0)[..., None]
