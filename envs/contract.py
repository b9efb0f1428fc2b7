"""The environment interface over any simulator. Every tensor is `[seeds, envs, ...]`."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from curiobench.envs.codebook import Codebook
from curiobench.envs.streams import Stream
from curiobench.envs.tasks.task import Task


@dataclass(frozen=True)
class Spaces:
    obs_shape: tuple[int, ...]  # float32 (features,), or integer (channels, height, width) of up to 255
    actions: int  # the number of discrete actions or, if continuous, of components in [-1, 1]
    continuous: bool
    frame_stack: int = 1  # the number of consecutive frames in the channels, oldest first
    num_envs: int = 1  # for each seed
    # If set, observations are its codes, and `obs_shape` is the shape of their features.
    codebook: Codebook | None = field(default=None, compare=False)

    def features(self, obs: Tensor) -> Tensor:
        """Return `obs` in the shape `obs_shape`, expanding it if it holds codes."""
        return self.codebook(obs) if self.codebook and not obs.is_floating_point() else obs

    @property
    def pixels(self) -> bool:
        return len(self.obs_shape) == 3

    @property
    def noise(self) -> int:
        """The number of uniform random numbers that a policy receives for one action."""
        return self.actions if self.continuous else 1


class RawStep(NamedTuple):
    """A simulator's result for one step. `Step` describes the fields."""

    obs: Tensor
    next_obs: Tensor
    score: Tensor
    terminated: Tensor
    truncated: Tensor
    life_lost: Tensor
    position: Tensor | None = None
    success: Tensor | None = None


class Simulator(Protocol):
    actions: int
    on_device: bool = False  # whether all its state is tensors, so that it can be compiled and saved
    max_unrolled_steps: int = 1  # in one compiled function; each step adds to the compile time

    def reset(self) -> Tensor: ...
    def send(self, action: Tensor) -> None: ...
    def recv(self) -> RawStep: ...

    def reserve(self, steps: int) -> None:
        """Hint that `steps` steps will follow."""
        return

    def set_active_envs(self, is_active: Tensor) -> None:
        """Hint that from now on only the results of environments where `is_active` is true are read."""
        return


class Step(NamedTuple):
    obs: Tensor  # the next policy input: the first observation of a new episode where one has just ended
    next_obs: Tensor  # the observation that the action produced, even where the episode ended
    reward: Tensor  # the training reward: on Atari, the sign of `score`
    score: Tensor  # the environment's own reward
    terminated: Tensor
    truncated: Tensor  # stopped by a time limit, so the value of `next_obs` is bootstrapped
    life_lost: Tensor  # may end a discounted return, but resets nothing
    episode_return: Tensor  # the sum of `score` over the episode, this step included
    length: Tensor  # the episode's steps so far, this one included
    position: Tensor | None = None  # for coverage: the position after the action, if `next_obs` lacks it
    success: Tensor | None = None  # only for `EpisodeStatistics`, if the simulator itself reports it


class Envs:
    """A batch of environments that resets finished episodes within the step that ends them.

    State changes only in place, so that a CUDA graph can replay a step. With `coded`, a task's observations stay
    the small integers of its codebook where they can.
    """

    def __init__(self, task: Task, simulator: Simulator, keys: Tensor, coded: bool = False) -> None:
        self.simulator = simulator
        self.clip_rewards = task.clip_rewards
        self.noisy_tv = task.options.noisy_tv
        self.tv_noise = Stream(~keys)
        self.remote_action = task.idle_action if task.options.tv_remote else None
        self.tv_on = torch.full((*keys.shape, 1), self.remote_action is None, device=keys.device)
        codebook = Codebook(task.codebook, keys.device) if task.codebook else None
        coded = coded and codebook is not None and not self.noisy_tv
        self.codebook = None if coded else codebook
        self.obs = self._build_obs(simulator.reset(), self._sample_tv_noise()).clone()
        self.spaces = Spaces(
            task.obs_shape if coded else tuple(self.obs.shape[2:]),
            simulator.actions,
            task.continuous,
            task.frame_stack,
            keys.shape[1],
            codebook if coded else None,
        )
        self.episode_return = torch.zeros(keys.shape, device=keys.device)
        self.length = torch.zeros(keys.shape, device=keys.device)

    def step(self, action: Tensor) -> Step:
        self.send(action)
        return self.recv()

    def send(self, action: Tensor) -> None:
        """Start a step with `action`. A host simulator may compute it in the background until `recv`."""
        if self.spaces.continuous:  # a diverged seed must not send NaN to a simulator that other seeds share
            action = action.nan_to_num().clamp(-1, 1)
        if self.remote_action is not None:
            self.tv_on.copy_(action[..., None] == self.remote_action)
        self.simulator.send(action)

    def recv(self) -> Step:
        """Finish the step that `send` started, and return it."""
        obs, next_obs, score, terminated, truncated, life_lost, *extras = self.simulator.recv()
        done, tv_noise = terminated | truncated, self._sample_tv_noise()
        next_obs = self._build_obs(next_obs, tv_noise)
        if tv_noise is not None and self.remote_action is not None:
            tv_noise = tv_noise * ~done[..., None]
        obs = self._build_obs(obs, tv_noise)
        episode_return, length = self.episode_return + score, self.length + 1
        self.episode_return.copy_(episode_return).masked_fill_(done, 0)
        self.length.copy_(length).masked_fill_(done, 0)
        self.obs.copy_(obs)
        reward = score.sign() if self.clip_rewards else score
        return Step(
            obs, next_obs, reward, score, terminated, truncated, life_lost, episode_return, length, *extras
        )

    def _sample_tv_noise(self) -> Tensor | None:
        return self.tv_noise.normal(self.noisy_tv).where(self.tv_on, 0) if self.noisy_tv else None

    def _build_obs(self, obs: Tensor, tv_noise: Tensor | None) -> Tensor:
        """Return `obs` with its codes expanded, unless they stay coded, and with `tv_noise` appended."""
        obs = self.codebook(obs) if self.codebook else obs
        return obs if tv_noise is None else torch.cat([obs, tv_noise], -1)
