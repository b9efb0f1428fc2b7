"""Running statistics of batches."""

import torch
from torch import Tensor

from curiobench.algos.returns import seed_mean
from curiobench.algos.stack import Stack


class RunningMean:
    """Each seed's mean over all batches so far, which must be of equal size."""

    def __init__(self, stack: Stack, dtype: torch.dtype = torch.float32) -> None:
        self.mean = torch.zeros(len(stack.seeds), 1, 1, dtype=dtype, device=stack.device)
        self.batch_count = torch.zeros((), dtype=dtype, device=stack.device)

    def __call__(self, x: Tensor) -> Tensor:
        """Update the mean with the batch `x`, and return it, `[seeds, 1, 1]`."""
        return self.mean.lerp_(seed_mean(x).view_as(self.mean), 1 / self.batch_count.add_(1))
