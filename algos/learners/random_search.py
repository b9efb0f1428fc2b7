"""Random search in the space of policies, with a whole population in one batch of environments.

Blind search draws weights uniformly from [-1, 1] and keeps the best. Each environment holds one candidate,
which runs until its mean return is at most the best one or it has completed `trials` episodes, and is then replaced.

Refining search is ARS: try the weights plus and minus a few random directions d, and move by

    learning_rate / (elite * std(returns)) * sum over the elite of (return(+d) - return(-d)) d

Policies are deterministic, and linear unless given `hidden` layers. With two actions there is one output, and
the second action is taken where it is positive. Frames are averaged down to 12x12. Every simulated step counts,
also those of environments that wait for the end of a generation. Returns are sums of the learning reward.

Mania, Guy and Recht 2018, "Simple random search provides a competitive approach to reinforcement learning"
(V2-t). Departures: a generation gives each environment one episode, counted from its next start. The policy has a
bias, standardised inputs are clipped, their statistics move at every step, and no survival bonus is subtracted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.declarations import Only, Workload
from curiobench.algos.networks import Standardizer, dense, layer_shapes
from curiobench.algos.returns import per_seed
from curiobench.algos.rollout import Batch, take
from curiobench.algos.settings import (
    Activation,
    Count,
    Fraction,
    Layers,
    NonNegative,
    PerSeed,
    Positive,
    Presets,
)
from curiobench.algos.stack import Metrics, Stack, detached
from curiobench.envs.streams import Stream


@dataclass(frozen=True)
class Config:
    mode: Literal["blind", "refine"] = "refine"
    """Draw every candidate afresh, or refine one policy as ARS does."""
    num_envs: Count = 16
    """The population: one candidate for each environment."""
    trials: Annotated[Count, Only(mode="blind")] = 1
    """Blind search: episodes that a candidate must play to become the best."""
    noise_std: Annotated[PerSeed[Positive], Only(mode="refine")] = 0.5
    """Refining: size of the random directions."""
    learning_rate: Annotated[PerSeed[NonNegative], Only(mode="refine")] = 0.3
    """Refining: step size."""
    elite_fraction: Annotated[Fraction, Only(mode="refine")] = 0.5
    """Refining: share of the directions, best first, that make the step."""
    standardize_obs: Annotated[bool, Only(mode="refine")] = True
    """Refining: scale observations by their running mean and variance."""
    hidden: Layers = ()
    """Widths of the hidden layers; none gives a linear policy."""
    activation: Annotated[Activation, Only(hidden=True)] = "tanh"
    """Nonlinearity of the hidden layers."""

    def __post_init__(self) -> None:
        if self.mode == "refine" and self.num_envs % 2:
            raise ValueError("num_envs must be even, since refining tries each direction both ways")


PRESETS: Presets = {
    "atari": dict(steps=2_000_000, noise_std=0.05, learning_rate=0.02),
    "minigrid": dict(steps=250_000, standardize_obs=False),
    "deep_sea": dict(standardize_obs=False),
    "CartPole-v0": dict(steps=25_000, mode="blind", num_envs=4, trials=5),
    "CartPole-v1": dict(steps=25_000, mode="blind", num_envs=2, trials=4),
    "Acrobot-v1": dict(num_envs=8),
    "MountainCar-v0": dict(noise_std=1.0, learning_rate=0.5),
    "MountainCarContinuous-v0": dict(num_envs=8, noise_std=1.0, learning_rate=0.5),
    "Pendulum-v1": dict(steps=500_000, num_envs=32, learning_rate=0.4, hidden=(8,)),
}  # fmt: skip

TAKES_BONUS = False
ARCHITECTURE = ("hidden", "activation", "standardize_obs")
POOLED_FRAME_SIZE = 12


def workload(config: Config) -> Workload:
    return Workload(rollout_steps=1, updates=0, hidden=config.hidden, encoder="flat", population=True)


class Policy:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.spaces, self.activation = stack.spaces, config.activation
        input_size = self.spaces.obs_shape[0] * (POOLED_FRAME_SIZE**2 if self.spaces.pixels else 1)
        self.binary = self.spaces.actions == 2 and not self.spaces.continuous
        self.shapes = layer_shapes((input_size, *config.hidden, 1 if self.binary else self.spaces.actions))
        weight_count = sum(rows * (columns + 1) for rows, columns in self.shapes)
        self.standardizer = Standardizer(stack, input_size)
        self.weights = torch.zeros(len(stack.seeds), weight_count, device=stack.device)

    def extract_features(self, obs: Tensor) -> Tensor:
        """Return a vector `obs` unchanged, and frames average-pooled, flattened and scaled to [0, 1]."""
        if not self.spaces.pixels:
            return obs
        pooled = F.adaptive_avg_pool2d(obs.flatten(0, -4).float(), POOLED_FRAME_SIZE)
        return pooled.reshape(*obs.shape[:-3], -1) / 255

    def act(self, obs: Tensor, weights: Tensor) -> Tensor:
        """Return the actions under `weights`: `[seeds, envs, size]`, or `[seeds, 1, size]` for all environments."""
        inputs = self.standardizer(self.extract_features(obs))
        grouped = inputs.reshape(weights.shape[0] * weights.shape[1], -1, inputs.shape[-1])
        output = dense(weights.flatten(0, 1), self.shapes, self.activation, grouped)
        output = output.reshape(*inputs.shape[:2], -1)
        if self.spaces.continuous:
            return output
        return (output[..., 0] > 0).long() if self.binary else output.max(-1).indices

    def __call__(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.act(obs, self.weights[:, None])


def compute_ars_step(directions: Tensor, plus_returns: Tensor, minus_returns: Tensor, elite: int) -> Tensor:
    """Return the step for a learning rate of 1, `[seeds, size]`, from the `elite` best `directions`.

    `directions` is `[seeds, d, size]`. The returns of adding and of subtracting each are `[seeds, d]`.
    """
    elite_indices = plus_returns.maximum(minus_returns).topk(elite, dim=1).indices
    plus_returns = plus_returns.gather(1, elite_indices)
    minus_returns = minus_returns.gather(1, elite_indices)
    return_std = torch.cat([plus_returns, minus_returns], 1).std(1, correction=0, keepdim=True)
    weighted_directions = (plus_returns - minus_returns)[..., None] * take(directions, elite_indices)
    return weighted_directions.mean(1) / (return_std + 1e-8)


def train(config: Config, stack: Stack, policy: Policy) -> Iterator[Metrics]:
    return (train_random_sampling if config.mode == "blind" else train_ars)(config, stack, policy)


def train_random_sampling(config: Config, stack: Stack, policy: Policy) -> Iterator[Metrics]:
    """Evaluate one random candidate in each environment, and replace it once it is accepted or rejected."""
    random, weight_count = stack.random("candidates"), policy.weights.shape[1]

    def sample_weights(random: Stream) -> Tensor:
        return 2 * random.uniform(config.num_envs, weight_count) - 1

    # A policy that training starts from is the first to be tried, so later candidates must exceed its score.
    initial_weights = policy.weights[:, None]
    first_candidates = sample_weights(stack.random("first candidates"))
    is_pretrained = (initial_weights != 0).any(2, keepdim=True)
    candidates = stack.keep("candidates", torch.where(is_pretrained, initial_weights, first_candidates))
    # For each candidate: the return of its open episode, and the sum and the number of its finished ones.
    scores = stack.keep("scores", [torch.zeros_like(candidates[..., 0]) for _ in range(3)])
    episode_return, return_sum, episode_count = scores
    best_return = stack.keep("best", torch.full_like(return_sum[:, :1], -math.inf))
    collect = stack.rollout(policy.act, steps=1, inputs=lambda _: candidates[:, None])

    @stack.compile
    def update(batch: Batch) -> Metrics:
        # Score the episodes.
        done = batch.done[:, 0]
        episode_return.copy_(episode_return * (batch.length[:, 0] > 1) + batch.reward[:, 0])
        mean_return = return_sum.add_(episode_return * done) / episode_count.add_(done)

        # A candidate that has completed its trials becomes the policy if its score exceeds `best_return`.
        has_all_trials = episode_count >= config.trials
        score, best_index = mean_return.masked_fill(~has_all_trials, -math.inf).max(1, keepdim=True)
        is_improved = score > best_return
        policy.weights.copy_(torch.where(is_improved, take(candidates, best_index)[:, 0], policy.weights))
        best_return.copy_(best_return.maximum(score))

        # It is then replaced by a new sample, as is one whose mean falls below the best before its trials end.
        is_replaced = done & (has_all_trials | (mean_return <= best_return))
        candidates.copy_(torch.where(is_replaced[..., None], sample_weights(random), candidates))
        return_sum.masked_fill_(is_replaced, 0)
        episode_count.masked_fill_(is_replaced, 0)
        return detached(best_return=best_return[:, 0].clone())

    while True:
        yield update(collect())


def train_ars(config: Config, stack: Stack, policy: Policy) -> Iterator[Metrics]:
    """Run ARS. In a generation, each environment scores one perturbation of the weights on one whole episode.

    An environment goes through three states: waiting for an episode to begin, `started`, and also `scored`.
    """
    random, direction_count = stack.random("directions"), config.num_envs // 2
    elite_count = max(round(config.elite_fraction * direction_count), 1)

    def sample_weights(random: Stream) -> Tensor:
        return random.normal(direction_count, policy.weights.shape[1])

    directions = stack.keep("directions", sample_weights(stack.random("first directions")))
    returns = stack.keep("returns", torch.zeros(len(stack.seeds), config.num_envs, device=stack.device))
    started, scored = stack.keep("flags", [torch.zeros_like(returns, dtype=torch.bool) for _ in range(2)])

    def make_population(_: int) -> Tensor:
        """Return each environment's perturbed weights, `[seeds, 1, envs, size]`."""
        perturbations = per_seed(config.noise_std, directions) * torch.cat([directions, -directions], 1)
        return (policy.weights[:, None] + perturbations)[:, None]

    collect = stack.rollout(policy.act, steps=1, inputs=make_population)

    @stack.compile
    def update(batch: Batch) -> Metrics:
        # Advance each environment's state. An episode that began under the last generation's
        # weights does not measure the current ones, so only a new episode counts.
        is_starting = (batch.length[:, 0] == 1) & ~scored
        started.logical_or_(is_starting)
        returns.masked_fill_(is_starting, 0).add_(batch.reward[:, 0] * (started & ~scored))
        scored.logical_or_(started & batch.done[:, 0])
        if config.standardize_obs:
            policy.standardizer.observe(policy.extract_features(batch.obs))

        # Once all of a seed's environments are scored, it takes its step and begins a new generation. Seeds
        # get there at different times, so the step is computed for all and masked.
        is_generation_complete = scored.all(1, keepdim=True)
        plus_returns, minus_returns = returns[:, :direction_count], returns[:, direction_count:]
        step = compute_ars_step(directions, plus_returns, minus_returns, elite_count)
        policy.weights.add_(per_seed(config.learning_rate, step) * step * is_generation_complete)
        directions.copy_(torch.where(is_generation_complete[..., None], sample_weights(random), directions))
        started.masked_fill_(is_generation_complete, False)
        scored.masked_fill_(is_generation_complete, False)
        return {}

    while True:
        yield update(collect())
