"""`Stack`, the interface through which an algorithm reaches its environments, rewards, checkpoints and compiler."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from curiobench.algos.rollout import Act, Batch, Recurrent
from curiobench.algos.state import Tree
from curiobench.envs.contract import Envs, Spaces
from curiobench.envs.state_exclusion import ExcludedFromState
from curiobench.envs.streams import Stream
from curiobench.envs.tasks.task import Task

Function = TypeVar("Function", bound=Callable[..., Any])
Metrics = dict[str, Tensor]  # each `[seeds]`, or one scalar for all seeds


def detached(**metrics: Tensor) -> Metrics:
    """Return `metrics` detached from the autograd graph, ready to be yielded by `train`."""
    return {name: value.detach() for name, value in metrics.items()}


class RewardProvider:
    """Replaces a batch's rewards with those that the learner maximises. This base class keeps the environment's."""

    extrinsic = True  # whether the result includes the environment's reward
    hybrid = False  # whether it includes both that and a bonus
    episodic = False  # whether the bonus is computed during collection, and stored in `Batch.bonus`
    needs_rollouts = False  # whether `observe` must be called on every rollout

    def __call__(self, batch: Batch) -> tuple[Batch, Metrics]:
        (batch,), metrics = self.streams(batch, 1)
        return batch, metrics

    def streams(self, batch: Batch, heads: int) -> tuple[list[Batch], Metrics]:
        """Return a batch for each value head. With 2 `heads` and a hybrid reward, the second has the bonus."""
        return [batch], {}

    def observe(self, batch: Batch) -> tuple[Tensor | None, Metrics]:
        """Update on each rollout, once and in order. Returns the value for `Batch.bonus`, if any, and metrics."""
        return None, {}


class Stack(ExcludedFromState, abc.ABC):
    """Runs that train in lockstep, one for each index of the seed axis. `runtime.training_stack` implements it."""

    task: Task
    seeds: Sequence[int]
    spaces: Spaces
    device: torch.device
    env_groups: Sequence[Envs]  # each seed's environments, in groups that can simulate concurrently
    num_envs: int  # for each seed
    steps: int  # taken so far by each seed
    budget: int  # the value of `steps` at which training ends
    rewards: RewardProvider
    extrinsic: bool  # whether `rewards` includes the environment's reward
    encoder: Callable[[Spaces], nn.Module] | None  # a user's first layers, for every network
    precision: torch.dtype  # of the convolutional encoders

    @abc.abstractmethod
    def keep(self, name: str, tree: Tree) -> Tree:
        """Include the tensors of `tree` in every checkpoint, under `name`. When resuming, this restores them."""

    @abc.abstractmethod
    def random(self, purpose: str) -> Stream:
        """Create a random stream for each seed, independent of those with another `purpose`."""

    @abc.abstractmethod
    def schedule(self, start: Tensor | float, end: Tensor | float, fraction: Tensor | float = 1.0) -> Tensor:
        """Interpolate linearly from `start` to `end` over a `fraction` of the budget, at the current step."""

    @abc.abstractmethod
    def compile(self, function: Function) -> Function:
        """Compile and capture `function`, of tensors with fixed shapes, as far as this run's settings allow."""

    @abc.abstractmethod
    def capture(self, function: Function) -> Function:
        """On CUDA, replay `function` as one graph, including the compiled functions that it calls."""

    @abc.abstractmethod
    def rollout(
        self,
        act: Act,
        steps: int,
        inputs: Callable[[int], Tensor] | None = None,
        memory: Recurrent | None = None,
        then: Callable[[Batch], None] | None = None,
        outputs: Mapping[str, Sequence[int]] | None = None,
    ) -> Callable[[], Batch]:
        """Return a function that takes `steps` steps in every environment.

        `inputs(step_count)` supplies the second argument of `act`, `[seeds, time, envs, ...]`; the default is uniform
        noise. With a `memory`, the first argument is the recurrent state instead of the observation.
        `then(batch)` is called on each rollout, and is compiled with the step if `steps` is 1.
        `outputs` gives the shape, for one step, of each float tensor that `act` returns for `Batch.outputs`.
        """
