"""Never give up: a bonus for features unlike the rest of the episode's, raised where they are new to the whole run.

    episodic = 1 / (sqrt(sum of K) + c)        K = e / (max(d / mean d - x, 0) + e)
    bonus = episodic * clip(1 + (n(s') - mean n) / std n, 1, L)

The sum is over the k nearest of the episode's earlier observations, d is the squared distance between features that an
inverse model trains, and n is RND's error. The means are over the run so far, in all of a seed's environments.

Badia et al. 2020, "Never Give Up: Learning Directed Exploration Strategies". The formula and its constants follow the
reproduction in github.com/swan-utokyo/deir. Departures: this is the reward alone, without NGU's agent. The bonus is not
cut to 0 where its denominator passes 8, which takes a k of 64 or more. The networks are those of `icm.py` and `rnd.py`,
with their own optimisers and one step a rollout.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, NetworkSettings
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.episodes import EpisodicMemory, nearest
from curiobench.algos.networks import Standardizer
from curiobench.algos.representations import ControllableFeatures, Distillation
from curiobench.algos.returns import per_seed
from curiobench.algos.settings import Count, EpisodeSteps, PerSeed
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config(NetworkSettings):
    k: Count = 10
    """Neighbours."""
    memory_size: EpisodeSteps = 30_000
    """The most steps of an episode that are remembered. The default is the task's time limit."""
    lifelong: bool = True
    """Multiply by RND's factor. Without it, only the episodic half is left."""
    max_factor: Annotated[PerSeed[Annotated[float, Meta(ge=1)]], Only(lifelong=True)] = 5.0
    """L, the most that the factor can be."""


PRESETS = NETWORK_PRESETS | {"minigrid": dict(learning_rate=3e-4)}
EPISODIC = True
CODED_OBS = True
KERNEL_EPSILON, CLUSTER_DISTANCE, PSEUDO_COUNT = 1e-4, 0.008, 0.001  # e, x and c


def workload(config: Config) -> Workload:
    size = config.memory_size
    return Workload(hidden=(2 * config.width,), remembered=size, item_size=config.feature_size, compared=size)


def compute_episodic_bonus(distances: Tensor, mean_distance: Tensor | float) -> Tensor:
    """Return the episodic term from squared `distances` `[..., k]`. A missing neighbour's is infinite."""
    kernel = KERNEL_EPSILON / ((distances / mean_distance - CLUSTER_DISTANCE).clamp(min=0) + KERNEL_EPSILON)
    return 1 / (kernel.sum(-1).sqrt() + PSEUDO_COUNT)


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        random = stack.random("bonus")
        self.config, self.features = config, ControllableFeatures(config, stack, random)
        self.memory = EpisodicMemory(stack, config.memory_size, self.features.encoder.size)
        # The sum and the count of all neighbour distances so far.
        self.totals = torch.zeros(len(stack.seeds), 1, 2, dtype=torch.float64, device=stack.device)
        self.novelty = Distillation(config, stack, random) if config.lifelong else None
        self.errors = Standardizer(stack, 1)  # tracks mean n and std n

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor
    ) -> tuple[Tensor, Metrics]:
        features, next_features, metrics = self.features(obs, action, next_obs)
        history, mask = self.memory.extend(features, first)
        distances = nearest(next_features.transpose(1, 2), history, mask, self.config.k).transpose(1, 2)
        bonus = compute_episodic_bonus(distances, self._update_mean_distance(distances))
        if not self.novelty:
            return bonus, metrics

        self.novelty.observe(next_obs)
        error = self.novelty.error(next_obs)
        self.errors.observe(error[..., None])
        factor = (1 + self.errors(error.detach()[..., None])[..., 0]).clamp(min=1)
        factor = factor.clamp(max=per_seed(self.config.max_factor, factor))
        return bonus * factor, metrics | self.novelty.learn(error)

    def _update_mean_distance(self, distances: Tensor) -> Tensor:
        """Return the running mean of all neighbours' `distances` at each step, `[seeds, time, 1, 1]`."""
        is_finite = distances.isfinite()
        step_totals = torch.stack(
            [distances.where(is_finite, 0).sum((2, 3)), is_finite.sum((2, 3)).float()], -1
        )
        totals = self.totals + step_totals.double().cumsum(1)
        self.totals.copy_(totals[:, -1:])
        return (totals[..., 0] / totals[..., 1]).float().clamp(min=1e-12)[..., None, None]
