"""The policy and value networks of REINFORCE, A2C and PPO: the same for all, so that they compare fairly."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from curiobench.algos.distributions import Categorical, Gaussian
from curiobench.algos.memory import Memory
from curiobench.algos.networks import MLP, Encoder, ValueMLP, concatenate_features
from curiobench.algos.returns import advantages, bootstrap_values
from curiobench.algos.rollout import Batch
from curiobench.algos.settings import Activation, FrameEncoder, Layers
from curiobench.algos.stack import Stack
from curiobench.envs.tasks.task import Task


class NetworkConfig(Protocol):
    """The settings that all three learners have."""

    @property
    def hidden(self) -> Layers: ...
    @property
    def activation(self) -> Activation: ...
    @property
    def center_values(self) -> bool: ...
    @property
    def standardize_obs(self) -> bool: ...
    @property
    def log_std(self) -> float: ...
    @property
    def greedy(self) -> bool: ...


class ActorCritic:
    """An actor and a critic on one encoder. With two `value_heads`, a hybrid reward's bonus has a critic of its own.

    A `policy_input` is an observation or, with an LSTM of `lstm_size` units after the encoder, that LSTM's state.
    """

    def __init__(
        self,
        config: NetworkConfig,
        stack: Stack,
        critic: bool = True,
        encoder: FrameEncoder = "nature",
        lstm_size: int = 0,
        standardize_frames: bool = False,
        shared: Layers = (),
        value_heads: int = 1,
    ) -> None:
        random, spaces = stack.random("weights"), stack.spaces
        self.greedy = config.greedy
        self.encoder = Encoder(
            stack, random, config.standardize_obs, encoder, standardize_frames, shared, config.activation
        )
        self.memory = Memory(random, self.encoder, lstm_size) if lstm_size else None
        sizes = (lstm_size or self.encoder.size, *config.hidden)
        self.actor = MLP(random, (*sizes, spaces.actions), config.activation, last_gain=0.01)
        self.log_std = None
        if spaces.continuous:
            shape = (len(stack.seeds), spaces.actions)
            self.log_std = torch.full(shape, float(config.log_std), device=stack.device, requires_grad=True)
        if critic:
            self.critic = ValueMLP(random, (*sizes, 1), config.activation, config.center_values)
        self.bonus_critic = None
        if value_heads > 1 and stack.rewards.hybrid:
            self.bonus_critic = ValueMLP(random, (*sizes, 1), config.activation, config.center_values)

    @property
    def critics(self) -> list[ValueMLP]:
        return [self.critic, self.bonus_critic] if self.bonus_critic else [self.critic]

    def features(self, policy_input: Tensor) -> Tensor:
        return self.memory.get_output(policy_input) if self.memory else self.encoder(policy_input)

    def distribution(self, features: Tensor) -> Categorical | Gaussian:
        output = self.actor(features)
        return Categorical(output) if self.log_std is None else Gaussian(output, self.log_std)

    def seen(self, batch: Batch) -> Tensor:
        """Return the `policy_input` of each step of a rollout."""
        return self.memory.unroll(batch.obs, batch.length, batch.memory[0]) if self.memory else batch.obs

    def assess_heads(self, policy_input: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the log-probability of `action`, the entropy, and the values, with the heads on a last axis."""
        features = self.features(policy_input)
        values = concatenate_features(*(critic(features) for critic in self.critics))
        return *self.distribution(features).log_prob_and_entropy(action), values

    def assess(self, policy_input: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the results of `assess_heads`, with only the first value head."""
        log_prob, entropy, values = self.assess_heads(policy_input, action)
        return log_prob, entropy, values[..., 0]

    def review(self, batch: Batch, task: Task) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the results of `assess` for each step of a rollout, followed by the value of its `next_obs`."""
        policy_input = self.seen(batch)
        log_prob, entropy, values = self.assess(policy_input, batch.action)
        next_values = self._compute_next_values(self.critic, batch, policy_input, values, task)
        return log_prob, entropy, values, next_values

    @torch.no_grad()
    def advantages(
        self,
        streams: Sequence[Batch],
        policy_input: Tensor,
        values: Tensor,
        task: Task,
        gammas: Sequence[Tensor | float],
        gae_lambda: Tensor | float,
    ) -> Tensor:
        """Return each value head's GAE, from its entry of `streams` and of `gammas`, in the shape of `values`."""
        head_advantages = []
        heads = zip(self.critics, streams, values.unbind(-1), gammas, strict=False)
        for critic, batch, head_values, gamma in heads:
            next_values = self._compute_next_values(critic, batch, policy_input, head_values, task)
            head_advantages.append(advantages(batch, head_values, next_values, gamma, gae_lambda))
        return torch.stack(head_advantages, -1)

    def recenter(self, errors: Tensor) -> Tensor:
        """Apply `ValueMLP.recenter` to each value head, and return the remaining `errors`."""
        return torch.stack(
            [critic.recenter(errors[..., head]) for head, critic in enumerate(self.critics)], -1
        )

    @torch.no_grad()
    def _compute_next_values(
        self, critic: ValueMLP, batch: Batch, policy_input: Tensor, values: Tensor, task: Task
    ) -> Tensor:
        """Return the value of each `batch.next_obs` under `critic`, reusing `values` where possible."""

        def compute_value(obs: Tensor, *state: Tensor) -> Tensor:
            return critic(self.features(self.memory.step(obs, *state) if self.memory else obs)).squeeze(-1)

        if not self.memory:
            return bootstrap_values(compute_value, batch, values, task)
        # The recurrent state continues past a time limit, but is cleared for a new episode.
        carried_state = torch.cat(
            [policy_input[:, :-1] * (batch.length[:, 1:, :, None] > 1), batch.memory[1][:, None]], 1
        )
        state = torch.where(batch.truncated[..., None], policy_input, carried_state)
        return bootstrap_values(compute_value, batch, values, task, state)

    def value(self, policy_input: Tensor) -> Tensor:
        return self.critic(self.features(policy_input)).squeeze(-1)

    def sample(self, policy_input: Tensor, noise: Tensor) -> Tensor:
        """Sample the action for training."""
        return self.distribution(self.features(policy_input)).sample(noise)

    def __call__(self, policy_input: Tensor, noise: Tensor) -> Tensor:
        """Choose the action for evaluation."""
        if self.greedy:
            return self.distribution(self.features(policy_input)).mode()
        return self.sample(policy_input, noise)
