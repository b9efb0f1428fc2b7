"""REINFORCE with a baseline, on fixed windows of steps.

Take one gradient step on

    -log pi(a|s) (G - b(s))  -  entropy_weight H(pi(.|s))

where G is the discounted return from that step on, and b is a baseline: a learned value, or one number, the mean
of recent returns.

G is a Monte-Carlo return only if the episode ends within the window. Otherwise the baseline estimates the
remainder, since dropping those tails would discard exactly the best episodes. So with the default, learned
baseline, this is A2C with lambda 1 and long rollouts. The mean baseline uses no learned state value.

Williams 1992, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning", in the
form of Sutton and Barto 2018, section 13.4. Further departures: there is no gamma^t factor and, unless the settings
say otherwise, there is an entropy bonus, G - b is standardised and values are centred.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.actor_critic import ActorCritic
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.optimizer import OPTIMIZERS
from curiobench.algos.returns import discounted_sum, per_seed, seed_mean, standardized
from curiobench.algos.rollout import Batch
from curiobench.algos.settings import (
    Activation,
    Count,
    Fraction,
    FrameEncoder,
    Layers,
    NonNegative,
    OptimizerName,
    PerSeed,
    Positive,
    Presets,
)
from curiobench.algos.stack import Metrics, Stack, detached


@dataclass(frozen=True)
class Config:
    num_envs: Count = 8
    """Environments for each seed."""
    rollout_steps: Count = 64
    """Steps in each environment between updates."""
    optimizer: OptimizerName = "adam"
    """The optimiser."""
    learning_rate: PerSeed[NonNegative] = 3e-3
    """Initial learning rate."""
    optimizer_epsilon: Positive = 1e-5
    """Added to the optimiser's denominator, so that much smaller gradients give small steps."""
    final_rate: PerSeed[Fraction] = 0.0
    """Fraction of the learning rate to which it decays by the end of the budget."""
    max_grad_norm: PerSeed[Positive] = 0.5
    """Each seed's gradient is clipped to this norm."""
    gamma: PerSeed[Fraction] = 0.99
    """Discount factor."""
    normalize_reward: Annotated[bool, Only(reward=("extrinsic", "hybrid"))] = False
    """Divide the task's reward by a running measure of its scale, for learning only."""
    reward_scale: PerSeed[Positive] = 0.1
    """Multiplies rewards in learning, to keep value targets near unit scale."""
    baseline: Literal["value", "mean"] = "value"
    """What returns are compared with: a learned value of the observation, or their own recent mean."""
    standardize_returns: bool = True
    """Give each window's returns, less the baseline, mean 0 and variance 1."""
    cut_at_points: Annotated[bool, Only(reward=("extrinsic", "hybrid"))] = False
    """End returns at every nonzero reward, as each of Pong's points is a game of its own."""
    entropy_weight: PerSeed[NonNegative] = 0.02
    """Weight of the entropy bonus."""
    encoder: Annotated[FrameEncoder, Only(pixels=True)] = "nature"
    """For frames: the Nature network, two 3x3 stride-2 convolutions, or nothing. For any task: a .py file."""
    hidden: Layers = (64, 64)
    """Widths of the hidden layers, after the encoder."""
    activation: Annotated[Activation, Only(hidden=True)] = "relu"
    """Nonlinearity of the hidden layers."""
    center_values: Annotated[bool, Only(baseline="value")] = True
    """Fit the mean of the values directly, and only the rest by gradient."""
    standardize_obs: Annotated[bool, Only(pixels=False)] = True
    """Scale vector observations by their running mean and variance."""
    log_std: Annotated[float, Only(continuous=True)] = 0.0
    """Initial log standard deviation of continuous actions."""
    greedy: bool = True
    """Evaluate the most likely action instead of a sampled one."""


PRESETS: Presets = {
    # The most likely actions can loop where sampled ones succeed, so evaluation samples discrete actions.
    "general": dict(normalize_reward=True, reward_scale=1.0, greedy=False),
    "general.continuous": dict(entropy_weight=0.0, log_std=-0.5, greedy=True),
    "general.binary": dict(standardize_obs=False),
    "classic": dict(steps=200_000),
    "atari": dict(
        steps=10_000_000, rollout_steps=256, learning_rate=5e-4, reward_scale=1.0, entropy_weight=0.01,
        hidden=(), center_values=False, greedy=False,
    ),
    "minigrid": dict(
        steps=250_000, learning_rate=5e-3, gamma=0.97, reward_scale=1.0, standardize_returns=False,
        entropy_weight=0.002, hidden=(64,), standardize_obs=False, greedy=False,
    ),
    "deep_sea": dict(reward_scale=1.0, standardize_returns=False, entropy_weight=0.001, standardize_obs=False),
    "MountainCarContinuous-v0": dict(entropy_weight=0.0),
    "Pendulum-v1": dict(steps=500_000, gamma=0.95, reward_scale=0.02, log_std=-0.5),
    "Pong-v5": dict(
        steps=1_000_000, preprocessing="difference", action_subset=(0, 2, 3), encoder="flat", hidden=(200,),
        num_envs=16, optimizer="rmsprop", learning_rate=2e-3, optimizer_epsilon=1e-8, final_rate=0.3,
        gamma=0.98, cut_at_points=True, entropy_weight=0.02,
    ),
}  # fmt: skip

MONTE_CARLO = True  # returns need episode ends, so intrinsic-only learning keeps them
CODED_OBS = True
ARCHITECTURE = ("baseline", "encoder", "hidden", "activation", "standardize_obs")


def workload(config: Config) -> Workload:
    return Workload(config.rollout_steps, hidden=config.hidden, encoder=config.encoder)


def Policy(config: Config, stack: Stack) -> ActorCritic:
    return ActorCritic(config, stack, critic=config.baseline == "value", encoder=config.encoder)


def compute_window_returns(
    reward: Tensor, ends: Tensor, truncated: Tensor, tail: Tensor, gamma: Tensor | float
) -> Tensor:
    """Return the discounted returns, which stop at `ends`, all `[seeds, time, envs]`.

    Where a time limit or the end of the window truncates a return, it bootstraps from `tail`.
    """
    is_cut, gamma = F.pad(truncated[:, :-1], (0, 0, 0, 1), value=True), per_seed(gamma, reward)
    return discounted_sum(reward + gamma * tail * (is_cut & ~ends), gamma * ~(is_cut | ends))


def train(config: Config, stack: Stack, policy: ActorCritic) -> Iterator[Metrics]:
    optimizer = stack.keep(
        "optimizer", OPTIMIZERS[config.optimizer](policy, config.max_grad_norm, config.optimizer_epsilon)
    )
    mean_return = stack.keep("mean_return", torch.zeros(len(stack.seeds), 1, 1, device=stack.device))
    collect = stack.rollout(policy.sample, config.rollout_steps)

    @stack.compile
    def update(batch: Batch) -> Metrics:
        is_point = batch.reward != 0
        batch, metrics = stack.rewards(batch)
        reward, ends = batch.reward * per_seed(config.reward_scale, batch.reward), batch.terminal
        if config.cut_at_points and stack.extrinsic:  # points would leak the task to an intrinsic-only agent
            ends = ends | is_point

        if config.baseline == "value":
            log_prob, entropy, values, next_values = policy.review(batch, stack.task)
            returns = compute_window_returns(reward, ends, batch.truncated, next_values, config.gamma)
            advantage = returns - values
            # Add the mean of `advantage` to the baseline's scalar offset. The network is trained on the remainder.
            residual = policy.critic.recenter(advantage)
            value_loss = seed_mean(residual.square())
        else:
            distribution = policy.distribution(policy.features(batch.obs))
            log_prob, entropy = distribution.log_prob_and_entropy(batch.action)
            returns = compute_window_returns(reward, ends, batch.truncated, mean_return, config.gamma)
            advantage = returns - mean_return
            value_loss = seed_mean(advantage.square())
            mean_return.add_(advantage.mean((1, 2), keepdim=True))

        advantage = standardized(advantage.detach()) if config.standardize_returns else advantage.detach()
        policy_loss, entropy = -seed_mean(log_prob * advantage), seed_mean(entropy)
        loss = policy_loss + 0.5 * value_loss - config.entropy_weight * entropy
        optimizer.step(loss, config.learning_rate * stack.schedule(1, config.final_rate))
        policy.encoder.observe(batch.obs)
        return metrics | detached(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)

    while True:
        yield update(collect())
