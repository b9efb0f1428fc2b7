"""Loads a trained policy as a callable, for use outside curiobench."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import optree
import torch

from curiobench.algos.memory import get_memory
from curiobench.bench.experiment.task_lookup import canonicalize_task_name
from curiobench.bench.input_errors import InputError
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.evaluation import copy_for_evaluation
from curiobench.bench.training.policies import (
    describe_code_changes,
    format_arm_name,
    list_finished_entries,
    load_training_spec,
    restore_agent,
    switch_to_envpool,
)
from curiobench.envs.codebook import Codebook
from curiobench.envs.streams import Stream, derive_keys
from curiobench.reports.data.labels import format_seeds


class LoadedPolicy:
    """Maps one raw observation of its task to an action for the task's `step`, selected as in evaluation."""

    def __init__(self, agent: Agent) -> None:
        stack = agent.stack
        self.task, self.spaces = stack.task, stack.spaces
        self.policy = copy_for_evaluation(agent.policy, agent.take_snapshot(), agent.is_single_seed)
        self.adapter = getattr(stack.env_groups[0].simulator, "adapter", None)  # DeepSea needs none
        self.noise = Stream(derive_keys(stack.seeds, "loaded policy", 1)[:, 0])
        self.memory = get_memory(self.policy)
        self.reset()

    @property
    def envpool_options(self) -> dict[str, object]:
        """The `envpool.make` arguments that produce the observations that this policy expects."""
        return self.task.envpool_options

    def reset(self) -> None:
        """Clear the recurrent state. Call this at the start of each episode."""
        self.state = self.memory.blank(1) if self.memory else torch.empty(0)

    @torch.no_grad()
    def __call__(self, obs: Any) -> Any:
        policy_input = self._preprocess_observation(obs)
        if self.memory:
            policy_input = self.state = self.memory.step(policy_input, self.state)
        action = self.policy(policy_input, self.noise.uniform(1, self.spaces.noise))[0]
        action = action.clamp(-1, 1) if self.spaces.continuous else action
        env_action = (self.adapter.actions(action.numpy()) if self.adapter else action.numpy())[0]
        return env_action if env_action.ndim else env_action.item()

    def _is_array(self, node: Any) -> bool:
        """Return whether `node` is an observation leaf. A tuple is one unless the observation space has tuples."""
        parts = getattr(getattr(self.task, "observations", None), "parts", ())
        space_has_tuples = any(isinstance(key, int) for part in parts for key in part.path)
        return not isinstance(node, (dict, tuple) if space_has_tuples else dict)

    def _preprocess_observation(self, obs: Any) -> torch.Tensor:
        """Convert the raw observation `obs` to a policy input `[1, 1, ...]`, or raise `InputError`."""
        task = self.task
        try:
            batch = optree.tree_map(lambda x: np.array([x]), obs, is_leaf=self._is_array)
            policy_input = torch.from_numpy(task.preprocess_observations(batch))
            if task.codebook and policy_input.numel() < task.obs_shape[0]:
                policy_input = Codebook(task.codebook, policy_input.device)(policy_input)
            if task.pixels and (policy_input.shape[1:] != task.obs_shape or policy_input.is_floating_point()):
                raise ValueError(f"got {policy_input.dtype} of shape {tuple(policy_input.shape[1:])}")
            policy_input = policy_input.reshape(1, 1, *task.obs_shape)
        except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise InputError(f"this is not one observation of {task.name}: {error}") from None
        if task.pixels:
            return policy_input
        return torch.nn.functional.pad(policy_input.float(), (0, task.options.noisy_tv))


def load_policy(
    folder: str | os.PathLike[str],
    seed: int = 0,
    *,
    arm: str | None = None,
    env: str | None = None,
    code: str | os.PathLike[str] | None = None,
) -> LoadedPolicy:
    """Return the final policy of `seed` from the results directory `folder`.

    `arm` and `env` select one of several cells. `code` is the directory of your own source files.
    """
    entries = list_finished_entries(Path(folder))
    matching_entries = [
        (entry, seeds)
        for entry, seeds in entries
        if arm in (None, entry.arm, format_arm_name(entry), entry.cell.id)
        and (
            env is None or canonicalize_task_name(env) in (entry.cell.env, entry.cell.env.rpartition("-v")[0])
        )
        and (entry.role != "tuning" or arm == entry.cell.id)
    ]
    if len({entry.cell.id for entry, _ in matching_entries}) != 1:
        choices = "; ".join(
            f"{format_arm_name(entry)!r} on {entry.cell.env}"
            for entry, _ in (matching_entries or entries)[:12]
        )
        raise InputError(
            f"{len(matching_entries)} cells of {folder} match: choose with arm and env from {choices}"
        )
    entry, seeds = matching_entries[0]
    if seed not in seeds:
        raise InputError(f"{entry.cell.id} has no finished seed {seed}, only {format_seeds(seeds)}")
    training_spec = switch_to_envpool(
        load_training_spec(Path(folder), entry.cell, None if code is None else Path(code))
    )
    if code_changes := describe_code_changes(training_spec):
        warnings.warn(f"{entry.cell.id} may not act as it did: {code_changes}", stacklevel=2)
    with restore_agent(Path(folder), training_spec, [seed]) as (_, agent):
        return LoadedPolicy(agent)
