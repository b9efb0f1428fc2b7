"""The small observation encoder that bonuses use."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.adapters.module_encoder import ModuleEncoder
from curiobench.algos.layers.convolutions import Convolutions
from curiobench.algos.networks import MLP, Standardizer
from curiobench.algos.stack import Stack
from curiobench.envs.streams import Stream

FRAME_SIZE = 42
CONVOLUTION_LAYERS = ((32, 3, 2),) * 4  # with 42x42 frames, as in Pathak et al. 2017: 288 features


class Embedding:
    """Maps observations `[seeds, ...]` to `size` features each. With `raw`, it only standardises them.

    A user's `stack.encoder` replaces the network, and determines `size`.
    """

    def __init__(self, stack: Stack, random: Stream, width: int, size: int, raw: bool = False) -> None:
        self.spaces, self.pixels = stack.spaces, stack.spaces.pixels
        self.downsamples = self.pixels and (raw or not stack.encoder)
        obs_shape = stack.spaces.obs_shape
        self.shape = (obs_shape[0], FRAME_SIZE, FRAME_SIZE) if self.downsamples else obs_shape
        input_size = math.prod(self.shape)
        # Where features are 0 or 1 already, standardising would amplify the rare ones.
        self.standardizer = (
            None if stack.task.binary_features else Standardizer(stack, input_size, self.pixels)
        )
        self.network: Convolutions | MLP | ModuleEncoder | None
        if raw:
            self.network, self.size = None, input_size
        elif stack.encoder:
            self.network = ModuleEncoder(stack, random)
            self.size = self.network.size
        elif self.pixels:
            self.network = Convolutions(
                random, self.shape, CONVOLUTION_LAYERS, stack.precision, "elu", padding=1, unit=1
            )
            self.size = self.network.size
        else:
            self.network, self.size = MLP(random, (input_size, width, size)), size

    def __call__(self, obs: Tensor) -> Tensor:
        if isinstance(self.network, MLP) and not self.standardizer:
            return self.network(obs, self.spaces.codebook)
        x = self.standardizer(self._flatten(obs)) if self.standardizer else self._flatten(obs)
        return self.network(x.unflatten(-1, self.shape)).float() if self.network else x

    def observe(self, obs: Tensor) -> None:
        if self.standardizer:
            self.standardizer.observe(self._flatten(obs))

    def _flatten(self, obs: Tensor) -> Tensor:
        if self.pixels:
            return (downsample_frames(obs, FRAME_SIZE) if self.downsamples else obs.float()).flatten(-3)
        return self.spaces.features(obs)


def downsample_frames(frames: Tensor, size: int) -> Tensor:
    """Average-pool `frames` to `size` x `size` pixels."""
    if frames.shape[-2:] == (2 * size, 2 * size):  # the same average, several times faster
        rows = frames[..., ::2, :].float() + frames[..., 1::2, :]
        return (rows[..., ::2] + rows[..., 1::2]) / 4
    # As two matrix products, which are far faster than pooling by an uneven factor.
    row_weights, column_weights = (
        F.adaptive_avg_pool1d(torch.eye(n, device=frames.device), size) for n in frames.shape[-2:]
    )
    return row_weights.T @ (frames.float() @ column_weights)
