"""DeepSea in tensor operations."""

import numpy as np
import torch
from torch import Tensor

from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.tasks.deep_sea import MOVE_COST
from curiobench.envs.tasks.task import Task

MAPPING_SEED = 42  # as in bsuite's sweep, so that each size has the same action mapping as there


class DeepSeaSimulator(Simulator):
    actions, on_device = 2, True

    def __init__(self, task: Task, keys: Tensor) -> None:
        self.size = size = task.time_limit
        # The action that means "right" on each square.
        mapping = np.random.RandomState(MAPPING_SEED).binomial(1, 0.5, size * size)
        self.right_actions = torch.from_numpy(mapping).to(keys.device)
        self.row, self.column = torch.zeros_like(keys), torch.zeros_like(keys)
        self.pending_actions: list[Tensor] = []

    def reset(self) -> Tensor:
        return self._encode_obs(self.row.zero_(), self.column.zero_())

    def send(self, action: Tensor) -> None:
        self.pending_actions.append(action)

    def recv(self) -> RawStep:
        moves_right = self.pending_actions.pop() == self.right_actions[self.row * self.size + self.column]
        score = moves_right * ((self.column == self.size - 1).float() - MOVE_COST / self.size)
        row, column = self.row + 1, (self.column + 2 * moves_right - 1).clamp(min=0)
        done = row == self.size
        obs = self._encode_obs(self.row.copy_(row * ~done), self.column.copy_(column * ~done))
        all_false, position = torch.zeros_like(done), torch.stack([column, self.size - row], -1)
        return RawStep(obs, self._encode_obs(row, column), score, done, all_false, all_false, position)

    def _encode_obs(self, row: Tensor, column: Tensor) -> Tensor:
        """Return one code for each grid row: `column + 1` in the agent's `row`, and 0 elsewhere."""
        is_agent_row = row[..., None] == torch.arange(self.size, device=row.device)
        return (is_agent_row * (column[..., None] + 1)).to(torch.uint8)
