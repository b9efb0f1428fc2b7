"""Observations stored as small integer codes, which are expanded to features only where a network reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from curiobench.envs.state_exclusion import ExcludedFromState
from curiobench.envs.tracing import materialized


class Codebook(ExcludedFromState):
    """A lookup table in which `rows[code]` holds the features of `code`."""

    def __init__(self, rows: Sequence[Sequence[int]], device: torch.device) -> None:
        self.table = torch.tensor(rows, dtype=torch.float32, device=device)

    def __call__(self, codes: Tensor) -> Tensor:
        """Expand `codes` from `[..., slots]` to `[..., slots * features of one code]`."""
        if codes.is_cuda:  # on CUDA, `index_select` uses a whole thread block for each short row
            return self.table[codes.int()].flatten(-2)
        return self.table.index_select(0, materialized(codes.flatten().int())).view(*codes.shape[:-1], -1)
