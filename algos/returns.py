"""Return estimation, on tensors of shape `[seeds, time, envs]`."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.rollout import Batch, take
from curiobench.envs.tasks.task import Task

RETURNS_DISCOUNT = 0.99  # of the sums by which a reward is normalised, as in Burda et al. 2018


def discounted_sum(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve `sum[t] = terms[t] + discounts[t] * sum[t + 1]`, as a parallel scan of log(time) passes."""
    span = 1
    while span < terms.shape[1]:
        terms = terms + discounts * F.pad(terms[:, span:], (0, 0, 0, span))
        discounts = discounts * F.pad(discounts[:, span:], (0, 0, 0, span))
        span *= 2
    return terms


def accumulate_discounted(previous_sum: Tensor, terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve `sum[t] = terms[t] + discounts[t] * sum[t - 1]`, continuing from and updating `previous_sum`."""
    reversed_inputs = torch.cat([previous_sum, terms], 1).flip(1), F.pad(discounts, (0, 0, 1, 0)).flip(1)
    sums = discounted_sum(*reversed_inputs).flip(1)[:, 1:]
    previous_sum.copy_(sums[:, -1:])
    return sums


def advantages(
    batch: Batch, values: Tensor, next_values: Tensor, gamma: Tensor | float, gae_lambda: Tensor | float
) -> Tensor:
    """Generalised advantage estimates (Schulman et al. 2016). With lambda 1, returns minus values.

    At a time limit the sum ends, and bootstraps from `next_values`.
    """
    gamma, gae_lambda = per_seed(gamma, values), per_seed(gae_lambda, values)
    td_errors = batch.reward + gamma * next_values.masked_fill(batch.terminal, 0) - values
    return discounted_sum(td_errors, gamma * gae_lambda * ~(batch.terminal | batch.truncated))


def bootstrap_values(
    value: Callable[..., Tensor], batch: Batch, values: Tensor, task: Task, *extra_inputs: Tensor
) -> Tensor:
    """Return `value(batch.next_obs, *extra_inputs)` at every non-terminal step, given `values = value(batch.obs)`.

    Most are the next step's value. Only the last step and those truncated by a time limit need the network.
    """
    seed_count, step_count, num_envs = values.shape
    evaluation_count = 1 + math.ceil((step_count - 1) / task.time_limit)
    if evaluation_count >= step_count or task.truncates_early:
        return value(batch.next_obs, *extra_inputs)
    needs_evaluation = F.pad(batch.truncated[:, :-1].float(), (0, 0, 0, 1), value=1)
    time_indices = needs_evaluation.topk(evaluation_count, dim=1, sorted=False).indices
    index = time_indices * num_envs + torch.arange(num_envs, device=time_indices.device)
    computed = value(*(take(x.flatten(1, 2), index.flatten(1)) for x in (batch.next_obs, *extra_inputs)))
    return values.roll(-1, 1).scatter(1, time_indices, computed.view(seed_count, evaluation_count, num_envs))


def seed_mean(x: Tensor) -> Tensor:
    """Average `x` over every axis but the seed axis."""
    return x.mean((1, *range(2, x.dim())))


def standardized(x: Tensor) -> Tensor:
    """Shift and scale `x` to mean 0 and variance 1 within each seed."""
    axes = tuple(range(1, x.dim()))
    deviation = x - x.mean(axes, keepdim=True)
    return deviation / (deviation.square().mean(axes, keepdim=True).sqrt() + 1e-8)


def per_seed(setting: Tensor | float, like: Tensor) -> Tensor | float:
    """Reshape a `[seeds]` `setting` to broadcast against `like`. A scalar is returned unchanged."""
    if isinstance(setting, Tensor) and setting.dim() == 1:
        return setting.view(-1, *[1] * (like.dim() - 1))
    return setting
