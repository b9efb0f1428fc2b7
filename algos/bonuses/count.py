"""Counts: a bonus for observations that have seldom been seen, in this episode or in the whole run.

    bonus = 1 / sqrt(N(s'))        or, with `first_visit`,        bonus = 1 if N(s') = 1, and else 0

N includes the visit itself. Within an episode it is exact, and includes the episode's first observation. A lifelong
count is pooled over a seed's environments, and includes the whole of the latest rollout. `hashing.py` defines which
observations count as equal.

Strehl and Littman 2008, "An Analysis of Model-Based Interval Estimation for Markov Decision Processes"; Tang et al.
2017, "#Exploration", for hashing; Raileanu and Rocktaschel 2020, "RIDE", for counts that restart with each episode.
Departure: RIDE counts states of MiniGrid's whole grid, and we count the agent's partial observations.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import CountSettings
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.episodes import EpisodicCounts
from curiobench.algos.hashing import Hasher
from curiobench.algos.returns import seed_mean
from curiobench.algos.settings import EpisodeSteps, Presets
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config(CountSettings):
    scope: Literal["episode", "life"] = "episode"
    """Whether counts start again with each episode."""
    first_visit: Annotated[bool, Only(scope="episode")] = False
    """Reward only the first visit."""
    memory_size: Annotated[EpisodeSteps, Only(scope="episode")] = 30_000
    """The most steps of an episode that are remembered. The default is the task's time limit."""


PRESETS: Presets = {"minigrid": dict(first_visit=True), "deep_sea": dict(scope="life")}
CODED_OBS = True
TABLE_BITS = 16


def EPISODIC(config: Config) -> bool:
    return config.scope == "episode"


def workload(config: Config) -> Workload:
    size = config.memory_size * EPISODIC(config)
    return Workload(hidden=(), remembered=size, compared=size // 4)


class EpisodicCountBonus:
    """The bonus for `scope` "episode", from exact counts of the hashes in each environment's current episode."""

    def __init__(self, config: Config, stack: Stack) -> None:
        self.first_visit, self.counts = config.first_visit, EpisodicCounts(config, stack)

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor
    ) -> tuple[Tensor, Metrics]:
        visits = self.counts(obs, next_obs, first)
        is_first_visit = (visits == 1).float()
        bonus = is_first_visit if self.first_visit else visits.rsqrt()
        return bonus, {"first_visits": seed_mean(is_first_visit)}


class LifelongCountBonus:
    """A count-min sketch, so that memory is fixed: each half of a hash indexes a counter, and the smaller is used."""

    def __init__(self, config: Config, stack: Stack) -> None:
        self.hasher = Hasher(stack, config.resolution)
        self.table = torch.zeros(len(stack.seeds), 2, 2**TABLE_BITS, dtype=torch.int32, device=stack.device)

    def remember(self, next_obs: Tensor) -> None:
        self.hasher.observe(next_obs)
        indices = self._get_counter_indices(next_obs)
        self.table.scatter_add_(2, indices, torch.ones_like(indices, dtype=torch.int32))

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Metrics]:
        visits = self.table.gather(2, self._get_counter_indices(next_obs[:, None])).amin(1)
        return visits.clamp(min=1).rsqrt(), {}

    def _get_counter_indices(self, obs: Tensor) -> Tensor:
        """Return the low and the high half of the hash of each of `obs`, `[seeds, 2, samples]`."""
        hashes = self.hasher(obs).flatten(1).long()
        return torch.stack([hashes, hashes >> TABLE_BITS], 1) & (1 << TABLE_BITS) - 1


def Bonus(config: Config, stack: Stack) -> EpisodicCountBonus | LifelongCountBonus:
    return (EpisodicCountBonus if EPISODIC(config) else LifelongCountBonus)(config, stack)
