"""Networks with their own optimisers that several bonuses use: inverse-dynamics features, and distillation."""

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import NetworkSettings
from curiobench.algos.dynamics import InverseModel, spread
from curiobench.algos.embedding import Embedding
from curiobench.algos.networks import MLP
from curiobench.algos.optimizer import Adam
from curiobench.algos.returns import seed_mean
from curiobench.algos.stack import Metrics, Stack, detached
from curiobench.envs.streams import Stream


class ControllableFeatures:
    """An embedding that only an inverse model trains, so that it leaves out what the agent cannot affect."""

    def __init__(self, config: NetworkSettings, stack: Stack, random: Stream) -> None:
        self.learning_rate = config.learning_rate
        self.encoder = Embedding(stack, random, config.width, config.feature_size)
        self.inverse = InverseModel(stack.spaces, random, self.encoder.size, config.width)
        self.optimizer = Adam([self.encoder, self.inverse])

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor, Metrics]:
        """Take a gradient step, and return the features of `obs` and `next_obs` from before it, and metrics."""
        self.encoder.observe(next_obs)
        features, next_features = self.encoder(obs), self.encoder(next_obs)
        loss, metrics = self.inverse.loss(features, action, next_features)
        self.optimizer.step(loss, self.learning_rate)
        return features.detach(), next_features.detach(), metrics | spread(features)


class Distillation:
    """A predictor trained to match a fixed random network. Its error is largest on novel observations."""

    def __init__(self, config: NetworkSettings, stack: Stack, random: Stream) -> None:
        self.learning_rate = config.learning_rate
        self.target = Embedding(stack, random, config.width, config.feature_size)
        self.encoder = Embedding(stack, random, config.width, config.feature_size)
        self.head = MLP(random, (self.encoder.size, config.width, self.target.size))
        self.optimizer = Adam([self.encoder, self.head])

    def observe(self, obs: Tensor) -> None:
        self.target.observe(obs)
        self.encoder.observe(obs)

    def error(self, obs: Tensor) -> Tensor:
        """Return the predictor's squared error on each of `obs`, averaged over features."""
        with torch.no_grad():
            target_features = self.target(obs)
        return (self.head(self.encoder(obs)) - target_features).square().mean(-1)

    def learn(self, error: Tensor) -> Metrics:
        self.optimizer.step(loss := seed_mean(error), self.learning_rate)
        return detached(bonus_loss=loss)
