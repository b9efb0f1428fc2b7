"""The intrinsic curiosity module: a bonus for transitions whose outcome is hard to predict.

An encoder phi turns observations into features. An inverse model predicts the action from phi(s) and phi(s'),
which trains the encoder to represent what the agent can affect. A forward model predicts phi(s') from phi(s) and the
action, and its error is the bonus:

    bonus = |forward(phi(s), a) - phi(s')|^2 / 2        loss = (1 - beta) inverse + beta forward

Pathak et al. 2017, "Curiosity-driven Exploration by Self-supervised Prediction". Departures, after Burda et al.
2018: observations are standardised, and only the inverse loss trains the encoder unless `forward_trains_encoder` is
set, since the forward loss is least when features collapse. Further departures: the module has its own optimiser,
with no gradient clipping, and `stack.rewards` normalises the bonus.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, NetworkSettings
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.dynamics import ForwardModel, InverseModel, forward_error, spread
from curiobench.algos.embedding import Embedding
from curiobench.algos.optimizer import Adam
from curiobench.algos.returns import seed_mean
from curiobench.algos.settings import Count, Fraction, PerSeed
from curiobench.algos.stack import Metrics, Stack, detached


@dataclass(frozen=True)
class Config(NetworkSettings):
    beta: Annotated[PerSeed[Fraction], Only(features="inverse-dynamics")] = 0.2
    """Weight of the forward loss against the inverse loss."""
    features: Literal["inverse-dynamics", "random", "raw"] = "inverse-dynamics"
    """What is predicted: learned features, those of the untrained encoder, or the observation itself."""
    forward_trains_encoder: Annotated[bool, Only(features="inverse-dynamics")] = False
    """Let the forward loss reach the encoder, as first published."""
    feature_size: Annotated[Count, Only(pixels=False, features=("inverse-dynamics", "random"))] = 16
    """Features of a vector observation. Frames have 288."""


PRESETS = NETWORK_PRESETS
CODED_OBS = True


def workload(config: Config) -> Workload:
    return Workload(hidden=(config.width, config.feature_size))


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        random = stack.random("bonus")
        self.config, learns_features = config, config.features == "inverse-dynamics"
        self.encoder = Embedding(
            stack, random, config.width, config.feature_size, raw=config.features == "raw"
        )
        self.inverse = (
            InverseModel(stack.spaces, random, self.encoder.size, config.width) if learns_features else None
        )
        self.forward = ForwardModel(stack.spaces, random, self.encoder.size, config.width)
        self.optimizer = Adam([self.inverse, self.forward, self.encoder if learns_features else None])

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Metrics]:
        """Take a gradient step, and return each transition's bonus from before it, `[seeds, samples]`."""
        self.encoder.observe(next_obs)
        with torch.set_grad_enabled(self.inverse is not None):  # fixed features have no inverse model
            features, next_features = self.encoder(obs), self.encoder(next_obs)
        inverse_loss, metrics = (
            self.inverse.loss(features, action, next_features) if self.inverse else (0.0, {})
        )

        if not self.config.forward_trains_encoder:
            features, next_features = features.detach(), next_features.detach()
        bonus = forward_error(self.forward(features, action), next_features)
        forward_loss = seed_mean(bonus)

        beta = self.config.beta
        self.optimizer.step((1 - beta) * inverse_loss + beta * forward_loss, self.config.learning_rate)
        return bonus.detach(), metrics | spread(features) | detached(forward_loss=forward_loss)
