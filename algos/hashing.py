"""Hashes observations, so that visits can be counted."""

from torch import Tensor

from curiobench.algos.embedding import downsample_frames
from curiobench.algos.networks import Standardizer
from curiobench.algos.stack import Stack
from curiobench.envs.streams import derive_keys
from curiobench.envs.tracing import materialized

FRAME_SIZE, INTENSITY_LEVELS = 12, 16


class Hasher:
    """Hashes a grid's observation exactly, and a stack of frames by its newest, at 12x12 pixels and 16 levels.

    Any other vector is binned. A bin's width is `resolution` times the feature's running standard deviation, rounded
    to a power of two so that the bins seldom change.
    """

    def __init__(self, stack: Stack, resolution: float) -> None:
        spaces = stack.spaces
        self.pixels, self.resolution = spaces.pixels, resolution
        self.channels = spaces.obs_shape[0] // spaces.frame_stack  # of one frame
        size = self.channels * FRAME_SIZE**2 if self.pixels else spaces.obs_shape[0]
        self.standardizer = None if self.pixels or stack.task.binary_features else Standardizer(stack, size)
        self.multipliers = (derive_keys([0], "hashing", size)[0] | 1).to(stack.device)

    def observe(self, obs: Tensor) -> None:
        if self.standardizer:
            self.standardizer.observe(obs)

    def __call__(self, obs: Tensor) -> Tensor:
        """Return an int32 hash of each of the observations `[seeds, time, envs, ...]`."""
        if self.pixels:
            newest_frame = downsample_frames(obs[..., -self.channels :, :, :], FRAME_SIZE).flatten(-3)
            # The offset stops rounding errors from moving a uniform colour to the level below.
            obs = (newest_frame * (INTENSITY_LEVELS / 256) + 1e-3).floor()
        elif self.standardizer:
            bins_per_unit = (self.standardizer.scale / self.resolution).log2().round().exp2()
            obs = (obs * bins_per_unit[:, None, None]).floor()
        # Multiply-shift hashing (Dietzfelbinger et al. 1997). The products wrap around.
        return materialized(((obs.long() * self.multipliers[: obs.shape[-1]]).sum(-1) >> 32).int())
