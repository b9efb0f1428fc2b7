"""What an algorithm file and a bonus file must provide. `declarations.py` has what they may add."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

from torch import Tensor

from curiobench.algos.stack import Metrics, Stack


class Config(Protocol):
    """Any dataclass: each field is a setting."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


class Policy(Protocol):
    """Every tensor in it starts with the seed axis, and is saved under its attribute's name."""

    def __call__(self, obs: Tensor, noise: Tensor, /) -> Tensor:
        """Return the actions to evaluate, from observations `[seeds, envs, ...]` and uniform noise."""


class Bonus(Protocol):
    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor, /) -> tuple[Tensor, Metrics]:
        """Return the bonus `[seeds, samples]` of transitions `[seeds, samples, ...]`, and train on them.

        Under DQN these are samples. To count visits, add `remember(next_obs)`, which gets each rollout once.
        """


class EpisodicBonus(Protocol):
    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor, /
    ) -> tuple[Tensor, Metrics]:
        """Return the bonus `[seeds, time, envs]` of the next rollout. `first` is true where `obs` begins an episode."""


class AlgorithmFile(Protocol):
    train: Callable[[Config, Stack, Policy], Iterator[Metrics]]
    Policy: Callable[[Config, Stack], Policy]


class BonusFile(Protocol):
    """Its `Bonus` may instead be an `nn.Module` for one seed, which `adapters/module_bonus.py` runs."""

    Bonus: Callable[[Config, Stack], Bonus | EpisodicBonus]
