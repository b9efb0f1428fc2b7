"""A network's weights as one flat `[seeds, weights]` tensor, and its layers as views of that."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.envs.streams import Stream

ACTIVATIONS = {"relu": torch.relu_, "tanh": torch.tanh_, "elu": F.elu_}


def initialize_weights(random: Stream, shapes: Sequence[tuple[int, int]], last_gain: float) -> Tensor:
    """Return orthogonal matrices of `shapes`, each followed by a zero bias, as one `[seeds, weights]` tensor.

    With one tensor for each network, an optimiser step is a few operations for any number of layers.
    """
    parts = []
    for layer, (rows, columns) in enumerate(shapes, 1):
        normal = random.normal(max(rows, columns), min(rows, columns))
        q, r = torch.linalg.qr(normal.cpu())  # CUDA takes a batch of small matrices one at a time
        matrix = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).to(normal.device)
        gain = last_gain if layer == len(shapes) else math.sqrt(2)
        parts += [
            gain * (matrix if rows >= columns else matrix.mT).flatten(1),
            matrix.new_zeros(len(q), rows),
        ]
    return torch.cat(parts, 1).requires_grad_()


def split_layers(weights: Tensor, shapes: Sequence[tuple[int, int]]) -> list[tuple[Tensor, Tensor]]:
    """Return each layer's matrix and bias, as views of the flat `weights`."""
    parts = weights.split_with_sizes([size for rows, columns in shapes for size in (rows * columns, rows)], 1)
    return [
        (parts[2 * layer].view(-1, rows, columns), parts[2 * layer + 1].view(-1, rows, 1))
        for layer, (rows, columns) in enumerate(shapes)
    ]
