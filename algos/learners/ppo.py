"""Proximal policy optimisation.

Collect a rollout, then train for several epochs over it, in minibatches, on

    -min(r A, clip(r, 1 - clip, 1 + clip) A)  +  value_weight (V(s) - R)^2  -  entropy_weight H(pi(.|s))

where r is the action's probability now over its probability when it was taken, A is the generalised advantage
estimate and R = A + V(s). With two value heads, each has its own A and R, and the policy follows the sum of their
advantages. A recurrent policy learns from short sequences, each from the state that it began with in the rollout.

Schulman et al. 2017, "Proximal Policy Optimization Algorithms". Departures: advantages may be standardised
over the rollout, values may be centred, the gradient's norm is clipped, and most presets use ReLU. On Atari the
clip range does not shrink, and there are 4 epochs and a value weight of 0.5, where the paper has 3 and 1. Like the
paper, it does not clip the value loss.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from curiobench.algos.actor_critic import ActorCritic
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.optimizer import Adam
from curiobench.algos.returns import per_seed, seed_mean, standardized
from curiobench.algos.rollout import Batch, take
from curiobench.algos.settings import (
    Activation,
    Count,
    Fraction,
    FrameEncoder,
    Heads,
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
    num_envs: Count = 8
    """Environments for each seed."""
    rollout_steps: Count = 32
    """Steps in each environment between updates."""
    epochs: Count = 4
    """Passes over each rollout."""
    minibatches: Count = 4
    """Gradient steps in each epoch."""
    learning_rate: PerSeed[NonNegative] = 2e-3
    """Initial learning rate of Adam."""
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
    """Lambda of the generalised advantage estimate."""
    standardize_advantages: bool = True
    """Give each rollout's advantages mean 0 and variance 1."""
    clip: PerSeed[Positive] = 0.2
    """How far from 1 the probability ratio may move and still be rewarded."""
    entropy_weight: PerSeed[NonNegative] = 0.0
    """Weight of the entropy bonus."""
    value_weight: PerSeed[NonNegative] = 0.5
    """Weight of the value loss."""
    encoder: Annotated[FrameEncoder, Only(pixels=True)] = "nature"
    """For frames: the Nature network, two 3x3 stride-2 convolutions, or nothing. For any task: a .py file."""
    shared: Layers = ()
    """Widths of hidden layers that the actor and the critic share, after the encoder."""
    recurrent: bool = False
    """Put an LSTM after those. Its state is cleared when an episode ends."""
    lstm_size: Annotated[Count, Only(recurrent=True)] = 64
    """Units of that LSTM."""
    sequence_length: Annotated[Count, Only(recurrent=True)] = 8
    """Consecutive steps that stay together in a minibatch, and that the LSTM's gradient reaches back through."""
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

    @property
    def steps_per_sequence(self) -> int:
        return self.sequence_length if self.recurrent else 1

    def __post_init__(self) -> None:
        if self.rollout_steps % self.steps_per_sequence:
            raise ValueError(f"sequence_length must divide rollout_steps, {self.rollout_steps}")
        sequence_count = self.num_envs * self.rollout_steps // self.steps_per_sequence
        if sequence_count % self.minibatches:
            expression = "num_envs x rollout_steps" + " / sequence_length" * self.recurrent
            raise ValueError(f"minibatches must divide {expression}, {sequence_count}")


PRESETS: Presets = {
    "general": dict(  # the most likely actions can loop where sampled ones succeed, so evaluation samples
        steps=500_000, num_envs=16, rollout_steps=64, epochs=8, learning_rate=1e-3, normalize_reward=True,
        reward_scale=1.0, entropy_weight=0.01, greedy=False,
    ),
    "general.continuous": dict(
        epochs=5, learning_rate=7e-4, gamma=0.993, entropy_weight=0.005, activation="tanh", greedy=True
    ),
    # With advantages standardised, early penalties end exploration before the reward is found.
    "general.binary": dict(standardize_obs=False, standardize_advantages=False, entropy_weight=0.003),
    "general.frames": dict(epochs=3, learning_rate=5e-4, hidden=(), center_values=False, greedy=False),
    "mujoco": dict(learning_rate=1e-3, activation="relu", log_std=-1.0),
    "atari": dict(
        steps=10_000_000, rollout_steps=128, learning_rate=2.5e-4, reward_scale=1.0, clip=0.1,
        entropy_weight=0.01, hidden=(), center_values=False, greedy=False,
    ),
    "minigrid": dict(
        steps=400_000, num_envs=32, epochs=3, minibatches=2, learning_rate=4e-3, final_rate=0.3, reward_scale=10.0,
        gae_lambda=0.93, entropy_weight=0.01, shared=(64, 128), hidden=(), standardize_obs=False, greedy=False,
        value_heads=2, intrinsic_gamma=0.972, center_bonus=True, bonus_weight=0.006, final_bonus_weight=0.5,
        standardize_advantages=False,  # a rare reward must be able to outweigh the bonus and the entropy
    ),
    "MiniGrid-DoorKey-8x8-v0": dict(steps=120_000),
    "MiniGrid-DoorKey-16x16-v0": dict(steps=2_000_000),
    "MiniGrid-KeyCorridorS4R3-v0": dict(steps=2_000_000),
    "MiniGrid-ObstructedMaze-2Dlh-v0": dict(steps=5_000_000, entropy_weight=0.0125, bonus_weight=0.005),
    "deep_sea": dict(
        steps=300_000, num_envs=16, minibatches=2, learning_rate=4e-3, final_rate=1.0, reward_scale=1.0,
        standardize_advantages=False, entropy_weight=0.003, shared=(64,), hidden=(), standardize_obs=False,
        bonus_weight=0.03, final_bonus_weight=0.1,
    ),
    "CartPole-v1": dict(steps=50_000, minibatches=2),
    "Acrobot-v1": dict(steps=250_000, num_envs=32, gae_lambda=0.9, reward_scale=0.05, entropy_weight=0.01),
    "MountainCar-v0": dict(steps=250_000, num_envs=32, gae_lambda=0.98),
    "MountainCarContinuous-v0": dict(num_envs=16, minibatches=2),
    "Pendulum-v1": dict(steps=50_000, rollout_steps=64, epochs=10, gamma=0.95, gae_lambda=0.9, reward_scale=0.03),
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
    return Workload(
        config.rollout_steps,
        updates=config.epochs * config.minibatches,
        batch_size=config.num_envs * config.rollout_steps // config.minibatches,
        hidden=config.shared + config.hidden,
        encoder=config.encoder,
        lstm_size=config.lstm_size * config.recurrent,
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


def compute_clipped_loss(log_ratio: Tensor, advantage: Tensor, clip: Tensor | float) -> Tensor:
    """Return the clipped surrogate loss, `[seeds]`, from tensors of shape `[seeds, ...]`."""
    ratio, clip = log_ratio.exp(), per_seed(clip, log_ratio)
    unclipped = ratio * advantage
    clipped = ratio.clamp(min=1 - clip).clamp(max=1 + clip) * advantage
    return -seed_mean(torch.minimum(unclipped, clipped))


def sample_minibatch_indices(config: Config, random: Stream) -> Tensor:
    """Shuffle a rollout for each epoch, and split it into minibatches of sequences of consecutive steps.

    Returns indices into the flattened `[time, envs]` axes, with shape `[updates, seeds, steps, sequences]`.
    """
    length, update_count = config.steps_per_sequence, config.epochs * config.minibatches
    indices = torch.arange(config.rollout_steps * config.num_envs, device=random.keys.device)
    sequences = indices.view(-1, length, config.num_envs).mT.reshape(-1, length)  # [sequences, steps]
    permutations = random.permutations(config.epochs, len(sequences))
    shuffled = sequences[permutations]  # [seeds, epochs, sequences, steps]
    minibatches = shuffled.view(len(shuffled), update_count, -1, length)
    return minibatches.permute(1, 0, 3, 2).contiguous()


def train(config: Config, stack: Stack, policy: ActorCritic) -> Iterator[Metrics]:
    optimizer = stack.keep("optimizer", Adam(policy, config.max_grad_norm, epsilon=1e-5))
    collect = stack.rollout(policy.sample, config.rollout_steps, memory=policy.memory)
    random = stack.random("minibatches")
    gammas = config.gamma, config.intrinsic_gamma

    @stack.compile
    def compute_targets(batch: Batch) -> tuple[dict[str, Tensor], Metrics]:
        """Return what stays fixed during the epochs, for each step: `[seeds, time * envs, ...]`."""
        streams, metrics = stack.rewards.streams(batch, config.value_heads)
        streams = [stream.scaled(config.reward_scale) for stream in streams]
        with torch.no_grad():
            policy_input = policy.seen(batch)
            log_prob, _, values = policy.assess_heads(policy_input, batch.action)
            advantage = policy.advantages(
                streams, policy_input, values, stack.task, gammas, config.gae_lambda
            )
            returns = advantage + values
            # Add the mean of `advantage` to the critic's scalar offset. The network is trained on the remainder.
            policy.recenter(advantage)
            advantage = advantage.sum(-1)  # over the value heads
            if config.standardize_advantages:
                advantage = standardized(advantage)
        targets = dict(action=batch.action, old_log_prob=log_prob, advantage=advantage, returns=returns)
        if policy.memory:
            targets["length"] = batch.length
            targets["previous_state"] = torch.cat([batch.memory[0][:, None], policy_input[:, :-1]], 1)
        return {name: x.flatten(1, 2) for name, x in targets.items()}, metrics

    @stack.compile
    def update(samples: dict[str, Tensor], indices: Tensor) -> Metrics:
        minibatch = {name: take(x, indices) for name, x in samples.items()}
        policy_input = minibatch["obs"]
        if policy.memory:
            initial_state = minibatch["previous_state"][:, 0]
            policy_input = policy.memory.unroll(policy_input, minibatch["length"], initial_state)
        log_prob, entropy, values = policy.assess_heads(policy_input, minibatch["action"])
        log_ratio = log_prob - minibatch["old_log_prob"]
        policy_loss = compute_clipped_loss(log_ratio, minibatch["advantage"], config.clip)
        value_loss = seed_mean((values - minibatch["returns"]).square())
        entropy = seed_mean(entropy)
        loss = policy_loss + config.value_weight * value_loss - config.entropy_weight * entropy
        optimizer.step(loss, config.learning_rate * stack.schedule(1, config.final_rate))
        approx_kl = seed_mean(log_ratio.exp() - 1 - log_ratio)
        return detached(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, approx_kl=approx_kl)

    @stack.capture
    def run_epochs(batch: Batch) -> Metrics:
        targets, metrics = compute_targets(batch)
        samples = targets | {"obs": batch.obs.flatten(1, 2)}
        for indices in sample_minibatch_indices(config, random):
            metrics |= update(samples, indices)
        policy.encoder.observe(samples["obs"])
        return metrics

    while True:
        yield run_epochs(collect())
