"""Convolutional layers with a seed axis."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.layers.flat_parameters import ACTIVATIONS, initialize_weights, split_layers
from curiobench.algos.settings import Activation
from curiobench.envs.streams import Stream

CONVOLUTIONS = {  # filters, kernel and stride of each layer
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),  # Mnih et al. 2015
    "small": ((8, 3, 2), (16, 3, 2)),
    "flat": (),
}


class Convolutions:
    """Maps frames `[seeds, ..., channels, height, width]` to flat features, in the given precision.

    A pixel of value `unit` counts as 1.
    """

    def __init__(
        self,
        random: Stream,
        obs_shape: Sequence[int],
        layer_specs: Sequence[tuple[int, int, int]],
        precision: torch.dtype,
        activation: Activation = "relu",
        padding: int = 0,
        unit: float = 255,
    ) -> None:
        self.unit = unit
        self.layer_specs, self.precision = layer_specs, precision
        self.activation, self.padding = activation, padding
        channels, *frame_size = obs_shape
        self.shapes = []
        for filters, kernel, stride in layer_specs:
            self.shapes.append((filters, kernel * kernel * channels))
            channels = filters
            frame_size = [(side + 2 * padding - kernel) // stride + 1 for side in frame_size]
        self.size = channels * math.prod(frame_size)
        self.weights = initialize_weights(random, self.shapes, math.sqrt(2))

    def __call__(self, frames: Tensor) -> Tensor:
        layers = split_layers(self.weights, self.shapes)
        layers[0] = (layers[0][0] / self.unit, layers[0][1])  # cheaper than scaling every pixel
        features = []
        for seed, images in enumerate(frames.flatten(1, -4).unbind()):
            x = images.to(self.precision)  # converting and then reordering is faster than both at once
            x = x.contiguous(memory_format=torch.channels_last)
            for (matrix, bias), (filters, kernel, stride) in zip(layers, self.layer_specs, strict=True):
                weight = matrix[seed].view(filters, kernel, kernel, -1).permute(0, 3, 1, 2)  # channels last
                x = F.conv2d(x, weight.to(x.dtype), bias[seed, :, 0].to(x.dtype), stride, self.padding)
                x = ACTIVATIONS[self.activation](x)
            features.append(x.permute(0, 2, 3, 1))
        return torch.stack(features).view(*frames.shape[:-3], self.size)
