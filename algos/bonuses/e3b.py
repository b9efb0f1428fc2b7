"""Exploration via elliptical episodic bonuses: a bonus for features that this episode has not spanned yet.

    bonus = phi(s')^T C^-1 phi(s')        C = ridge I + the sum of phi phi^T over the episode's earlier observations

With one-hot features this is 1 / (ridge + earlier visits). An inverse model trains phi, so that it leaves out what the
agent cannot affect. C^-1 follows by Sherman and Morrison's rank-one update, and starts again with each episode.

Henaff et al. 2022, "Exploration via Elliptical Episodic Bonuses". Departures from the authors' code: it gives an
observation's bonus on the step that leaves it, and we give it on the step that reaches it. The encoder is ICM's small
one, with its own optimiser and one step a rollout.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import NETWORK_PRESETS, NetworkSettings
from curiobench.algos.declarations import Workload
from curiobench.algos.representations import ControllableFeatures
from curiobench.algos.returns import per_seed
from curiobench.algos.settings import PerSeed, Positive
from curiobench.algos.stack import Metrics, Stack
from curiobench.envs.tracing import materialized


@dataclass(frozen=True)
class Config(NetworkSettings):
    ridge: PerSeed[Positive] = 0.1
    """What C starts from, as a multiple of the identity."""


# On a grid, features that learn fast grow, and an episode's first steps then take nearly all of the bonus.
PRESETS = NETWORK_PRESETS | {"minigrid": dict(width=64, feature_size=48, learning_rate=1e-4, ridge=3.0)}
EPISODIC = True
CODED_OBS = True


def workload(config: Config) -> Workload:
    return Workload(
        hidden=(config.width, config.feature_size),
        remembered=config.feature_size,
        item_size=config.feature_size,
    )


class Bonus:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.ridge = config.ridge
        self.features = ControllableFeatures(config, stack, stack.random("bonus"))
        size = self.features.encoder.size
        self.inverse = torch.zeros(len(stack.seeds), stack.num_envs, size, size, device=stack.device)  # C^-1

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, first: Tensor
    ) -> tuple[Tensor, Metrics]:
        features, next_features, metrics = self.features(obs, action, next_obs)
        inverse, bonuses, ridge = self.inverse, [], per_seed(self.ridge, features)
        # With only the first observation in C, its inverse is I / ridge - v v^T, for v in `initial_vectors`.
        initial_inverse = torch.eye(inverse.shape[-1], device=inverse.device) / ridge
        initial_vectors = features * (ridge * (ridge + features.square().sum(3, keepdim=True))).rsqrt()
        steps = (materialized(x).unbind(1) for x in (initial_vectors, next_features, first))
        for v, phi, is_first in zip(*steps, strict=True):
            reset_inverse = initial_inverse - v[..., None] * v[:, :, None]
            inverse = torch.where(is_first[..., None, None], reset_inverse, inverse)
            # Sherman-Morrison: with u = C^-1 phi, (C + phi phi^T)^-1 = C^-1 - u u^T / (1 + phi^T u).
            u = materialized((inverse * phi[:, :, None]).sum(3))
            bonus = materialized((phi * u).sum(2).clamp(min=0))
            inverse = materialized(inverse - u[..., None] * u[:, :, None] / (1 + bonus[..., None, None]))
            bonuses.append(bonus)
        self.inverse.copy_(inverse)
        return torch.stack(bonuses, 1), metrics
