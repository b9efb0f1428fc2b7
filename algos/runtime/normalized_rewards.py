"""The reward provider that makes learning independent of the scale of the environment's reward."""

import torch
from torch import Tensor

from curiobench.algos.layers.running_mean import RunningMean
from curiobench.algos.returns import RETURNS_DISCOUNT, accumulate_discounted
from curiobench.algos.rollout import Batch
from curiobench.algos.stack import Metrics, RewardProvider, Stack


class NormalizedRewards(RewardProvider):
    """Divides the reward by the running root mean square of its discounted sums, and passes it to `inner`.

    The divisor is at least the largest absolute reward so far, so that rare rewards are not amplified.
    """

    needs_rollouts = True

    def __init__(self, stack: Stack, inner: RewardProvider) -> None:
        self.inner = inner
        self.extrinsic, self.hybrid, self.episodic = inner.extrinsic, inner.hybrid, inner.episodic
        self.mean_square = RunningMean(stack, torch.float64)  # a float32 reward's square may overflow
        self.max_abs_reward = torch.zeros_like(self.mean_square.mean)
        self.discounted_sums = self.max_abs_reward.repeat(1, 1, stack.num_envs)

    def observe(self, batch: Batch) -> tuple[Tensor | None, Metrics]:
        reward = batch.reward.double()
        self.mean_square(
            accumulate_discounted(
                self.discounted_sums, reward, RETURNS_DISCOUNT * (batch.length > 1)
            ).square()
        )
        self.max_abs_reward.copy_(self.max_abs_reward.maximum(reward.abs().amax((1, 2), keepdim=True)))
        return self.inner.observe(batch)

    def streams(self, batch: Batch, heads: int) -> tuple[list[Batch], Metrics]:
        scale = self.mean_square.mean.sqrt().maximum(self.max_abs_reward).clamp(min=1e-300)
        return self.inner.streams(batch._replace(reward=(batch.reward / scale).float()), heads)
