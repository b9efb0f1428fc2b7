"""Counts steps, returns, successes and coverage in the environment layer, so that no algorithm can misreport them."""

import math

import torch
from torch import Tensor

from curiobench.envs.contract import Step
from curiobench.envs.tasks.task import Task

MAX_DEFERRED_STEPS = 128


class EpisodeStatistics:
    """Running totals for each seed. They stay on the device until a log point reads them."""

    def __init__(self, task: Task, seeds: int, device: torch.device) -> None:
        self.task = task
        self.steps = torch.zeros((), dtype=torch.int64, device=device)
        # Episodes ended, their returns, their lengths, and the score of every step.
        self.totals = torch.zeros(seeds, 4, dtype=torch.float64, device=device)
        # Steps and episodes until the first success.
        self.first_success = torch.full((seeds, 2), math.inf, dtype=torch.float64, device=device)
        # Successful episodes, and the episodes until their fraction first exceeded `task.success_share`.
        self.successes = torch.zeros(seeds, dtype=torch.float64, device=device)
        self.episodes_to_learn = torch.full_like(self.successes, math.inf)
        self.visited = torch.zeros(seeds, math.prod(axis.bins for axis in task.axes), device=device)
        self.max_position = torch.full((seeds,), -math.inf, device=device)
        self.deferred: list[Step] = []

    def defer(self, step: Step) -> None:
        """Queue one `step`, `[seeds, envs, ...]`. Counting many steps at once costs no more than counting one."""
        # No statistic uses frames, so they are not retained.
        self.deferred.append(step._replace(obs=step.score, next_obs=step.score) if self.task.pixels else step)
        self.steps.add_(step.score.shape[1])
        if len(self.deferred) >= MAX_DEFERRED_STEPS:
            self.flush_deferred_steps()

    def flush_deferred_steps(self) -> None:
        """Count the queued steps. Call this before reading any attribute but `steps`."""
        if self.deferred:
            fields = zip(*self.deferred, strict=True)
            steps = Step._make(None if field[0] is None else torch.stack(field, 1) for field in fields)
            self.deferred.clear()
            self.steps.sub_(steps.score[0].numel())
            self.add(steps)

    def add(self, steps: Step) -> None:
        """Count consecutive `steps`, `[seeds, time, envs, ...]`."""
        self.flush_deferred_steps()
        _, step_count, num_envs = steps.score.shape
        done = (steps.terminated | steps.truncated).float()
        if self.task.success or self.task.success_key:
            episode_counts = done.sum(2, dtype=torch.float64)
            steps_so_far = self.steps + num_envs * torch.arange(1, step_count + 1, device=done.device)
            episode = self.totals[:, :1] + episode_counts.cumsum(1) - episode_counts + 1
            success_times = torch.stack([steps_so_far.double().expand_as(episode), episode], -1)
            has_success = self._detect_successes(steps).any(2)[..., None]
            success_times = torch.where(has_success, success_times, math.inf)
            self.first_success.copy_(self.first_success.minimum(success_times.amin(1)))
            if self.task.success_share:
                episodes = self.totals[:, :1] + episode_counts.cumsum(1)
                successes = self.successes[:, None] + self._detect_successes(steps).sum(2).cumsum(1)
                episodes_to_learn = episodes.where(successes > self.task.success_share * episodes, math.inf)
                self.episodes_to_learn.copy_(self.episodes_to_learn.minimum(episodes_to_learn.amin(1)))
                self.successes.copy_(successes[:, -1])
        if self.task.axes:
            position = steps.next_obs if steps.position is None else steps.position.float()
            self.visited.scatter_(1, self._compute_bin_indices(position).flatten(1), 1.0)
        if self.task.position is not None:
            max_position = steps.next_obs[..., self.task.position].amax((1, 2))
            self.max_position.copy_(self.max_position.maximum(max_position))
        increments = torch.stack([done, done * steps.episode_return, done * steps.length, steps.score], 1)
        self.totals.add_(increments.sum((2, 3), dtype=torch.float64))
        self.steps.add_(step_count * num_envs)

    def _detect_successes(self, steps: Step) -> Tensor:
        if steps.success is not None:
            return steps.success
        if self.task.success == "reward":
            return steps.score > 0
        return steps.terminated if self.task.success == "terminated" else steps.truncated

    def _compute_bin_indices(self, obs: Tensor) -> Tensor:
        """Return the flat index of each observation's bin in the coverage grid of `task.axes`."""
        index = torch.zeros_like(obs[..., 0])
        for axis in self.task.axes:
            parts = [obs[..., column] for column in axis.columns]
            value = torch.atan2(parts[0], parts[1]) if len(parts) == 2 else parts[0]
            position = (value - axis.low) * (axis.bins / (axis.high - axis.low))
            index = index * axis.bins + position.clamp(0, axis.bins - 1).floor()
        return index.long()
