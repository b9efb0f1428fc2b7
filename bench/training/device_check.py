"""The worker side of `curiobench check`: compares a few updates of one job with eager updates on the CPU."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from curiobench.algos import state
from curiobench.algos.runtime.compiler import WARMUP_CALLS
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job, Progress
from curiobench.bench.training.loop import prepare_process

UPDATE_COUNT = WARMUP_CALLS + 5  # so that a graph is replayed too
TIMING_SECONDS = 0.5


def check_device(job: Job, results_directory: Path, should_stop: Callable[[], bool]) -> Iterator[Progress]:
    """Yield each execution mode of `job`, the relative error of its weight change, and its steps per second."""
    prepare_process(job)
    expected_change, _ = _measure_weight_change(Agent(replace(job, device="cpu", compile="off")))
    modes = ["compiled"] if job.compile == "on" else ["eager", *["as graphs"] * (job.device == "cuda")]
    for mode in modes:
        agent = Agent(job)
        agent.stack.compiler.use_cuda_graphs &= mode != "eager"
        weight_change, measure_speed = _measure_weight_change(agent)
        relative_error = float((weight_change - expected_change).norm() / expected_change.norm())
        yield Progress(0, result=(mode, relative_error, measure_speed()))


def _measure_weight_change(agent: Agent) -> tuple[Tensor, Callable[[], float]]:
    """Return the change in weights over `UPDATE_COUNT` updates, and a function that times further updates."""
    stack, updates = agent.stack, agent.iterate_updates()

    def flatten_weights() -> Tensor:
        return torch.cat([x.detach().flatten() for x in state.list_parameters(agent.policy)]).cpu()

    def measure_speed() -> float:
        start_time, start_steps = time.perf_counter(), stack.steps
        while time.perf_counter() - start_time < TIMING_SECONDS:
            next(updates)
        flatten_weights()  # synchronises the device
        return (stack.steps - start_steps) * len(stack.seeds) / (time.perf_counter() - start_time)

    initial_weights = flatten_weights()
    for _ in range(UPDATE_COUNT):
        next(updates)
    return flatten_weights() - initial_weights, measure_speed
