"""Layers with a seed axis. Inputs are `[seeds, ..., features]`, and seeds never affect each other."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from curiobench.algos.adapters.module_encoder import ModuleEncoder
from curiobench.algos.layers.convolutions import CONVOLUTIONS, Convolutions
from curiobench.algos.layers.flat_parameters import ACTIVATIONS, initialize_weights, split_layers
from curiobench.algos.layers.kernels import apply_input_layer, apply_linear
from curiobench.algos.settings import Activation, FrameEncoder
from curiobench.algos.stack import Stack
from curiobench.envs.codebook import Codebook
from curiobench.envs.streams import Stream


def dense(
    weights: Tensor,
    shapes: Sequence[tuple[int, int]],
    activation: Activation,
    inputs: Tensor,
    codebook: Codebook | None = None,
    hidden: bool = False,
) -> Tensor:
    """Apply a multi-layer perceptron with flat `weights`. Integer `inputs` are codes of `codebook`, or else pixels.

    With `hidden`, the activation follows the last layer too.
    """
    first_layer, *other_layers = split_layers(weights, shapes)
    # `x` is `[seeds, features, samples]`: with samples last, narrow layers and softmaxes vectorise over them.
    x = apply_input_layer(*first_layer, inputs.flatten(1, -2), codebook)
    for matrix, bias in other_layers:
        x = apply_linear(matrix, bias, ACTIVATIONS[activation](x))
    x = ACTIVATIONS[activation](x) if hidden else x
    return x.mT if inputs.dim() == 3 else x.view(len(x), -1, *inputs.shape[1:-1]).movedim(1, -1)


def concatenate_features(*parts: Tensor) -> Tensor:
    """Concatenate `parts` along the last axis, preserving the samples-last memory layout of `dense`."""
    return torch.cat([part.movedim(-1, 1) for part in parts], 1).movedim(1, -1)


def layer_shapes(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the `(outputs, inputs)` of each layer between consecutive `sizes`."""
    return [(outputs, inputs) for inputs, outputs in pairwise(sizes)]


class MLP:
    """A multi-layer perceptron with layers of `sizes`, initialised orthogonally, the last with `last_gain`."""

    def __init__(
        self,
        random: Stream,
        sizes: Sequence[int],
        activation: Activation = "relu",
        last_gain: float = 1.0,
        hidden: bool = False,
    ) -> None:
        self.shapes = layer_shapes(sizes)
        self.activation, self.hidden = activation, hidden
        self.weights = initialize_weights(random, self.shapes, last_gain)

    def __call__(self, inputs: Tensor, codebook: Codebook | None = None) -> Tensor:
        weights = self.weights.to(inputs.dtype) if inputs.is_floating_point() else self.weights
        return dense(weights, self.shapes, self.activation, inputs, codebook, self.hidden)


class ValueMLP(MLP):
    """A value network plus a scalar offset, `level`, which is fitted directly to the mean value.

    A network that has to represent the mean too exaggerates it on unfamiliar states. The agent then avoids those
    states where rewards are negative, and seeks them where rewards are positive.
    """

    def __init__(self, random: Stream, sizes: Sequence[int], activation: Activation, centered: bool) -> None:
        # Near zero at first, or the earliest advantages would be those of a random value function.
        super().__init__(random, sizes, activation, last_gain=0.01)
        self.centered = centered
        self.level = self.weights.new_zeros(len(self.weights))

    def __call__(self, inputs: Tensor, codebook: Codebook | None = None) -> Tensor:
        return super().__call__(inputs, codebook) + self.level.view(-1, *[1] * (inputs.dim() - 1))

    def recenter(self, errors: Tensor, limit: float = math.inf) -> Tensor:
        """Add the mean of `errors`, target minus value, to `level`. Returns the remainder, for the network to learn.

        A loss that clips errors must pass its `limit`, or `level` and the network would have different optima.
        """
        if not self.centered:
            return errors
        shift = errors.detach().clamp(-limit, limit).mean(tuple(range(1, errors.dim())), keepdim=True)
        self.level.add_(shift.flatten())
        return errors - shift


class Standardizer:
    """Standardises features by their running mean and variance, which start at 0 and 1, and clips them at 10.

    With `shared_variance`, all features have one variance, so that nearly constant pixels are not amplified.
    """

    def __init__(self, stack: Stack, size: int, shared_variance: bool = False) -> None:
        self.size, self.shared_variance = size, shared_variance
        self.count = torch.zeros(len(stack.seeds), 1, device=stack.device)
        self.mean = self.count.repeat(1, size)
        self.variance = self.mean + 1
        self.scale = self.mean + 1

    def __call__(self, x: Tensor) -> Tensor:
        shape = (-1, *[1] * (x.dim() - 2), self.size)
        return ((x - self.mean.view(shape)) * self.scale.view(shape)).clamp(-10, 10)

    @torch.no_grad()
    def observe(self, x: Tensor) -> None:
        """Update the running statistics with `x`, `[seeds, ..., size]`."""
        deviation = x.flatten(1, -2) - self.mean[:, None]
        batch_weight = deviation.shape[1] / self.count.add_(deviation.shape[1])
        offset = deviation.mean(1)
        self.mean.addcmul_(batch_weight, offset)
        # Two passes, since a difference of squares loses the variance of a feature whose mean is far from 0.
        batch_variance = deviation.sub_(offset[:, None]).square_().mean(1)
        self.variance.lerp_(batch_variance + (1 - batch_weight) * offset.square(), batch_weight)
        variance = self.variance.mean(1, keepdim=True) if self.shared_variance else self.variance
        self.scale.copy_((variance + 1e-8).rsqrt())


class Encoder:
    """Maps observations to `size` features. Vectors, and frames with `kind` flat, are only flattened and standardised.

    A user's `stack.encoder` replaces `kind`. `shared` gives the widths of fully connected layers that follow.
    """

    def __init__(
        self,
        stack: Stack,
        random: Stream,
        standardize: bool,
        kind: FrameEncoder = "nature",
        standardize_frames: bool = False,
        shared: Sequence[int] = (),
        activation: Activation = "relu",
    ) -> None:
        self.spaces = spaces = stack.spaces
        self.pixels, self.size = spaces.pixels, math.prod(spaces.obs_shape)
        standardize = standardize_frames if self.pixels else standardize
        self.standardizer = (
            Standardizer(stack, self.size, shared_variance=self.pixels) if standardize else None
        )
        self.convolutions = self.linear = None
        if self.pixels:  # otherwise the first rollout's pixels would all be clipped
            self.observe(stack.env_groups[0].obs)
        self.own = ModuleEncoder(stack, random) if stack.encoder else None
        if self.own:
            self.size = self.own.size
        elif self.pixels and (layer_specs := CONVOLUTIONS[kind]):
            unit = 1 if standardize else 255
            self.convolutions = Convolutions(
                random, spaces.obs_shape, layer_specs, stack.precision, unit=unit
            )
            self.size = self.convolutions.size
            if kind == "nature":
                self.linear, self.size = MLP(random, (self.size, 512), last_gain=math.sqrt(2)), 512
        self.shared = (
            MLP(random, (self.size, *shared), activation, math.sqrt(2), hidden=True) if shared else None
        )
        self.size = shared[-1] if shared else self.size

    def __call__(self, obs: Tensor) -> Tensor:
        if not self.shared:
            return self._encode(obs)
        codebook = None if self.standardizer or self.own else self.spaces.codebook
        return self.shared(obs if codebook else self._encode(obs), codebook)

    def _encode(self, obs: Tensor) -> Tensor:
        x = self.standardizer(self._flatten(obs)) if self.standardizer else self._flatten(obs)
        if self.own:
            return self.own((x if x.is_floating_point() else x / 255).unflatten(-1, self.spaces.obs_shape))
        if not self.convolutions:
            return x
        features = self.convolutions(x.view(obs.shape))
        return self.linear(features).float().relu() if self.linear else features.float()

    def observe(self, obs: Tensor) -> None:
        """Update the input statistics. Call it after learning, so that acting and learning use the same ones."""
        if self.standardizer:
            self.standardizer.observe(self._flatten(obs))

    def _flatten(self, obs: Tensor) -> Tensor:
        return obs.flatten(-3) if self.pixels else self.spaces.features(obs)
