"""Optimisers that clip each seed's gradient separately. Each trains the tensors in `model` that require a gradient.

Torch's optimisers would break a compiled graph, and its clipping would couple the seeds. These work in place, since
for large networks allocation costs more than the arithmetic.
"""

from typing import cast

import torch
from torch import Tensor

from curiobench.algos.layers.kernels import compute_row_norms, compute_sqrt
from curiobench.algos.returns import per_seed
from curiobench.algos.state import list_parameters
from curiobench.envs.tracing import materialized

BETA1, BETA2 = 0.9, 0.999
RMSPROP_DECAY = 0.99


class Adam:
    """Kingma and Ba 2015."""

    def __init__(
        self, model: object, max_grad_norm: Tensor | float | None = None, epsilon: float = 1e-8
    ) -> None:
        self.weights = list_parameters(model)
        self.max_grad_norm, self.epsilon = max_grad_norm, epsilon
        self.means = [torch.zeros_like(weights) for weights in self.weights]
        self.squares = [torch.zeros_like(weights) for weights in self.weights]
        self.count = torch.zeros((), device=self.weights[0].device)

    def step(self, loss: Tensor, learning_rate: Tensor | float) -> None:
        """Take one gradient step on `loss`, `[seeds]`."""
        gradients = _compute_gradients(loss, self.weights, self.max_grad_norm)
        with torch.no_grad():
            for gradient, mean, square in zip(gradients, self.means, self.squares, strict=True):
                mean.lerp_(gradient, 1 - BETA1)
                square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)

            self.count.add_(1)
            correction = (1 - BETA2**self.count).sqrt()
            step_size = materialized(-learning_rate * correction / (1 - BETA1**self.count))
            epsilon = materialized(self.epsilon * correction)
            for weights, scratch, mean, square in zip(
                self.weights, gradients, self.means, self.squares, strict=True
            ):
                scale = compute_sqrt(square, scratch.contiguous()).add_(epsilon)
                direction = torch.div(mean, scale, out=scale)
                weights.addcmul_(direction, cast(Tensor, per_seed(step_size, weights)))


class RMSprop:
    """Tieleman and Hinton 2012, with no momentum."""

    def __init__(
        self, model: object, max_grad_norm: Tensor | float | None = None, epsilon: float = 1e-8
    ) -> None:
        self.weights = list_parameters(model)
        self.max_grad_norm, self.epsilon = max_grad_norm, epsilon
        self.squares = [torch.zeros_like(weights) for weights in self.weights]

    def step(self, loss: Tensor, learning_rate: Tensor | float) -> None:
        gradients = _compute_gradients(loss, self.weights, self.max_grad_norm)
        with torch.no_grad():
            for weights, gradient, square in zip(self.weights, gradients, self.squares, strict=True):
                square.mul_(RMSPROP_DECAY).addcmul_(gradient, gradient, value=1 - RMSPROP_DECAY)
                direction = gradient.div_(compute_sqrt(square).add_(self.epsilon))
                weights.sub_(direction.mul_(per_seed(learning_rate, weights)))


OPTIMIZERS: dict[str, type[Adam | RMSprop]] = {"adam": Adam, "rmsprop": RMSprop}


def _compute_gradients(
    loss: Tensor, weights: list[Tensor], max_norm: Tensor | float | None
) -> tuple[Tensor, ...]:
    """Differentiate `loss` with respect to `weights`, and clip each seed's gradient to the norm `max_norm`."""
    gradients = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
    if max_norm is not None:
        with torch.no_grad():
            norms = torch.stack([compute_row_norms(gradient) for gradient in gradients])
            clip_factor = materialized((max_norm / (norms.norm(dim=0) + 1e-6)).clamp(max=1)[:, None])
            for gradient in gradients:
                gradient.mul_(clip_factor)
    return gradients
