"""Disagreement: a bonus for transitions on whose outcome an ensemble of forward models does not agree.

    bonus = the mean over features of the variance over k of forward_k(phi(s), a)

It does not depend on s'. Where s' is random, every model learns its mean, and the bonus decays to 0. The features
phi are those of a fixed random network.

Pathak, Gandhi and Gupta 2019, "Self-Supervised Exploration via Disagreement". Departures from the authors' code: the
networks are ICM's small ones, with their own optimiser and one step a batch. Each model learns from a random half of
that batch, where theirs keep four fifths. The variance divides by one less than the number of models.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, NetworkSettings
from curiobench.algos.declarations import Workload
from curiobench.algos.dynamics import ForwardModel, forward_error
from curiobench.algos.embedding import Embedding
from curiobench.algos.optimizer import Adam
from curiobench.algos.returns import seed_mean
from curiobench.algos.stack import Metrics, Stack, detached


@dataclass(frozen=True)
class Config(NetworkSettings):
    ensemble_size: Annotated[int, Meta(ge=2, le=64)] = 5
    """Forward models."""


PRESETS = NETWORK_PRESETS
CODED_OBS = True


def workload(config: Config) -> Workload:
    return Workload(hidden=(config.width * config.ensemble_size,))


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        random = stack.random("bonus")
        self.learning_rate, self.sampling_stream = config.learning_rate, stack.random("bonus samples")
        self.encoder = Embedding(stack, random, config.width, config.feature_size)
        self.models = [
            ForwardModel(stack.spaces, random, self.encoder.size, config.width)
            for _ in range(config.ensemble_size)
        ]
        self.optimizer = Adam(self.models)

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Metrics]:
        self.encoder.observe(next_obs)
        with torch.no_grad():
            features, next_features = self.encoder(obs), self.encoder(next_obs)
        predicted = torch.stack([model(features, action).mT for model in self.models], 1).mT
        error = forward_error(predicted, next_features[:, None])  # [seeds, models, samples]
        is_sampled = self.sampling_stream.uniform(*error.shape[1:]) < 0.5
        self.optimizer.step(seed_mean(error * is_sampled), self.learning_rate)
        deviation = (predicted - predicted.mean(1, keepdim=True)).detach()
        variance = deviation.square().sum(1) / (len(self.models) - 1)
        return variance.mean(-1), detached(forward_loss=seed_mean(error))
