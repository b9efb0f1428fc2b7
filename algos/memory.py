"""The memory of a recurrent policy: an LSTM (Hochreiter and Schmidhuber 1997)."""

import torch
from torch import Tensor

from curiobench.algos.networks import MLP, Encoder
from curiobench.envs.streams import Stream


class Memory:
    """A state is `[seeds, envs, 2 * size]`: the LSTM's output, then its cell. An episode starts from zeros."""

    def __init__(self, random: Stream, encoder: Encoder, size: int) -> None:
        self.encoder, self.size = encoder, size
        self.from_input = MLP(random, (encoder.size, 4 * size))
        self.from_output = MLP(random, (size, 4 * size))

    def blank(self, num_envs: int) -> Tensor:
        weights = self.from_output.weights
        return weights.new_zeros(len(weights), num_envs, 2 * self.size)

    def get_output(self, state: Tensor) -> Tensor:
        """Return the half of `state` that is the LSTM's output."""
        return state[..., : self.size]

    def step(self, obs: Tensor, state: Tensor) -> Tensor:
        """Return the state that follows `state` on the observation `obs`."""
        return self._apply_lstm_cell(self.from_input(self.encoder(obs)), state)

    def unroll(self, obs: Tensor, length: Tensor, state: Tensor) -> Tensor:
        """Return the state after each of `obs`, `[seeds, time, envs, ...]`, from `state`, clearing it at `length` 1."""
        states = []
        inputs = self.from_input(self.encoder(obs))  # for all times at once
        for step_inputs, step_length in zip(inputs.unbind(1), length.unbind(1), strict=True):
            state = self._apply_lstm_cell(step_inputs, state * (step_length > 1)[..., None])
            states.append(state)
        return torch.stack(states, 1)

    def _apply_lstm_cell(self, inputs: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        input_gate, forget_gate, output_gate, candidate = (inputs + self.from_output(output)).chunk(4, -1)
        # A forget bias of 1 makes the untrained cell retain its state.
        cell = (forget_gate + 1).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return torch.cat([output_gate.sigmoid() * cell.tanh(), cell], -1)


def get_memory(policy: object) -> Memory | None:
    """Return `policy.memory` if it is a `Memory`, or None for a policy that is not recurrent."""
    memory = getattr(policy, "memory", None)
    return memory if isinstance(memory, Memory) else None
