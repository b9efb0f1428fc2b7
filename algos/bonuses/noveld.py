"""NovelD: a bonus for an increase in novelty from s to s', on the first visit to s' in each episode.

    bonus = max(n(s') - alpha n(s), 0)   if s' is new in this episode, and else 0

where n is the norm of RND's error: the distance between a fixed random network's output and a predictor's.

Zhang et al. 2021, "NovelD: A Simple yet Effective Exploration Criterion". Departures from the authors' code: its first
visits are to MiniGrid's whole grid, and ours are to what the agent sees. Its two networks read features from a copy of
the policy's first layers. Ours are those of `rnd.py`, and take one step a rollout on the squared error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, CountSettings, NetworkSettings
from curiobench.algos.declarations import Workload
from curiobench.algos.episodes import EpisodicCounts
from curiobench.algos.representations import Distillation
from curiobench.algos.returns import per_seed
from curiobench.algos.settings import NonNegative, PerSeed
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config(NetworkSettings, CountSettings):
    alpha: PerSeed[NonNegative] = 0.5
    """Fraction of the previous observation's novelty that is subtracted."""


PRESETS = NETWORK_PRESETS
EPISODIC = True
CODED_OBS = True


def workload(config: Config) -> Workload:
    size = config.memory_size
    return Workload(hidden=(config.width, config.feature_size), remembered=size, compared=size // 4)


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.alpha, self.counts = config.alpha, EpisodicCounts(config, stack)
        self.novelty = Distillation(config, stack, stack.random("bonus"))

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor
    ) -> tuple[Tensor, Metrics]:
        self.novelty.observe(next_obs)
        error = self.novelty.error(next_obs)
        with torch.no_grad():  # convert each mean squared error to a Euclidean norm
            novelty, next_novelty = (
                (x * self.novelty.target.size).sqrt() for x in (self.novelty.error(obs), error)
            )
        gain = (next_novelty - per_seed(self.alpha, novelty) * novelty).clamp(min=0)
        is_first_visit = self.counts(obs, next_obs, first) == 1
        return gain * is_first_visit, self.novelty.learn(error)
