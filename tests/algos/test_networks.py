"""Networks and standardisation with a seed axis, against torch's single-seed operations."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from curiobench.algos.layers.flat_parameters import split_layers
from curiobench.algos.networks import MLP, Encoder, Standardizer
from curiobench.envs.contract import Spaces
from curiobench.envs.streams import Stream, derive_keys


@pytest.mark.parametrize("activation", ["relu", "tanh", "elu"])
def test_mlp_matches_torch_for_each_seed(random_stream, activation):
    mlp, inputs = MLP(random_stream, (3, 6, 5, 2), activation), random_stream.normal(7, 4, 3)
    mlp.weights = random_stream.normal(mlp.weights.shape[1]).requires_grad_()
    expected = []
    for seed, x in enumerate(inputs):
        for layer, (matrix, bias) in enumerate(split_layers(mlp.weights, mlp.shapes)):
            x = F.linear(getattr(F, activation)(x) if layer else x, matrix[seed], bias[seed, :, 0])
        expected.append(x)
    outputs = mlp(inputs), torch.stack(expected)
    assert_close(*outputs, rtol=1e-4, atol=1e-4)
    assert_close(*(torch.autograd.grad(x.sum(), mlp.weights) for x in outputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_pixel_layer_matches_dense_product(random_stream, dtype):
    mlp, noise = MLP(random_stream, (40, 3)), random_stream.normal(5, 2, 40)
    mlp.weights = random_stream.normal(mlp.weights.shape[1]).requires_grad_()
    pixels = (50 * (noise if dtype.is_signed else noise.abs()) * (noise.abs() > 1.5)).to(dtype)
    pixels[:, ::2] = 0  # blank frames come first, between and last
    ((matrix, bias),) = split_layers(mlp.weights, mlp.shapes)
    outputs = mlp(pixels), pixels / 255 @ matrix.reshape(-1, 1, 40, 3) + bias.mT[:, None]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(x.square().sum(), mlp.weights) for x in outputs))


def test_standardized_frames_ignore_static_background(stack, random_stream):
    sprites, features = (100 * (random_stream.uniform(9, 1, 36, 36) < 0.01)).byte(), []
    for background in (0, (150 * random_stream.uniform(1, 1, 36, 36)).byte()):
        frames = sprites + background
        stack.spaces = Spaces((1, 36, 36), actions=2, continuous=False)
        stack.env_groups[0].obs = frames[:, :2]
        encoder = Encoder(stack, Stream(derive_keys(stack.seeds, "weights", 1)[:, 0]), False, "small", True)
        encoder.observe(frames)
        features.append(encoder(frames))
    assert_close(*features, rtol=0, atol=1e-3)
    assert features[0].std(1).mean() > 0.1


def test_initial_weights_are_orthogonal(random_stream):
    mlp = MLP(random_stream, (3, 8, 2), last_gain=0.01)
    (first, bias), (last, _) = split_layers(mlp.weights, mlp.shapes)
    assert_close(first.mT @ first, 2 * torch.eye(3).expand(2, 3, 3))
    assert_close(1e4 * last @ last.mT, torch.eye(2).expand(2, 2, 2))
    assert not bias.any()


def test_standardizer_tracks_mean_and_variance(stack, random_stream):
    x = random_stream.normal(60, 3) * torch.tensor([0.01, 1, 50]) + torch.tensor([[[0.1]], [[-0.2]]])
    standardizer = Standardizer(stack, 3)
    assert_close(standardizer(x / 100), x / 100)
    for chunk in x.split([1, 9, 20, 30], 1):
        standardizer.observe(chunk[:, None])
    expected = (x - x.mean(1, keepdim=True)) / x.std(1, correction=0, keepdim=True)
    assert_close(standardizer(x), expected, rtol=1e-3, atol=1e-3)
    assert standardizer(x + 1e6).max() == 10


@pytest.mark.parametrize("mean", [1.0, 1e2, 1e4])
def test_standardizer_variance_is_accurate_for_large_mean(stack, random_stream, mean):
    x, standardizer = mean + 1e-4 * mean * random_stream.normal(64, 3), Standardizer(stack, 3)
    for chunk in x.split(16, 1):
        standardizer.observe(chunk)
    assert_close(standardizer.variance.double(), x.double().var(1, correction=0), rtol=1e-2, atol=0)


def test_standardizer_handles_constant_feature(stack):
    standardizer, x = Standardizer(stack, 3), torch.full((2, 7, 3), 0.3)
    standardizer.observe(x)
    assert standardizer(x).abs().max() < 0.01
