"""Action distributions. Sampling takes its uniform noise as an argument, so seeds keep their own streams."""

import math

import torch
from torch import Tensor

from curiobench.envs.contract import Spaces
from curiobench.envs.streams import as_normal


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.movedim(-1, 1)  # reductions over a short last axis do not vectorise

    def sample(self, noise: Tensor) -> Tensor:
        if self.logits.shape[1] == 2:  # the same choice, in fewer operations
            first_logit, second_logit = self.logits.unbind(1)
            return ((first_logit - second_logit).sigmoid() < noise[..., 0]).long()
        cumulative = self.logits.softmax(1)[:, :-1].cumsum(1)
        return (cumulative < noise.movedim(-1, 1)).sum(1)

    def mode(self) -> Tensor:
        return self.logits.max(1).indices

    def log_prob_and_entropy(self, action: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits.log_softmax(1)
        return chosen(log_probs.movedim(1, -1), action), -(log_probs.exp() * log_probs).sum(1)


class Gaussian:
    """Independent normal actions. The environment clips them to [-1, 1]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean = mean
        self.log_std = log_std.view(len(mean), *[1] * (mean.dim() - 2), -1)

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.log_std.exp() * as_normal(noise)

    def mode(self) -> Tensor:
        return self.mean

    def log_prob_and_entropy(self, action: Tensor) -> tuple[Tensor, Tensor]:
        log_norm = self.log_std + 0.5 * math.log(math.tau)
        log_prob = (-0.5 * ((action - self.mean) / self.log_std.exp()).square() - log_norm).sum(-1)
        return log_prob, (log_norm + 0.5).sum(-1).expand_as(log_prob)


def chosen(values: Tensor, action: Tensor) -> Tensor:
    """Return `values[..., action]`, by a mask. Unlike `gather`'s, its gradient fuses and is deterministic on CUDA."""
    values = values.movedim(-1, 1)
    action_indices = torch.arange(values.shape[1], device=action.device).view(-1, *[1] * (action.dim() - 1))
    return (values * (action_indices == action[:, None])).sum(1)


def uniform_action(spaces: Spaces, noise: Tensor) -> Tensor:
    if spaces.continuous:
        return 2 * noise - 1
    return (noise[..., 0] * spaces.actions).long().clamp(max=spaces.actions - 1)


def action_vector(spaces: Spaces, action: Tensor) -> Tensor:
    """Return `action` as a vector, `[..., actions]`: one-hot, or clipped."""
    if spaces.continuous:
        return action.clamp(-1, 1)
    # `F.one_hot` would read the values of `action` on the host.
    return (action[..., None] == torch.arange(spaces.actions, device=action.device)).float()
