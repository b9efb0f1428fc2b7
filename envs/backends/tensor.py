"""A simulator for `classic_dynamics`. All its state stays on the device, so whole rollouts compile."""

import torch
from torch import Tensor

from curiobench.envs.backends.classic_dynamics import DYNAMICS
from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.streams import Stream
from curiobench.envs.tasks.task import Task


class TensorSimulator(Simulator):
    on_device, max_unrolled_steps = True, 16

    def __init__(self, task: Task, keys: Tensor) -> None:
        self.dynamics = DYNAMICS[task.name.rpartition("-")[0]]
        self.actions = self.dynamics.actions
        self.time_limit = task.time_limit
        self.random = Stream(keys)
        self.start_low = torch.tensor(self.dynamics.start_low, device=keys.device)
        self.start_range = torch.tensor(self.dynamics.start_high, device=keys.device) - self.start_low
        self.start_states: list[Tensor] = []
        self.pending_actions: list[Tensor] = []
        self.state = torch.zeros(len(self.start_low), *keys.shape, device=keys.device)
        self.elapsed_steps = torch.zeros(keys.shape, device=keys.device)

    def reserve(self, steps: int) -> None:
        """Sample the start states for `steps` steps. One block is faster, and gives the same numbers."""
        start_states = self.start_low + self.start_range * self.random.uniform(steps, len(self.start_low))
        self.start_states.extend(start_states.permute(2, 3, 0, 1).contiguous().unbind())

    def reset(self) -> Tensor:
        self.state.copy_(self._pop_start_state())
        self.elapsed_steps.zero_()
        return self._compute_obs(self.state)

    def send(self, action: Tensor) -> None:
        self.pending_actions.append(action)

    def recv(self) -> RawStep:
        action = self.pending_actions.pop()
        coordinates, score, terminated = self.dynamics.step(self.state.unbind(), action)
        next_state = torch.stack(list(coordinates))
        truncated = self.elapsed_steps.add_(1) >= self.time_limit
        done = terminated | truncated
        self.elapsed_steps.masked_fill_(done, 0)
        state = torch.where(done, self._pop_start_state(), next_state)
        self.state.copy_(state)
        obs, next_obs = self._compute_obs(state), self._compute_obs(next_state)
        return RawStep(obs, next_obs, score, terminated, truncated, torch.zeros_like(done))

    def _pop_start_state(self) -> Tensor:
        if not self.start_states:
            self.reserve(1)
        return self.start_states.pop(0)

    def _compute_obs(self, state: Tensor) -> Tensor:
        return torch.stack(list(self.dynamics.compute_obs(state.unbind())), -1)
