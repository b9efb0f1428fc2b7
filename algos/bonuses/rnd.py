"""Random network distillation: a bonus for observations unlike those seen before.

A predictor learns to copy a fixed random network, and its error on the next observation is the bonus. The
target is a deterministic function of s', so stochastic transitions do not raise the error, unlike a forward model's.

    bonus = mean((predictor(s') - target(s'))^2)        loss = the same

Burda et al. 2018, "Exploration by Random Network Distillation". Departures: without `value_heads` 2 and `bonus_scale`
returns, the bonus joins the one reward stream and is divided by its own root mean square. The networks are ICM's small
ones, and see the whole stack of frames at 42x42. Observation statistics get no random warm-up, share one variance
between pixels, and clip at 10. The predictor has its own optimiser, and one step a batch.
"""

from dataclasses import dataclass

from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, NetworkSettings
from curiobench.algos.declarations import Workload
from curiobench.algos.representations import Distillation
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config(NetworkSettings):
    pass


PRESETS = NETWORK_PRESETS
CODED_OBS = True


def workload(config: Config) -> Workload:
    return Workload(hidden=(config.width, config.feature_size))


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.novelty = Distillation(config, stack, stack.random("bonus"))

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Metrics]:
        self.novelty.observe(next_obs)
        error = self.novelty.error(next_obs)
        return error.detach(), self.novelty.learn(error)
