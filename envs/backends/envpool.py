"""EnvPool as a simulator."""

import importlib
import math
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import numpy as np
from torch import Tensor

from curiobench.envs.backends.numpy_adapter import Array, NumpyAdapter, derive_host_seeds
from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.tasks.task import Task


def skip_registration() -> None:
    """Prevent a later `import envpool` from registering all its families, which takes a second.

    EnvPool has no public option for this. Only worker processes call it, and each simulator registers its family.
    """
    sys.modules["envpool.entry"] = ModuleType("envpool.entry")


class EnvPoolSimulator(Simulator):
    def __init__(self, task: Task, keys: Tensor, threads: int, render: bool = False) -> None:
        import envpool

        importlib.import_module(f"envpool.{task.envpool_package}.registration")
        self.preprocess_observations: Callable[[object], Array] = task.preprocess_observations
        self.find_faulty_levels, self.extract_positions = task.find_faulty_levels, task.extract_positions
        self.time_limit, self.success_key = task.time_limit, task.success_key
        self.enforces_time_limit = task.truncates_early  # some external tasks ignore max_episode_steps
        options = task.envpool_options | {"max_episode_steps": task.time_limit}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # EnvPool declares float64 bounds
            self.pool = envpool.make_gymnasium(
                task.name,
                num_envs=keys.numel(),
                num_threads=min(threads, math.ceil(keys.numel() / task.envs_per_thread)),
                # With a scalar seed, runs 1 and 2 would share all streams but one.
                seed=derive_host_seeds(keys),
                **options | ({"render_mode": "rgb_array"} if render else {}),
            )
            self.adapter = NumpyAdapter(keys, self.pool.action_space, task.action_subset)
            self.pool.observation_space  # noqa: B018 (built on first use, with the same warning)
        self.actions = self.adapter.actions.count
        self.action_key, spec = list(self.pool.spec.action_array_spec.items())[-1]
        self.action_shape, self.action_dtype = [size for size in spec.shape if size != -1], spec.dtype
        self.active_ids = self.pool.all_env_ids
        self.lives = np.zeros(keys.numel(), np.int32)

    def reset(self) -> Tensor:
        return self.adapter.to_tensor(self._reset_envs(self.pool.all_env_ids))

    def set_active_envs(self, is_active: Tensor) -> None:
        """Simulate only the environments where `is_active` is true. The others report zeros."""
        self.active_ids = is_active.numpy().ravel().nonzero()[0].astype(np.int32)

    def send(self, action: Tensor) -> None:
        env_ids = self.active_ids
        actions = self.adapter.convert_actions(action)[env_ids]
        actions = actions.astype(self.action_dtype).reshape(-1, *self.action_shape)
        # Without `players.env_id`, EnvPool rebuilds its whole config to find the players.
        self.pool.send({self.action_key: actions, "env_id": env_ids, "players.env_id": env_ids})

    def recv(self) -> RawStep:
        raw_obs, *rest, info = self.pool.recv()
        rows = self.preprocess_observations(raw_obs), *rest
        next_obs, score, terminated, truncated = map(self._pad_inactive_rows, rows)
        if self.enforces_time_limit:
            truncated = truncated | self._pad_inactive_rows(info["elapsed_step"] >= self.time_limit)
        obs = next_obs
        lives = self._pad_inactive_rows(info["lives"]) if "lives" in info else self.lives
        life_lost = lives < self.lives
        self.lives = lives.copy()
        # EnvPool's auto-reset would use the next step for the reset, and discard its action.
        (done_ids,) = (terminated | truncated).nonzero()
        if done_ids.size:
            obs = next_obs.copy()
            obs[done_ids] = self._reset_envs(done_ids.astype(np.int32))
        step = self.adapter.build_step(obs, next_obs, score, terminated, truncated, life_lost)
        if (position := self.extract_positions(info)) is not None:
            step = step._replace(position=self.adapter.to_tensor(self._pad_inactive_rows(position)))
        if self.success_key:
            success = self._pad_inactive_rows(info[self.success_key].ravel() > 0)
            step = step._replace(success=self.adapter.to_tensor(success))
        return step

    def render(self) -> Array:
        """Return an RGB frame of the first environment."""
        return np.asarray(self.pool.render()[0])

    def _pad_inactive_rows(self, rows: Array) -> Array:
        """Expand `rows`, one for each active environment, to one for every environment, padding with zeros."""
        if len(rows) == len(self.lives):
            return rows
        padded_rows = np.zeros((len(self.lives), *rows.shape[1:]), rows.dtype)
        padded_rows[self.active_ids] = rows
        return padded_rows

    def _reset_envs(self, env_ids: Array) -> Array:
        """Reset the environments `env_ids` until their levels are valid, and return their first observations."""
        raw_obs, info = self.pool.reset(env_ids)
        self.lives[env_ids] = info.get("lives", 0)
        obs = self.preprocess_observations(raw_obs)
        if faulty_ids := self.find_faulty_levels(self.pool, env_ids):
            obs[np.isin(env_ids, faulty_ids)] = self._reset_envs(np.array(faulty_ids, np.int32))
        return obs
