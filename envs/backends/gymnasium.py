"""A simulator that steps Gymnasium environments sequentially.

Gymnasium's vector class would merge their `info`, keep references to their arrays, and share the global generators.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from curiobench.envs.backends.numpy_adapter import Array, NumpyAdapter, derive_host_seeds
from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.tasks.checked_env import CheckedEnv, get_registered_spec
from curiobench.envs.tasks.global_rng import IsolatedRng, preserve_global_rng
from curiobench.envs.tasks.task import Task


class GymnasiumSimulator(Simulator):
    def __init__(self, task: Task, keys: Tensor, threads: int = 1, render: bool = False) -> None:
        spec, self.time_limit = get_registered_spec(task.name, getattr(task, "kwargs", {})), task.time_limit
        seeds, unused_generators = derive_host_seeds(keys), getattr(task, "unused_generators", ())
        with preserve_global_rng():
            self.envs = [CheckedEnv(spec, seed, render, unused_generators) for seed in seeds]
        # Covers any generator that `unused_generators` lists but that is used after validation.
        self.rng = IsolatedRng(seeds[0], purpose=3)
        self.adapter = NumpyAdapter(keys, self.envs[0].env.action_space)
        self.actions, self.reports_success = self.adapter.actions.count, bool(task.success_key)
        self.active_indices: Sequence[int] = range(len(self.envs))
        self.elapsed_steps = [0] * len(self.envs)

    def reset(self) -> Tensor:
        obs = self._allocate_obs()
        with self._isolate_rng():
            for env, out in zip(self.envs, obs, strict=True):
                env.reset(out)
        self.envs[0].check_finite(obs)
        return self.adapter.to_tensor(obs)

    def set_active_envs(self, is_active: Tensor) -> None:
        """Simulate only the environments where `is_active` is true. The others report zeros."""
        self.active_indices = is_active.flatten().nonzero()[:, 0].tolist()

    def send(self, action: Tensor) -> None:
        self.pending_actions = self.adapter.convert_actions(action)

    def recv(self) -> RawStep:
        next_obs, elapsed_steps, done_indices = self._allocate_obs(), self.elapsed_steps, []
        scores = [0.0] * len(self.envs)
        terminated, truncated, life_lost, success = np.zeros((4, len(self.envs)), bool)
        with self._isolate_rng():
            for index in self.active_indices:
                result = self.envs[index].step(self.pending_actions[index], next_obs[index])
                scores[index], is_terminated, is_truncated, success[index] = result
                elapsed_steps[index] += 1
                is_truncated = is_truncated or elapsed_steps[index] >= self.time_limit
                if is_terminated or is_truncated:
                    terminated[index], truncated[index] = is_terminated, is_truncated
                    done_indices.append(index)
            obs = next_obs.copy() if done_indices else next_obs
            for index in done_indices:
                self.envs[index].reset(obs[index])
                elapsed_steps[index] = 0
        for observations in (next_obs, obs)[: 1 + bool(done_indices)]:
            self.envs[0].check_finite(observations)
        step = self.adapter.build_step(obs, next_obs, np.array(scores), terminated, truncated, life_lost)
        return step._replace(success=self.adapter.to_tensor(success)) if self.reports_success else step

    def render(self) -> Array:
        """Return an RGB frame of the first environment."""
        return np.asarray(self.envs[0].env.render())

    @contextlib.contextmanager
    def _isolate_rng(self) -> Iterator[None]:
        """Restore the global generators on exit, if the environments may use them."""
        if not self.envs[0].needs_rng_isolation:
            yield
            return
        with preserve_global_rng(), self.rng:
            yield

    def _allocate_obs(self) -> Array:
        return np.zeros((len(self.envs), *self.envs[0].shape), self.envs[0].dtype)
