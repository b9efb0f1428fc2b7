"""Chooses how to run an `nn.Module` bonus: on the seed axis if a trial call succeeds, or else seed by seed."""

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import nn

from curiobench.algos import state
from curiobench.algos.adapters.module_bonus import ModuleBonus, select_seed_settings
from curiobench.algos.adapters.vmapped_bonus import VmappedBonus
from curiobench.algos.protocols import Config
from curiobench.algos.runtime.closure_state import ClosureState
from curiobench.algos.runtime.closure_tracing import format_path
from curiobench.algos.stack import Stack
from curiobench.envs.tasks.global_rng import preserve_global_rng

ModuleFactory = Callable[..., nn.Module]
FactoryReloader = Callable[[], contextlib.AbstractContextManager[ModuleFactory]]


def make_module_bonus(
    make_module: ModuleFactory,
    reload_factory: FactoryReloader,
    config: Config,
    stack: Stack,
    *,
    episodic: bool,
    coded: bool,
) -> ModuleBonus | VmappedBonus:
    """Build each seed's module, and return the adapter that runs them.

    `reload_factory` yields `make_module` from a separate import, whose globals the trial call may change.
    """
    sequential = ModuleBonus(make_module, config, stack)
    sequential.vmap_failure = _find_seed_difference(sequential) or _try_vmap(
        reload_factory, config, stack, episodic, coded
    )
    if sequential.vmap_failure:
        return sequential
    return VmappedBonus(sequential.modules, sequential.learning_rates[0])


def _find_seed_difference(bonus: ModuleBonus) -> str:
    """Describe what the modules hold besides parameters and buffers that one copy cannot represent, or return ""."""
    module_states = [ClosureState(module) for module in bonus.modules]
    if source := module_states[0].external_source:
        return f"it uses {format_path(source)}"
    if len({module_state.digest for module_state in module_states}) > 1 or len(set(bonus.learning_rates)) > 1:
        return "its Python values differ between seeds"
    registered_ids = set(map(id, state.tensors(bonus.modules[0]).values()))
    for path, tensor in module_states[0].tensors.items():
        if id(tensor) not in registered_ids:
            return f"the tensor {format_path(path)} is neither a parameter nor a buffer"
    return ""


def _try_vmap(
    reload_factory: FactoryReloader, config: Config, stack: Stack, episodic: bool, coded: bool
) -> str:
    """Call a temporary module under vmap, on the first observations. Returns why that fails, or ""."""
    spaces = stack.spaces
    obs = torch.cat([envs.obs for envs in stack.env_groups], 1)[:1, None].repeat_interleave(2, 1)
    obs = obs if coded else spaces.features(obs)
    action = torch.zeros(*obs.shape[:3], spaces.actions, device=stack.device)
    action = action if spaces.continuous else action[..., 0].long()
    try:
        with preserve_global_rng(), reload_factory() as make_module, warnings.catch_warnings(action="ignore"):
            module = make_module(select_seed_settings(config, 0), spaces).to(stack.device)
            # An operator without a batching rule warns, and is then slower than a loop over seeds.
            warnings.filterwarnings("error", "There is a performance drop")
            trial = VmappedBonus([module], learning_rate=0.0)
            trial_state = ClosureState(trial)
            if episodic:
                trial(obs, action, obs, torch.ones(obs.shape[:3], dtype=torch.bool, device=stack.device))
            else:
                getattr(trial, "remember", len)(obs)
                trial(obs.flatten(1, 2), action.flatten(1, 2), obs.flatten(1, 2))
            path = trial_state.find_change()
    except Exception as error:  # the call seed by seed repeats a real error, with its traceback
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        return f"vmap fails on it ({cause})"
    return f"it changes {format_path(path)}, which is not a buffer" if path else ""
