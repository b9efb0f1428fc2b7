"""Memories of each environment's past steps, for bonuses. Rollouts are `[seeds, time, envs, ...]`."""

import torch
from torch import Tensor

from curiobench.algos.bonus_settings import CountSettings
from curiobench.algos.hashing import Hasher
from curiobench.algos.stack import Stack
from curiobench.envs.tracing import is_compiling, materialized

HISTORY_BLOCK = 1024  # steps; sizes are rounded up to a multiple, so that allocations are reused


class Window:
    """Each environment's latest `size` items, oldest first: `[seeds, envs, size, ...]`."""

    def __init__(self, stack: Stack, size: int, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.size = size
        self.items = torch.zeros(
            len(stack.seeds), stack.num_envs, size, *shape, dtype=dtype, device=stack.device
        )

    def extend(self, items: Tensor, history_size: int | None = None) -> Tensor:
        """Append a rollout's `items`. Returns the previous contents, followed by `items`.

        With `history_size`, only that many of the latest previous items are returned and retained.
        """
        history = self.items[:, :, -history_size:] if history_size else self.items
        concatenated = materialized(torch.cat([history, items.transpose(1, 2)], 2))
        retained = concatenated[:, :, -self.size :]
        self.items[:, :, -retained.shape[2] :].copy_(retained)
        return concatenated


class EpisodicMemory:
    """An item for each step of the current episode, up to the latest `size`."""

    def __init__(self, stack: Stack, size: int, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.window = Window(stack, min(size, stack.task.time_limit), *shape, dtype=dtype)
        self.length = torch.zeros(len(stack.seeds), stack.num_envs, 1, dtype=torch.int32, device=stack.device)

    def extend(self, items: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """Append a rollout's `items`. `first` is true where an episode starts.

        Returns the stored and the new items, `[seeds, envs, n, ...]`, and a mask `[seeds, envs, time, n]`
        that selects each step's own item and the earlier ones of its episode.
        """
        size, history_size, step_count = self.window.size, self._get_history_size(), first.shape[1]
        time_indices = torch.arange(step_count, dtype=torch.int32, device=first.device)
        has_started = first.mT[:, :, None] & (time_indices <= time_indices[:, None])
        start = torch.where(has_started, time_indices, -self.length[..., None]).amax(3)
        self.length.copy_(step_count - start[..., -1:])
        oldest = materialized(start.maximum(time_indices - size + 1))
        positions = torch.arange(-history_size, step_count, dtype=torch.int32, device=first.device)
        mask = (positions >= oldest[..., None]) & (positions <= time_indices[:, None])
        return self.window.extend(items, history_size), mask

    def _get_history_size(self) -> int:
        """Return how many stored steps to search: in eager CPU code, only enough for the longest open episode."""
        if self.window.size <= HISTORY_BLOCK or is_compiling() or not self.length.is_cpu:
            return self.window.size
        return min((int(self.length.max()) // HISTORY_BLOCK + 1) * HISTORY_BLOCK, self.window.size)


class EpisodicCounts:
    def __init__(self, config: CountSettings, stack: Stack) -> None:
        self.hasher = Hasher(stack, config.resolution)
        self.memory = EpisodicMemory(stack, config.memory_size, dtype=torch.int32)

    def __call__(self, obs: Tensor, next_obs: Tensor, first: Tensor) -> Tensor:
        """Count the visits to each `next_obs` in its episode, including this one and the episode's first `obs`."""
        self.hasher.observe(next_obs)
        history, mask = self.memory.extend(self.hasher(obs), first)
        is_match = history[:, :, None] == self.hasher(next_obs).mT[..., None]
        return 1 + (is_match & mask).sum(3, dtype=torch.float32).mT


def nearest(queries: Tensor, items: Tensor, mask: Tensor, k: int) -> Tensor:
    """Return each query's `k` smallest squared distances to the `items` in `mask`, padded with infinity.

    `queries` is `[..., n, size]`, `items` is `[..., m, size]`, and `mask` broadcasts to `[..., n, m]`.
    """
    # One matrix product ranks the items. Near the origin, its expanded square loses little to rounding.
    center = queries.mean(-2, keepdim=True)
    shifted = items - center
    squared_norms = shifted.square().sum(-1)[..., None, :].where(mask, torch.inf)
    scores = (2 * (center - queries) @ shifted.mT).add_(squared_norms)
    min_scores, indices = scores.topk(min(k, items.shape[-2]), largest=False)
    # Recompute those distances directly, so that a repeated observation gives exactly 0.
    index = indices.flatten(-2)[..., None].expand(*indices.shape[:-2], -1, items.shape[-1])
    neighbours: Tensor = items.gather(-2, index).unflatten(-2, indices.shape[-2:])
    return (neighbours - queries[..., None, :]).square().sum(-1).masked_fill(min_scores.isinf(), torch.inf)
