"""Rewarding impact-driven exploration: a bonus for actions that cause a large change in the features.

    bonus = |phi(s') - phi(s)| / sqrt(N(s'))        loss = (1 - beta) inverse + beta forward

N counts visits within the episode, so that the bonus for repeated transitions decays. ICM's two models train phi.

Raileanu and Rocktaschel 2020, "RIDE: Rewarding Impact-Driven Exploration for Procedurally-Generated Environments".
Departures from the authors' code: it counts MiniGrid's whole grid, and we count what the agent sees. Its forward loss
is a distance, with 100 times the weight of the inverse loss. Our losses, weights and networks are those of `icm.py`,
with their own optimiser and one step a rollout.
"""

from dataclasses import dataclass

from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, CountSettings, NetworkSettings
from curiobench.algos.declarations import Workload
from curiobench.algos.dynamics import ForwardModel, InverseModel, forward_error, spread
from curiobench.algos.embedding import Embedding
from curiobench.algos.episodes import EpisodicCounts
from curiobench.algos.optimizer import Adam
from curiobench.algos.returns import seed_mean
from curiobench.algos.settings import Fraction, PerSeed
from curiobench.algos.stack import Metrics, Stack, detached


@dataclass(frozen=True)
class Config(NetworkSettings, CountSettings):
    beta: PerSeed[Fraction] = 0.2
    """Weight of the forward loss against the inverse loss."""


PRESETS = NETWORK_PRESETS
EPISODIC = True
CODED_OBS = True


def workload(config: Config) -> Workload:
    size = config.memory_size
    return Workload(hidden=(config.width, config.feature_size), remembered=size, compared=size // 4)


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        random = stack.random("bonus")
        self.config, self.counts = config, EpisodicCounts(config, stack)
        self.encoder = Embedding(stack, random, config.width, config.feature_size)
        self.inverse = InverseModel(stack.spaces, random, self.encoder.size, config.width)
        self.forward = ForwardModel(stack.spaces, random, self.encoder.size, config.width)
        self.optimizer = Adam([self.encoder, self.inverse, self.forward])

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor
    ) -> tuple[Tensor, Metrics]:
        self.encoder.observe(next_obs)
        features, next_features = self.encoder(obs), self.encoder(next_obs)
        impact = (next_features - features).detach().square().sum(-1).sqrt()

        inverse_loss, metrics = self.inverse.loss(features, action, next_features)
        forward_loss = seed_mean(forward_error(self.forward(features, action), next_features))
        beta = self.config.beta
        self.optimizer.step((1 - beta) * inverse_loss + beta * forward_loss, self.config.learning_rate)
        metrics |= spread(features) | detached(forward_loss=forward_loss)
        return impact * self.counts(obs, next_obs, first).rsqrt(), metrics
