"""Collects rollouts: the loop that steps a policy and its environments, and the choice of how to run it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from curiobench.algos.rollout import Batch
from curiobench.algos.runtime.compiler import Compiler
from curiobench.algos.runtime.cuda_host_collector import make_cuda_host_collector
from curiobench.algos.runtime.rollout_buffer import TRANSITION_FIELDS, Fields
from curiobench.algos.runtime.rollout_context import RolloutContext, mask_recurrent_state
from curiobench.algos.runtime.timer import Timer
from curiobench.envs.contract import Step
from curiobench.envs.host_device_transfer import HostDeviceBridge
from curiobench.envs.tracing import is_compiling, materialized

# A call of compiled code has a fixed cost, so a stack with fewer environments than this unrolls several steps.
UNROLL_ENV_LIMIT = 128

BatchCallback = Callable[[Batch], Any]


class Collector:
    """A call returns the next rollout, and the result of `callback` on it.

    The steps of a simulator on the device are compiled with the policy's. With a host simulator only the policy is
    compiled, and CUDA replays the device's part of each step as one graph.
    """

    def __init__(
        self, context: RolloutContext, callback: BatchCallback | None, compiler: Compiler, timer: Timer
    ) -> None:
        simulator, device = context.env_groups[0].simulator, context.env_groups[0].obs.device
        if simulator.on_device and (compiler.is_compiling or compiler.use_cuda_graphs):
            is_single_step = context.buffer.step_count == 1
            collect = _make_fused_collector(context, callback if is_single_step else None, compiler)
            callback = None if is_single_step else callback
        elif compiler.use_cuda_graphs and isinstance(simulator, HostDeviceBridge):
            collect = make_cuda_host_collector(context, compiler, timer)
        else:
            collect = _make_stepwise_collector(context, compiler, timer)
        self.collect, self.callback = (
            timer.measure("rollout", collect),
            callback and compiler(callback, device),
        )

    def __call__(self) -> tuple[Batch, Any]:
        batch, callback_result = self.collect()
        return batch, self.callback(batch) if self.callback else callback_result


def _make_stepwise_collector(
    context: RolloutContext, compiler: Compiler, timer: Timer
) -> Callable[[], tuple[Batch, None]]:
    """Return a collector that steps the environments from Python, and compiles only the policy."""
    device, buffer = context.env_groups[0].obs.device, context.buffer
    context = context._replace(act=timer.measure("act", compiler(context.act, device)))
    if recurrence := context.recurrence:
        step = timer.measure("act", compiler(recurrence.step, device))
        context = context._replace(recurrence=recurrence._replace(step=step))

    def collect() -> tuple[Batch, None]:
        for envs in context.env_groups:
            envs.simulator.reserve(buffer.step_count)
        first_state = context.get_recurrent_state()
        buffer.replace(*run_steps(context, context.make_inputs(buffer.step_count), defer_statistics=True))
        return buffer.to_batch(first_state + context.get_recurrent_state()), None

    return collect


def _make_fused_collector(
    context: RolloutContext, callback: BatchCallback | None, compiler: Compiler
) -> Callable[[], tuple[Batch, Any]]:
    """Return a collector that repeats a compiled chunk of steps. Each step of a chunk adds to the compile time."""
    (envs,), buffer = context.env_groups, context.buffer
    max_chunk_size = min(
        max(UNROLL_ENV_LIMIT // envs.length.numel(), 1) ** 2, envs.simulator.max_unrolled_steps
    )
    chunk_size = max(size for size in range(1, max_chunk_size + 1) if buffer.step_count % size == 0)
    time_indices = torch.arange(chunk_size, device=envs.obs.device)
    buffer.preallocate()
    compiler.register_static_tensors([*buffer.fields.values(), buffer.last_obs])

    def run_chunk() -> Any:
        envs.simulator.reserve(chunk_size)
        first_state = context.get_recurrent_state() if callback else ()
        fields, last_obs = run_steps(context, materialized(context.make_inputs(chunk_size)))
        buffer.write({name: fields[name] for name in buffer.fields}, time_indices)
        buffer.last_obs.copy_(last_obs)
        time_indices.copy_((time_indices + chunk_size) % buffer.step_count)
        return callback(buffer.to_batch(first_state + context.get_recurrent_state())) if callback else None

    compiled_chunk = compiler.compile(run_chunk, envs.obs.device)

    @compiler.capture
    def run_rollout() -> tuple[tuple[Tensor, ...], Any]:
        first_state = context.get_recurrent_state()
        for _ in range(buffer.step_count // chunk_size):
            callback_result = compiled_chunk()
        return first_state + context.get_recurrent_state(), callback_result

    def collect() -> tuple[Batch, Any]:
        memory, callback_result = run_rollout()
        return buffer.to_batch(memory, clone=not compiler.reuse_buffers), callback_result

    return collect


@torch.no_grad()
def run_steps(
    context: RolloutContext, inputs: Tensor, defer_statistics: bool = False
) -> tuple[Fields, Tensor]:
    """Take a step for each time index of `inputs`, `[seeds, time, envs, ...]`. Returns the fields and `last_obs`.

    With two groups of environments, one simulates while the policy acts on the other. With `defer_statistics`, a
    single step is queued to be counted with later ones, which compiled code cannot do.
    """
    env_groups, act, _, recurrence, buffer, episode_statistics = context
    step_count = inputs.shape[1]
    group_inputs = [part.unbind(1) for part in inputs.tensor_split(len(env_groups), dim=2)]
    states = list(recurrence.state.tensor_split(len(env_groups), dim=1)) if recurrence else []
    policy_results: list[list[Fields]] = [[] for _ in env_groups]
    steps: list[list[Step]] = [[] for _ in env_groups]
    # Inference mode speeds up small operations. The tensors are stacked outside it, so that autograd accepts them.
    with torch.no_grad() if is_compiling() else torch.inference_mode():
        current_obs = [envs.obs.clone() for envs in env_groups]
        stored_obs = [[buffer.encode_first_obs(obs, index)] for index, obs in enumerate(current_obs)]
        for step_index in range(step_count + 1):
            for index, envs in enumerate(env_groups):
                if step_index > 0:
                    step = envs.recv()
                    current_obs[index] = step.obs
                    steps[index].append(buffer.encode_step(step, index))
                    stored_obs[index].append(steps[index][-1].obs)
                if step_index < step_count:
                    policy_input = current_obs[index]
                    if recurrence:
                        state = mask_recurrent_state(states[index], envs)
                        policy_input = states[index] = recurrence.step(policy_input, state)
                    result = buffer.name_policy_result(act(policy_input, group_inputs[index][step_index]))
                    policy_results[index].append(result)
                    envs.send(result["action"])

    is_deferred = defer_statistics and step_count == len(env_groups) == 1
    fields = {"obs": _stack_groups([group[:-1] for group in stored_obs])}
    for name in TRANSITION_FIELDS[2:] if is_deferred else Step._fields[1:]:
        if getattr(steps[0][0], name) is not None:
            fields[name] = _stack_groups([[getattr(step, name) for step in group] for group in steps])
    if is_deferred:
        episode_statistics.defer(steps[0][0])
    else:
        episode_statistics.add(Step(**fields))
    for name in policy_results[0][0]:
        fields[name] = _stack_groups([[result[name] for result in group] for group in policy_results])
    if recurrence:
        recurrence.state.copy_(torch.cat(states, 1))
    return fields, _stack_groups([[obs] for obs in current_obs])


def _stack_groups(groups: list[list[Tensor]]) -> Tensor:
    """Combine each group's list of steps, `[seeds, envs, ...]`, into `[seeds, time, envs of all groups, ...]`."""
    stacked = [torch.stack(group, 1) for group in groups]
    return stacked[0] if len(stacked) == 1 else torch.cat(stacked, 2)
