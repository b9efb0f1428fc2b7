"""Advantage actor-critic.

Act for a few steps, then take one gradient step on

    -log pi(a|s) A  +  value_weight (V(s) - R)^2  -  entropy_weight H(pi(.|s))

where A is the generalised advantage estimate and R = A + V(s). With `gae_lambda` 1, R is the n-step return. With
two value heads, each has its own A and R, and the policy follows the sum of their advantages.

Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning". Departures: the environments step in
lockstep, and frames go through DQN's larger network. Unless the settings say otherwise, lambda is under 1, Adam
replaces RMSprop, advantages are standardised and values are centred. A recurrent policy's gradient reaches back
to the start of the rollout.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from curiobench.algos.actor_critic import ActorCritic
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.optimizer import OPTIMIZERS
from curiobench.algos.returns import seed_mean, standardized
from curiobench.algos.rollout import Batch
from curiobench.algos.settings import (
    Activation,
    Count,
    Fraction,
    FrameEncoder,
    Heads,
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
    num_envs: Count = 16
    """Environments for each seed."""
    rollout_steps: Count = 16
    """Steps in each environment between updates."""
    optimizer: OptimizerName = "adam"
    """The optimiser."""
    learning_rate: PerSeed[NonNegative] = 3e-3
    """Initial learning rate."""
    final_rate: PerSeed[Fraction] = 0.0
    """Fraction of the learning rate to which it decays by the end of the budget."""
    max_grad_norm: PerSeed[Positive] = 0.5
    """Each seed's gradient is clipped to this norm."""
    gamma: PerSeed[Fraction] = 0.99
    """Discount factor."""
    value_heads: Annotated[Heads, Only(reward="hybrid")] = 1
    """With 2, the bonus has a value head and a discount of its own, and its returns ignore episode ends."""
    intrinsic_gamma: Annotated[PerSeed[Fraction], Only(value_heads=2)] = 0.99
    """Discount factor of the bonus's value head."""
    normalize_reward: Annotated[bool, Only(reward=("extrinsic", "hybrid"))] = False
    """Divide the task's reward by a running measure of its scale, for learning only."""
    reward_scale: PerSeed[Positive] = 0.1
    """Multiplies rewards in learning, to keep value targets near unit scale."""
    gae_lambda: PerSeed[Fraction] = 0.95
    """Lambda of the generalised advantage estimate; 1 gives n-step returns."""
    standardize_advantages: bool = True
    """Give each batch of advantages mean 0 and variance 1."""
    entropy_weight: PerSeed[NonNegative] = 0.02
    """Weight of the entropy bonus."""
    value_weight: PerSeed[NonNegative] = 0.5
    """Weight of the value loss."""
    encoder: Annotated[FrameEncoder, Only(pixels=True)] = "nature"
    """For frames: the Nature network, two 3x3 stride-2 convolutions, or nothing. For any task: a .py file."""
    shared: Layers = ()
    """Widths of hidden layers that the actor and the critic share, after the encoder."""
    recurrent: bool = False
    """Put an LSTM after the encoder. Its state is cleared when an episode ends."""
    lstm_size: Annotated[Count, Only(recurrent=True)] = 64
    """Units of that LSTM."""
    hidden: Layers = (64, 64)
    """Widths of the hidden layers of the actor, and of the critic."""
    activation: Annotated[Activation, Only(layered=True)] = "relu"
    """Nonlinearity of the hidden layers."""
    center_values: bool = True
    """Fit the mean of the values directly, and only the rest by gradient."""
    standardize_obs: Annotated[bool, Only(pixels=False)] = True
    """Scale vector observations by their running mean and variance."""
    standardize_frames: Annotated[bool, Only(pixels=True)] = False
    """The same for frames. It removes the static background, which otherwise dominates small sprites."""
    log_std: Annotated[float, Only(continuous=True)] = 0.0
    """Initial log standard deviation of continuous actions."""
    greedy: bool = True
    """Evaluate the most likely action instead of a sampled one."""

    @property
    def layered(self) -> bool:
        return bool(self.shared or self.hidden)


PRESETS: Presets = {
    # The most likely actions can loop where sampled ones succeed, so evaluation samples discrete actions.
    "general": dict(normalize_reward=True, reward_scale=1.0, greedy=False),
    "general.continuous": dict(entropy_weight=0.0, log_std=-0.5, greedy=True),
    "general.binary": dict(standardize_obs=False),
    "atari": dict(
        steps=10_000_000, rollout_steps=5, learning_rate=7e-4, reward_scale=1.0, gae_lambda=1.0,
        standardize_advantages=False, entropy_weight=0.01, value_weight=0.25, hidden=(), center_values=False,
        lstm_size=256, greedy=False,
    ),
    "minigrid": dict(  # until the first reward, standardising would amplify any bonus to unit scale
        steps=250_000, num_envs=32, rollout_steps=8, learning_rate=5e-3, gamma=0.97, reward_scale=1.0,
        standardize_advantages=False, entropy_weight=0.002, hidden=(64,), standardize_obs=False, greedy=False,
    ),
    "deep_sea": dict(reward_scale=1.0, standardize_advantages=False, entropy_weight=0.001, standardize_obs=False),
    "Acrobot-v1": dict(steps=250_000, gae_lambda=0.9, reward_scale=0.05, entropy_weight=0.01),
    "MountainCar-v0": dict(
        steps=500_000, optimizer="rmsprop", learning_rate=3.5e-3, gae_lambda=0.98, entropy_weight=0.12
    ),
    "MountainCarContinuous-v0": dict(entropy_weight=0.0),
    "Pendulum-v1": dict(
        steps=500_000, learning_rate=2e-3, gamma=0.95, gae_lambda=0.9, reward_scale=0.02, log_std=-0.5
    ),
}  # fmt: skip

CODED_OBS = True
ARCHITECTURE = (
    "encoder",
    "shared",
    "recurrent",
    "lstm_size",
    "hidden",
    "activation",
    "standardize_obs",
    "standardize_frames",
)


def workload(config: Config) -> Workload:
    lstm_size = config.lstm_size * config.recurrent
    return Workload(
        config.rollout_steps,
        hidden=config.shared + config.hidden,
        encoder=config.encoder,
        lstm_size=lstm_size,
        value_heads=config.value_heads,
    )


def Policy(config: Config, stack: Stack) -> ActorCritic:
    return ActorCritic(
        config,
        stack,
        encoder=config.encoder,
        lstm_size=config.lstm_size * config.recurrent,
        standardize_frames=config.standardize_frames,
        shared=config.shared,
        value_heads=config.value_heads,
    )


def compute_losses(
    log_prob: Tensor, values: Tensor, advantage: Tensor, returns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the policy loss and the value loss, each `[seeds]`, from tensors of shape `[seeds, time, envs, ...]`."""
    return -seed_mean(log_prob * advantage), seed_mean((values - returns).square())


def train(config: Config, stack: Stack, policy: ActorCritic) -> Iterator[Metrics]:
    optimizer = stack.keep("optimizer", OPTIMIZERS[config.optimizer](policy, config.max_grad_norm, 1e-5))
    collect = stack.rollout(policy.sample, config.rollout_steps, memory=policy.memory)
    gammas = config.gamma, config.intrinsic_gamma

    @stack.compile
    def update(batch: Batch) -> Metrics:
        streams, metrics = stack.rewards.streams(batch, config.value_heads)
        streams = [stream.scaled(config.reward_scale) for stream in streams]
        policy_input = policy.seen(batch)
        log_prob, entropy, values = policy.assess_heads(policy_input, batch.action)
        with torch.no_grad():
            advantage = policy.advantages(
                streams, policy_input, values, stack.task, gammas, config.gae_lambda
            )
            # Add the mean of `advantage` to the critic's scalar offset. The network is trained on the remainder.
            returns = values + policy.recenter(advantage)
            advantage = advantage.sum(-1)  # over the value heads
            if config.standardize_advantages:
                advantage = standardized(advantage)

        policy_loss, value_loss = compute_losses(log_prob, values, advantage, returns)
        entropy = seed_mean(entropy)
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        optimizer.step(loss, config.learning_rate * stack.schedule(1, config.final_rate))
        policy.encoder.observe(batch.obs)
        return metrics | detached(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)

    while True:
        yield update(collect())
