"""Runs a single-seed `nn.Module` bonus on the seed axis, with `torch.func.vmap` over its stacked tensors."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curiobench.algos.adapters.module_bonus import parse_bonus_output
from curiobench.algos.optimizer import Adam
from curiobench.algos.stack import Metrics, detached
from curiobench.envs.state_exclusion import ExcludedFromState


class _MethodCaller(nn.Module, ExcludedFromState):
    """Holds a bonus for `functional_call`, which replaces all its tensors, and which calls only `forward`."""

    def __init__(self, bonus: nn.Module) -> None:
        super().__init__()
        self.bonus = bonus

    def forward(self, method_name: str, *inputs: Tensor) -> Any:
        return getattr(self.bonus, method_name)(*inputs)


class VmappedBonus:
    """All seeds' `modules` as one bonus. They must differ only in parameters and buffers, which are copied."""

    def __init__(self, modules: Sequence[nn.Module], learning_rate: float) -> None:
        callers = [_MethodCaller(module) for module in modules]
        parameters, buffers = torch.func.stack_module_state(list(callers))
        self.caller, self.tensors = copy.deepcopy(callers[0]), parameters | buffers
        self.learning_rate = learning_rate
        self.optimizer = Adam(parameters) if any(x.requires_grad for x in parameters.values()) else None
        if hasattr(modules[0], "remember"):  # the reward provider looks for this attribute
            self.remember = self._forward_remember

    def __call__(
        self, obs: Tensor, action: Tensor, next_obs: Tensor, *first: Tensor
    ) -> tuple[Tensor, Metrics]:
        def compute_seed_bonus(
            tensors: dict[str, Tensor], *inputs: Tensor
        ) -> tuple[Tensor, list[Tensor], Metrics]:
            output = self._call_method("__call__", tensors, inputs)
            return parse_bonus_output(output, inputs[3].shape if first else inputs[0].shape[:1], obs.device)

        bonus, losses, metrics = torch.func.vmap(compute_seed_bonus)(
            self.tensors, obs, action, next_obs, *first
        )
        for loss in losses if self.optimizer else ():
            assert self.optimizer
            self.optimizer.step(loss, self.learning_rate)
            metrics["bonus_loss"] = loss
        return bonus, detached(**metrics)

    def _forward_remember(self, next_obs: Tensor) -> None:
        def remember_seed(tensors: dict[str, Tensor], seed_next_obs: Tensor) -> Tensor:
            self._call_method("remember", tensors, [seed_next_obs])
            return seed_next_obs  # vmap needs a result

        torch.func.vmap(remember_seed)(self.tensors, next_obs)

    def _call_method(self, name: str, tensors: dict[str, Tensor], inputs: Sequence[Tensor]) -> Any:
        """Call the module's method `name` with one seed's `tensors`, and keep any buffer that it assigns."""
        updated_tensors = dict(tensors)
        output = torch.func.functional_call(self.caller, updated_tensors, (name, *inputs))
        for path, tensor in tensors.items():
            if (updated := updated_tensors[path]) is not tensor:
                if (updated.shape, updated.dtype) != (tensor.shape, tensor.dtype):
                    raise RuntimeError(f"it changes the shape or the dtype of {path}")
                tensor.copy_(updated.detach())
        return output
