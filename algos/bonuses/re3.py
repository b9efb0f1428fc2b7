"""Random encoders for efficient exploration: a bonus for observations far from those remembered.

    bonus = log(1 + |phi(s') - its k-th nearest neighbour|)

Its sum estimates the entropy of the states visited. The features phi are those of a fixed random network, so there is
nothing to train.

Seo et al. 2021, "State Entropy Maximization with Random Encoders for Efficient Exploration". Departures from the
authors' code for MiniGrid: it averages the five least distances, scales them before the logarithm, and adds the result
to the advantage, where ours is a reward. It pools all environments, and our neighbours are among the latest
`memory_size` steps of one: the step's own or, for DQN's samples, any. The nearest is skipped, since it is the
step itself. The encoder is ICM's small one, and its input is standardised by statistics that go on moving.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.declarations import Only, Workload
from curiobench.algos.embedding import Embedding
from curiobench.algos.episodes import Window, nearest
from curiobench.algos.settings import Count
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config:
    k: Count = 3
    """Which neighbour counts."""
    memory_size: Count = 1024
    """Steps that each environment remembers."""
    feature_size: Annotated[Count, Only(pixels=False)] = 16
    """Features of a vector observation. Frames have 288."""
    width: Annotated[Count, Only(pixels=False)] = 32
    """Hidden units in the random network."""

    def __post_init__(self) -> None:
        if self.memory_size <= self.k:
            raise ValueError(f"memory_size must be more than k, {self.k}")


CODED_OBS = True


def workload(config: Config) -> Workload:
    size = config.memory_size
    return Workload(hidden=(config.width,), remembered=size, item_size=config.feature_size, compared=size)


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.k = config.k
        self.encoder = Embedding(stack, stack.random("bonus"), config.width, config.feature_size)
        self.memory = Window(stack, config.memory_size, self.encoder.size)
        self.steps = torch.zeros((), dtype=torch.int64, device=stack.device)

    @torch.no_grad()
    def remember(self, next_obs: Tensor) -> None:
        self.encoder.observe(next_obs)
        self.memory.extend(self.encoder(next_obs))
        self.steps.add_(next_obs.shape[1])

    @torch.no_grad()
    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Metrics]:
        features = self.encoder(next_obs)
        _, env_count, memory_size, _ = self.memory.items.shape
        sample_count = features.shape[1]
        # Assign samples to environments round-robin, so that each step of a rollout queries its own environment.
        padded = F.pad(features, (0, 0, 0, -sample_count % env_count))
        queries = padded.unflatten(1, (-1, env_count)).transpose(1, 2)  # [seeds, envs, queries, features]
        is_filled = torch.arange(memory_size, device=features.device) >= memory_size - self.steps
        distance = nearest(queries, self.memory.items, is_filled, self.k + 1).amax(-1).sqrt()
        bonus = distance.nan_to_num(posinf=0).log1p()  # 0 until there are k + 1 items
        return bonus.mT.flatten(1)[:, :sample_count], {}
