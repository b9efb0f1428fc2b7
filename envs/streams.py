"""Random numbers that depend on (seed, purpose, position) and on nothing else.

Torch has no generator with a separate stream per row, so this is SplitMix64 (Steele et al. 2014) in tensor
operations. Its whole state is one integer tensor: it is saved like any other, compiles, and advances under
CUDA graph replay.
"""

import math
import weakref
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from curiobench.envs.tracing import is_compiling

# SplitMix64's constants, as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))

_BLOCK_SIZE = 2**14
# Stored outside the streams, so that checkpoints do not include it.
_blocks: weakref.WeakKeyDictionary["Stream", tuple[int, Tensor]] = weakref.WeakKeyDictionary()


def derive_keys(seeds: Sequence[int], purpose: str, count: int, position: int = 0) -> Tensor:
    """Return independent 64-bit keys, `[seeds, count]`, for this `purpose` and `position`."""
    spawn_key = (zlib.crc32(purpose.encode()), position)
    rows = [
        np.random.SeedSequence(seed, spawn_key=spawn_key).generate_state(count, np.uint64) for seed in seeds
    ]
    return torch.from_numpy(np.stack(rows).view(np.int64))


def derive_environment_keys(
    seeds: Sequence[int], num_envs: int, *, evaluation: bool, position: int = 0
) -> Tensor:
    """Return a key for each environment. Evaluation keys are odd and training keys even, so they never collide."""
    keys = derive_keys(seeds, "evaluation" if evaluation else "training", num_envs, position)
    return keys & ~1 | int(evaluation)


class Stream:
    """One random stream per key. Draws have the keys' shape, followed by the requested shape."""

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self.position = torch.zeros((), dtype=torch.int64, device=keys.device)

    def uniform(self, *shape: int) -> Tensor:
        """Draw uniform numbers, strictly between 0 and 1."""
        count = math.prod(shape)
        if self.keys.is_cpu and 4 * count * self.keys.numel() <= _BLOCK_SIZE and not is_compiling():
            numbers = self._read_cached_block(count)
        else:
            numbers = self._generate(count)
        self.position.add_(count)
        return numbers.view(*self.keys.shape, *shape)

    def normal(self, *shape: int) -> Tensor:
        return as_normal(self.uniform(*shape))

    def permutations(self, *shape: int) -> Tensor:
        """Draw permutations of `range(shape[-1])`, along the last axis."""
        numbers = self.uniform(*shape)
        if numbers.is_cpu and not is_compiling():  # NumPy's sort is vectorised
            return torch.from_numpy(numbers.numpy().argsort())
        return numbers.argsort()

    def _generate(self, count: int) -> Tensor:
        bits = self.keys[..., None] + (torch.arange(count, device=self.keys.device) + self.position) * _STRIDE
        for shift, multiplier in _MIXERS:
            bits = (bits ^ _shift_right(bits, shift)) * multiplier
        return (_shift_right(bits, 41).float() + 0.5) / 2**23

    def _read_cached_block(self, count: int) -> Tensor:
        """Return `_generate(count)` from a cached block, since a small draw costs as much as a whole block."""
        position = int(self.position)
        start, block = _blocks.get(self, (0, None))
        if block is None or not start <= position <= start + block.shape[-1] - count:
            with torch.inference_mode(False):
                start, block = _blocks[self] = position, self._generate(_BLOCK_SIZE // self.keys.numel())
        return block.narrow(-1, position - start, count).clone()


def as_normal(uniform: Tensor) -> Tensor:
    """Map `uniform` samples in (0, 1) to standard normal samples, with the inverse CDF."""
    return math.sqrt(2) * torch.erfinv(2 * uniform - 1)


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """Shift `bits` right logically, without sign extension."""
    return (bits >> shift) & ((1 << 64 - shift) - 1)
