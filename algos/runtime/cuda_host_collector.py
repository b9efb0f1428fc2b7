"""Collects rollouts from host simulators, with the device's part of every step as one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import cast

import torch
from torch import Tensor

from curiobench.algos.rollout import Batch
from curiobench.algos.runtime.compiler import Compiler
from curiobench.algos.runtime.rollout_buffer import Fields
from curiobench.algos.runtime.rollout_context import RolloutContext, mask_recurrent_state
from curiobench.algos.runtime.timer import Timer
from curiobench.envs.contract import RawStep, Step
from curiobench.envs.host_device_transfer import HostDeviceBridge


class GroupStepper:
    """The device's part of the steps of the group of environments at `group_index`."""

    def __init__(self, context: RolloutContext, group_index: int) -> None:
        self.context, self.buffer, self.group_index = context, context.buffer, group_index
        self.envs, self.columns = context.env_groups[group_index], context.buffer.group_columns[group_index]
        self.time_index = torch.zeros(1, dtype=torch.int64, device=self.envs.obs.device)

    def start_rollout(self, inputs: Tensor) -> None:
        """Store the group's part of `inputs`, `[seeds, time, envs, ...]`, and send its first actions."""
        all_time_indices = torch.arange(self.buffer.step_count, device=inputs.device)
        self.buffer.write({"inputs": inputs[:, :, self.columns]}, all_time_indices, self.group_index)
        self.time_index.zero_()
        self._send_action(self.buffer.encode_first_obs(self.envs.obs, self.group_index))

    def advance(self) -> None:
        """Store the step that has arrived, and send the next actions."""
        self._send_action(self._receive_step())

    def finish_rollout(self) -> None:
        """Store the last step, and the observation that follows it."""
        self._receive_step()
        self.buffer.last_obs[:, 0, self.columns] = self.envs.obs

    def _send_action(self, encoded_obs: Tensor) -> None:
        policy_input = self.envs.obs
        if recurrence := self.context.recurrence:
            state = recurrence.state[:, self.columns]
            policy_input = recurrence.step(policy_input, mask_recurrent_state(state, self.envs))
            state.copy_(policy_input)
        inputs = self.buffer.fields["inputs"][:, :, self.columns].index_select(1, self.time_index)[:, 0]
        result = self.buffer.name_policy_result(self.context.act(policy_input, inputs))
        self.envs.send(result["action"])
        self._write_step(result | {"obs": encoded_obs})

    def _receive_step(self) -> Tensor:
        """Store the simulator's step, and return the encoded observation to act on next."""
        step = self.buffer.encode_step(self.envs.recv(), self.group_index)
        self._write_step({name: x for name in step._fields[1:] if (x := getattr(step, name)) is not None})
        self.time_index.add_(1)
        return step.obs

    def _write_step(self, values: Fields) -> None:
        self.buffer.write({name: x[:, None] for name, x in values.items()}, self.time_index, self.group_index)


def iterate_ready_groups(
    bridges: Sequence[HostDeviceBridge], step_count: int, executor: ThreadPoolExecutor
) -> Iterator[int]:
    """Simulate `step_count` steps on each bridge. Between two steps, yield its index, for the caller to act.

    Groups are served in order of completion, since an Atari reset takes as long as dozens of steps. They share no
    state, so the order changes no result.
    """
    steps_left = [step_count] * len(bridges)
    ready_queue = SimpleQueue[tuple[int, Callable[[], RawStep]]]()

    def start_step(index: int) -> None:
        def on_done(future: Future[RawStep]) -> None:
            ready_queue.put((index, future.result))

        bridges[index].dispatch_action()
        if len(bridges) > 1:
            executor.submit(bridges[index].wait_for_step).add_done_callback(on_done)
        else:
            ready_queue.put((index, bridges[index].wait_for_step))

    for index in range(len(bridges)):
        start_step(index)
    while any(steps_left):
        index, get_step = ready_queue.get()
        bridges[index].upload_step(get_step())
        steps_left[index] -= 1
        if steps_left[index]:
            yield index
            start_step(index)


def make_cuda_host_collector(
    context: RolloutContext, compiler: Compiler, timer: Timer
) -> Callable[[], tuple[Batch, None]]:
    """Return a function that collects a rollout. With two groups, one simulates while the GPU acts on the other."""
    buffer, device = context.buffer, context.env_groups[0].obs.device
    context = context._replace(act=compiler.compile(context.act, device))
    if recurrence := context.recurrence:
        context = context._replace(
            recurrence=recurrence._replace(step=compiler.compile(recurrence.step, device))
        )
    steppers = [GroupStepper(context, index) for index in range(len(context.env_groups))]

    @compiler.capture
    def start_rollout() -> tuple[Tensor, ...]:
        inputs, first_state = context.make_inputs(buffer.step_count), context.get_recurrent_state()
        for stepper in steppers:
            stepper.start_rollout(inputs)
        return first_state

    @compiler.capture
    def finish_rollout() -> tuple[Tensor, ...]:
        for stepper in steppers:
            stepper.finish_rollout()
        context.episode_statistics.add(
            Step(**{name: x for name, x in buffer.fields.items() if name in Step._fields})
        )
        return context.get_recurrent_state()

    advance_functions = [
        timer.measure("act", compiler.capture(stepper.advance))
        for stepper in steppers
        if buffer.step_count > 1
    ]
    bridges = [cast(HostDeviceBridge, envs.simulator) for envs in context.env_groups]
    executor = ThreadPoolExecutor(len(bridges))

    @torch.no_grad()
    def collect() -> tuple[Batch, None]:
        for bridge in bridges:
            bridge.is_device_only = True
        first_state = start_rollout()
        for index in iterate_ready_groups(bridges, buffer.step_count, executor):
            advance_functions[index]()
        last_state = finish_rollout()
        for bridge in bridges:
            bridge.is_device_only = False
        compiler.register_static_tensors([*buffer.fields.values(), buffer.last_obs])
        return buffer.to_batch(first_state + last_state, clone=not compiler.reuse_buffers), None

    return collect
