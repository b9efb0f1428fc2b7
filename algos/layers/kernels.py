"""Operations whose fastest form depends on the device, or on whether the code is compiled.

The forms of each function are equal up to rounding, so that networks and optimisers need not know the mode.
"""

from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.algos.layers import embedding_bag_linear
from curiobench.envs.codebook import Codebook
from curiobench.envs.tracing import is_compiling, materialized

NARROW_INPUT_SIZE, NARROW_OUTPUT_SIZE = 6, 4  # up to either size, a layer is bound by memory bandwidth
SMALL_BATCH_SIZE = 16  # below it, MKL is up to four times faster with samples as rows than as columns
WIDE_INPUT_SIZE = 200  # from this size on, reading inputs in place is faster than transposing them
NORM_BLOCK_SIZE = 256


def apply_linear(matrix: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """Return `matrix @ x + bias`, for `x` of shape `[seeds, features, samples]`."""
    is_small_batch = x.is_cpu and x.shape[2] < SMALL_BATCH_SIZE
    if not is_compiling():
        if is_small_batch:
            return torch.baddbmm(bias.mT, x.mT, matrix.mT).mT
        return torch.baddbmm(bias, matrix, x)
    # As elementwise operations, the bias and a narrow product fuse with their neighbours.
    if matrix.shape[1] <= NARROW_OUTPUT_SIZE or matrix.shape[2] <= NARROW_INPUT_SIZE:
        return bias + (matrix[..., None] * x[:, None]).sum(2)
    return bias + ((x.mT @ matrix.mT).mT if is_small_batch else matrix @ x)


def apply_input_layer(matrix: Tensor, bias: Tensor, inputs: Tensor, codebook: Codebook | None) -> Tensor:
    """Apply a linear layer to `inputs`, `[seeds, samples, size]`, giving `[seeds, outputs, samples]`.

    Integer inputs are the codes of `codebook` or, without one, pixels.
    """
    if not inputs.is_floating_point():
        if not codebook:
            return _apply_linear_to_pixels(matrix, bias, inputs)
        if embedding_bag_linear.should_use_embedding_bag(inputs):
            return bias + embedding_bag_linear.multiply_codes(matrix, inputs, codebook)
        inputs = codebook(inputs)
    transposed = materialized(inputs.mT) if inputs.shape[2] < WIDE_INPUT_SIZE else inputs.mT
    return apply_linear(matrix, bias, transposed)


def _apply_linear_to_pixels(matrix: Tensor, bias: Tensor, pixels: Tensor) -> Tensor:
    """Apply a linear layer to `pixels / 255`, reading `matrix` as one row for each pixel."""
    _, sample_count, pixel_count = pixels.shape
    tables = matrix.view(len(matrix), pixel_count, -1)
    if pixels.dtype == torch.uint8 or not pixels.is_cpu or is_compiling():
        return bias + (pixels.float() @ tables).mT / 255
    # A difference of frames is sparse, so only the rows of its nonzero pixels are summed.
    sums = []
    for table, frames in zip(tables, pixels, strict=True):
        nonzero = torch.from_numpy(np.flatnonzero(frames.numpy() != 0))
        offsets = torch.searchsorted(nonzero, pixel_count * torch.arange(sample_count))
        values = frames.flatten()[nonzero] / 255
        sums.append(
            F.embedding_bag(nonzero % pixel_count, table, offsets, mode="sum", per_sample_weights=values)
        )
    return bias + torch.stack(sums).mT


def compute_sqrt(x: Tensor, scratch: Tensor | None = None) -> Tensor:
    """Return the square root of `x`, which may overwrite `scratch`. MKL's `sqrt` is ten times slower on zeros."""
    if is_compiling():
        return x.sqrt()
    return torch.rsqrt(x, out=scratch).reciprocal_()


def compute_row_norms(x: Tensor) -> Tensor:
    """Return the Euclidean norm of each row of `x`, `[seeds, size]`."""
    if not is_compiling():
        return cast(Tensor, torch.linalg.vector_norm(x, dim=1))
    # In blocks, since Inductor's cascaded summation of long rows is several times slower.
    squares, block_count = x.square(), x.shape[1] // NORM_BLOCK_SIZE
    blocked_size = block_count * NORM_BLOCK_SIZE
    blocks = squares[:, :blocked_size].reshape(len(squares), block_count, NORM_BLOCK_SIZE)
    return (blocks.sum(2).sum(1) + squares[:, blocked_size:].sum(1)).sqrt()
