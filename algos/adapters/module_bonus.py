"""Runs a bonus written as an ordinary single-seed `nn.Module`: one copy for each seed, one after another."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from curiobench.algos.adapters.single_seed import draw_torch_seeds, seed_torch_rng
from curiobench.algos.optimizer import Adam
from curiobench.algos.protocols import Config
from curiobench.algos.stack import Metrics, Stack, detached
from curiobench.algos.state import list_parameters
from curiobench.envs.tracing import UntraceableError, is_tracing


class ModuleBonus:
    """`module(obs, action, next_obs)`, with `first` too if it is episodic, returns the bonuses.

    It may add a loss for Adam to minimise, a dict of metrics, or both.
    """

    untraced_attributes = ("modules", "optimizers")

    def __init__(self, make_module: Callable[..., nn.Module], config: Config, stack: Stack) -> None:
        self.random = stack.random("bonus")
        configs = [select_seed_settings(config, index) for index in range(len(stack.seeds))]
        self.learning_rates = [getattr(seed_config, "learning_rate", 1e-3) for seed_config in configs]
        self.modules = []
        for seed, seed_config in zip(draw_torch_seeds(stack.random("bonus weights")), configs, strict=True):
            with seed_torch_rng(seed, stack.device):
                self.modules.append(make_module(seed_config, stack.spaces).to(stack.device))
        self.optimizers = [Adam(module) if list_parameters(module) else None for module in self.modules]
        self.vmap_failure = ""  # why the modules cannot run on the seed axis, for the user
        # The reward provider passes rollouts only to a bonus that has this attribute.
        if hasattr(self.modules[0], "remember"):
            self.remember = self._forward_remember

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, *first: Tensor
    ) -> tuple[Tensor, Metrics]:
        shape = first[0].shape[1:] if first else obs.shape[1:2]
        bonuses, seed_metrics = [], []
        for seed_index, seed in enumerate(self._draw_seeds()):
            with seed_torch_rng(seed, obs.device):
                output = self.modules[seed_index](*(x[seed_index] for x in (obs, action, next_obs, *first)))
            bonus, losses, metrics = parse_bonus_output(output, shape, obs.device)
            for loss in losses:
                if optimizer := self.optimizers[seed_index]:
                    optimizer.step(loss, self.learning_rates[seed_index])
                    metrics["bonus_loss"] = loss
            bonuses.append(bonus)
            seed_metrics.append(metrics)
        nan = bonuses[0].new_full((), math.nan)
        names = dict.fromkeys(name for metrics in seed_metrics for name in metrics)
        return torch.stack(bonuses), detached(
            **{name: torch.stack([metrics.get(name, nan) for metrics in seed_metrics]) for name in names}
        )

    def _forward_remember(self, next_obs: Tensor) -> None:
        for module, seed, seed_next_obs in zip(self.modules, self._draw_seeds(), next_obs, strict=True):
            with seed_torch_rng(seed, seed_next_obs.device):
                cast(Any, module).remember(seed_next_obs)

    def _draw_seeds(self) -> list[int]:
        if is_tracing():
            raise UntraceableError(f"the bonus is called once for each seed, since {self.vmap_failure}")
        return draw_torch_seeds(self.random)


def parse_bonus_output(
    output: Any, shape: torch.Size, device: torch.device
) -> tuple[Tensor, list[Tensor], Metrics]:
    """Split one seed's `output` into its bonus, which must have `shape`, and the means of its losses and metrics."""
    bonus, *extras = output if isinstance(output, tuple) else (output,)
    if not isinstance(bonus, Tensor) or bonus.shape != shape:
        raise ValueError(f"a bonus must be a tensor of shape {list(shape)}: one number for each transition")
    losses = [extra.mean() for extra in extras if extra is not None and not isinstance(extra, Mapping)]
    metrics = {
        name: torch.as_tensor(value, device=device).float().mean()
        for extra in extras
        if isinstance(extra, Mapping)
        for name, value in extra.items()
    }
    return bonus.detach().to(device, torch.float32), losses, metrics


def select_seed_settings(config: Config, seed_index: int) -> Config:
    """Copy `config`, with each `PerSeed` tensor replaced by its float at `seed_index`."""
    seed_config = copy.copy(config)
    for field in dataclasses.fields(config):
        if isinstance(value := getattr(config, field.name), Tensor):
            object.__setattr__(seed_config, field.name, float(value[seed_index]))  # it may be frozen
    return seed_config
