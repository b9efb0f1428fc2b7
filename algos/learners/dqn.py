"""Deep Q-learning.

Act epsilon-greedily, store the transitions, and fit Q(s, a) on sampled ones by the Huber loss against

    r_1 + gamma r_2 + ... + gamma^(n-1) r_n  +  gamma^n Q_target(s', a')

where a' is the best action in s', by Q itself (Double DQN) or by Q_target, a delayed copy of Q. A lifelong bonus is
computed when its transition is sampled, so it is never stale, and an episodic one is stored with it. Evaluation
is greedy but for `eval_epsilon`.

Mnih et al. 2015, "Human-level control through deep reinforcement learning"; van Hasselt et al. 2016, "Deep
Reinforcement Learning with Double Q-learning". Departures: the papers use n = 1, and our n-step returns are not
corrected for being off-policy. Adam replaces RMSprop, the gradient's norm is clipped, several environments feed a
smaller replay, the target is copied more often, epsilon falls from the first step, and values may be centred.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from curiobench.algos import state
from curiobench.algos.declarations import Only, Workload
from curiobench.algos.distributions import chosen, uniform_action
from curiobench.algos.networks import Encoder, ValueMLP
from curiobench.algos.optimizer import Adam
from curiobench.algos.replay import Replay
from curiobench.algos.returns import per_seed, seed_mean
from curiobench.algos.rollout import Batch, take
from curiobench.algos.settings import (
    Activation,
    Count,
    Fraction,
    FrameEncoder,
    Layers,
    Natural,
    NonNegative,
    PerSeed,
    Positive,
    Presets,
)
from curiobench.algos.stack import Metrics, Stack, detached


@dataclass(frozen=True)
class Config:
    num_envs: Count = 8
    """Environments for each seed."""
    buffer_size: Count = 100_000
    """Transitions that each seed's replay holds."""
    batch_size: Count = 128
    """Transitions in one update."""
    updates_per_step: Positive = 1.0
    """Updates for each step of all the environments; 0.25 is one in four."""
    learning_starts: Natural = 1_000
    """Steps before the first update."""
    target_interval: Count = 50
    """Updates between copies to the target network."""
    learning_rate: PerSeed[NonNegative] = 3e-3
    """Initial learning rate of Adam."""
    final_rate: PerSeed[Fraction] = 0.0
    """Fraction of the learning rate to which it decays by the end of the budget."""
    max_grad_norm: PerSeed[Positive] = 10.0
    """Each seed's gradient is clipped to this norm."""
    gamma: PerSeed[Fraction] = 0.99
    """Discount factor."""
    normalize_reward: Annotated[bool, Only(reward=("extrinsic", "hybrid"))] = False
    """Divide the task's reward by a running measure of its scale, for learning only."""
    reward_scale: PerSeed[Positive] = 0.1
    """Multiplies rewards in learning, to keep value targets near unit scale."""
    n_step: Count = 3
    """Rewards summed before bootstrapping."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    final_epsilon: PerSeed[Fraction] = 0.05
    """Chance of a random action, once it has fallen from 1."""
    exploration_fraction: PerSeed[Fraction] = 0.2
    """Share of the budget over which epsilon falls."""
    eval_epsilon: Fraction = 0.0
    """Chance of a random action in evaluation."""
    encoder: Annotated[FrameEncoder, Only(pixels=True)] = "nature"
    """For frames: the Nature network, two 3x3 stride-2 convolutions, or nothing. For any task: a .py file."""
    hidden: Layers = (64, 64)
    """Widths of the hidden layers, after the encoder."""
    activation: Annotated[Activation, Only(hidden=True)] = "relu"
    """Nonlinearity of the hidden layers."""
    center_values: bool = True
    """Fit the mean of the values directly, and only the rest by gradient."""
    standardize_obs: Annotated[bool, Only(pixels=False)] = True
    """Scale vector observations by their running mean and variance."""

    def __post_init__(self) -> None:
        if self.buffer_size < (min_size := 2 * self.num_envs * (self.n_step + 1)):
            raise ValueError(f"buffer_size must be at least {min_size} for these num_envs and n_step")


PRESETS: Presets = {
    # Greedy actions can loop where epsilon-greedy ones succeed, so evaluation keeps the final epsilon.
    "general": dict(normalize_reward=True, reward_scale=1.0, eval_epsilon=0.05),
    "general.binary": dict(standardize_obs=False),
    "classic": dict(steps=25_000),
    "atari": dict(  # with `eval_epsilon` 0, a Breakout agent may never press FIRE
        steps=10_000_000, num_envs=4, batch_size=32, learning_starts=20_000, target_interval=500,
        learning_rate=1e-4, final_rate=1.0, reward_scale=1.0, final_epsilon=0.01, exploration_fraction=0.1,
        eval_epsilon=0.01, hidden=(), center_values=False,
    ),
    "minigrid": dict(
        num_envs=16, buffer_size=20_000, learning_rate=1e-3, gamma=0.97, reward_scale=1.0, eval_epsilon=0.05,
        hidden=(64,), standardize_obs=False,
    ),
    "deep_sea": dict(reward_scale=1.0, standardize_obs=False),
    "CartPole-v0": dict(batch_size=64, learning_starts=500, target_interval=25, n_step=5),
    "CartPole-v1": dict(batch_size=64, learning_starts=500, target_interval=25, n_step=5),
    "Acrobot-v1": dict(
        steps=50_000, updates_per_step=2.0, target_interval=25, learning_rate=2e-3, reward_scale=0.01,
        center_values=False, standardize_obs=False,
    ),
    "MountainCar-v0": dict(
        steps=100_000, num_envs=16, target_interval=100, n_step=6, final_epsilon=0.02, exploration_fraction=0.1,
        hidden=(128, 64),
    ),
}  # fmt: skip

DISCRETE_ONLY = True
CODED_OBS = True
ARCHITECTURE = ("encoder", "hidden", "activation", "standardize_obs")
SPEED_PRESET = dict(learning_starts=0)


def count_warmup_steps(config: Config) -> int:
    """Return the steps in each environment before learning starts."""
    return max(config.learning_starts // config.num_envs, config.n_step)


def workload(config: Config) -> Workload:
    first_update = config.num_envs * (count_warmup_steps(config) + math.ceil(1 / config.updates_per_step))
    return Workload(
        1, config.updates_per_step, config.batch_size, config.hidden, config.encoder,
        buffer_size=config.buffer_size, replayed=config.batch_size * (config.n_step + 1), first_update=first_update,
    )  # fmt: skip


class Policy:
    def __init__(self, config: Config, stack: Stack) -> None:
        random = stack.random("weights")
        self.spaces, self.eval_epsilon = stack.spaces, config.eval_epsilon
        self.encoder = Encoder(stack, random, config.standardize_obs, config.encoder)
        sizes = (self.encoder.size, *config.hidden, stack.spaces.actions)
        self.head = ValueMLP(random, sizes, config.activation, config.center_values)

    def compute_q(self, obs: Tensor) -> Tensor:
        return self.head(self.encoder(obs))

    def sample_epsilon_greedy(self, obs: Tensor, noise: Tensor, epsilon: Tensor | float) -> Tensor:
        epsilon = per_seed(epsilon, noise)
        # Where noise is below epsilon, noise / epsilon is uniform again.
        random_action = uniform_action(self.spaces, (noise / epsilon).clamp(max=1))
        return torch.where((noise < epsilon)[..., 0], random_action, self.compute_q(obs).max(-1).indices)

    def __call__(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.sample_epsilon_greedy(obs, noise, self.eval_epsilon)


def compute_n_step_return(batch: Batch, gamma: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """From windows `[seeds, n, samples]`, return the discounted rewards, the bootstrap observation and its discount."""
    _, n, sample_count = batch.reward.shape
    device = batch.reward.device
    is_end = (batch.terminal | batch.truncated).long()
    is_counted = is_end.cumsum(1) == is_end  # up to and including the first end
    discounts = per_seed(gamma, is_end) ** torch.arange(n, device=device)[:, None]
    rewards = (batch.reward * discounts * is_counted).sum(1)

    step_count = is_counted.sum(1)
    last_index = (step_count - 1) * sample_count + torch.arange(sample_count, device=device)
    next_obs = take(batch.next_obs.flatten(1, 2), last_index)
    is_terminal = (batch.terminal & is_counted).any(1)
    return rewards, next_obs, ~is_terminal * per_seed(gamma, step_count) ** step_count


def compute_huber_loss(error: Tensor) -> Tensor:
    """Return error^2 / 2 up to 1, and |error| - 1/2 beyond. Its gradient is the paper's error clipped to [-1, 1]."""
    clipped = error.detach().clamp(-1, 1)
    return clipped * error.sub(clipped, alpha=0.5)


def count_scheduled_updates(config: Config, steps: int) -> int:
    """Return the total number of updates due after `steps`. Computing it from the step count avoids drift."""
    return int(max(steps // config.num_envs - count_warmup_steps(config), 0) * config.updates_per_step)


def train(config: Config, stack: Stack, policy: Policy) -> Iterator[Metrics]:
    target = stack.keep("target", copy.deepcopy(policy))
    optimizer = stack.keep("optimizer", Adam(policy, config.max_grad_norm, epsilon=1e-5))
    replay = stack.keep("replay", Replay(stack, config.buffer_size))
    random = stack.random("replay")

    def get_epsilon() -> Tensor:
        return stack.schedule(1, config.final_epsilon, config.exploration_fraction)

    def store_step(batch: Batch) -> None:
        replay.add(batch)
        policy.encoder.observe(batch.obs)

    collect = stack.rollout(
        lambda obs, noise: policy.sample_epsilon_greedy(obs, noise, get_epsilon()), steps=1, then=store_step
    )

    @stack.compile
    def update() -> Metrics:
        batch, metrics = stack.rewards(replay.sample(random, config.batch_size, config.n_step))
        with torch.no_grad():
            rewards, next_obs, discount = compute_n_step_return(batch, config.gamma)
            next_q = target.compute_q(next_obs)
            best_action = (policy.compute_q(next_obs) if config.double else next_q).max(-1).indices
            scaled_rewards = per_seed(config.reward_scale, rewards) * rewards
            td_target = scaled_rewards + discount * chosen(next_q, best_action)
        q = chosen(policy.compute_q(batch.obs[:, 0]), batch.action[:, 0])
        td_error = td_target - q
        # Add the mean of `td_error` to Q's scalar offset. The network is trained on the remainder.
        residual = policy.head.recenter(td_error, limit=1)
        loss = seed_mean(compute_huber_loss(residual))
        optimizer.step(loss, config.learning_rate * stack.schedule(1, config.final_rate))
        return metrics | detached(td_loss=loss, q_value=seed_mean(q), epsilon=get_epsilon())

    while True:
        metrics: Metrics = {}
        previous_count = count_scheduled_updates(config, stack.steps)
        collect()
        for update_number in range(previous_count + 1, count_scheduled_updates(config, stack.steps) + 1):
            metrics = update()
            if update_number % config.target_interval == 0:
                state.load(target, state.tensors(policy))
        yield metrics
