"""Runs an encoder written as an ordinary single-seed `nn.Module`, with one set of weights for each seed."""

import warnings
from typing import cast

import torch
from torch import Tensor, nn

from curiobench.algos.adapters.single_seed import draw_torch_seeds, seed_torch_rng
from curiobench.algos.stack import Stack
from curiobench.envs.state_exclusion import ExcludedFromState
from curiobench.envs.streams import Stream


class ModuleTemplate(ExcludedFromState):
    """Holds the module for `functional_call`, which replaces all its tensors."""

    def __init__(self, module: nn.Module) -> None:
        # In training mode, dropout would make acting and learning differ, and batch norm would mix samples.
        self.module = module.eval()
        self.shapes = {name: x.shape for name, x in module.named_parameters() if x.requires_grad}


class ModuleEncoder:
    """Maps `[seeds, ..., *obs_shape]` to `size` features each."""

    def __init__(self, stack: Stack, random: Stream) -> None:
        assert stack.encoder is not None
        modules = []
        for seed in draw_torch_seeds(random):
            with seed_torch_rng(seed, stack.device):
                modules.append(stack.encoder(stack.spaces).to(stack.device).eval())
                self.obs_shape = stack.spaces.obs_shape
                features = modules[-1](
                    torch.zeros(2, *self.obs_shape, device=stack.device)
                )  # sizes lazy layers
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != 2:
            raise ValueError(
                f"an Encoder must turn a batch {[2, *self.obs_shape]} into a tensor [2, features]"
            )
        self.size, self.template = features.shape[1], ModuleTemplate(modules[0])
        seed_tensors = [dict([*module.named_parameters(), *module.named_buffers()]) for module in modules]
        stacked = {
            name: torch.stack([tensors[name] for tensors in seed_tensors]).detach()
            for name in seed_tensors[0]
        }
        trained = [stacked.pop(name).reshape(len(modules), -1) for name in self.template.shapes]
        # One flat tensor, as the optimisers expect. The last column keeps it from being empty.
        self.weights = torch.cat([*trained, features.new_zeros(len(modules), 1)], 1).requires_grad_()
        self.fixed = stacked
        # Under vmap a convolution becomes a grouped one, which is slower on frames than a loop over seeds.
        self.uses_vmap = not stack.spaces.pixels and self._try_vmap(stack)

    def __call__(self, obs: Tensor) -> Tensor:
        batches = obs.reshape(len(obs), -1, *self.obs_shape)
        if self.uses_vmap and len(obs) > 1:
            features = torch.func.vmap(self._encode_seed)(self.weights, self.fixed, batches)
        else:
            features = torch.stack(
                [
                    self._encode_seed(
                        weights, {name: x[index] for name, x in self.fixed.items()}, batches[index]
                    )
                    for index, weights in enumerate(self.weights)
                ]
            )
        return features.reshape(*obs.shape[: -len(self.obs_shape)], self.size)

    def _encode_seed(self, weights: Tensor, fixed: dict[str, Tensor], batch: Tensor) -> Tensor:
        shapes = self.template.shapes
        parts = weights[:-1].split([shape.numel() for shape in shapes.values()])
        tensors = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return cast(Tensor, torch.func.functional_call(self.template.module, tensors | fixed, (batch,)))

    def _try_vmap(self, stack: Stack) -> bool:
        """Return whether vmap has a batching rule for every operator of the module."""
        batches = torch.zeros(len(self.weights), 2, *self.obs_shape, device=stack.device)
        fixed = {name: tensor.clone() for name, tensor in self.fixed.items()}  # the module may change them
        try:
            with warnings.catch_warnings(action="error", category=UserWarning):
                torch.func.vmap(self._encode_seed)(self.weights, fixed, batches)
        except (RuntimeError, UserWarning):
            return False
        return True
