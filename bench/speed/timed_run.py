"""The worker side of a speed measurement."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from curiobench.algos.distributions import uniform_action
from curiobench.algos.memory import get_memory
from curiobench.algos.stack import Metrics
from curiobench.bench.speed.messages import Measurement, MeasurementConfig
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.job_attempts import run_attempts
from curiobench.bench.training.jobs import Job, Progress
from curiobench.bench.training.loop import describe_machine, get_memory_usage, prepare_process
from curiobench.bench.training.training_timer import TrainingTimer
from curiobench.reports.data.records import Timings

MAX_WARMUP_SECONDS = 120.0  # a user's algorithm may have a function that it never calls


def measure_job(job: Job, sync_directory: Path, should_stop: Callable[[], bool]) -> Iterator[Progress]:
    """Time `job`, and yield a `Measurement` as the result of the last event.

    `sync_directory` holds the `MeasurementConfig`, and the barrier files that make all workers start
    together.
    """
    return run_attempts(job, lambda job: _time_job(job, sync_directory, should_stop))


def _time_job(job: Job, sync_directory: Path, should_stop: Callable[[], bool]) -> Iterator[Progress]:
    """Warm `job` up, wait for the other workers, and time the configured number of repeats."""
    config = msgspec.json.decode((sync_directory / "config.json").read_bytes(), type=MeasurementConfig)
    start_time = time.perf_counter()
    prepare_process(job)
    agent = Agent(job)
    stack, timings = agent.stack, Timings(startup=time.perf_counter() - start_time)
    updates = agent.iterate_updates() if config.work == "training" else _iterate_rollouts(agent, config.work)
    timer = TrainingTimer(stack, timings)

    start_time = time.perf_counter()
    # Warm up until each compiled function has run, so that DQN is not timed while it fills its replay buffer.
    timer.run_update(updates)
    while stack.compiler.warmup_calls_left and time.perf_counter() - start_time < MAX_WARMUP_SECONDS:
        timer.run_update(updates)
    warmup_seconds = time.perf_counter() - start_time
    yield Progress(stack.steps, note="; ".join(stack.compiler.eager_notes) or None)
    (sync_directory / f"ready-{job.seeds[0]}").touch()
    while len(list(sync_directory.glob("ready-*"))) < job.concurrency and not should_stop():
        time.sleep(0.005)

    def time_repeat() -> Timings:
        timer = TrainingTimer(stack, Timings())
        start_time = time.perf_counter()
        while time.perf_counter() - start_time < config.seconds or not timer.timings.spans:
            timer.run_update(updates)
            if time.perf_counter() - start_time >= config.seconds:
                timer.read_training_seconds()
        return timer.timings

    repeats = [time_repeat() for _ in range(config.repeats)]
    if job.device == "cuda":  # profiling synchronises, which lowers the speed, so it gets a separate repeat
        stack.timer.is_profiling = True
        seconds_by_phase = time_repeat().split
    else:
        seconds_by_phase = {
            phase: sum(repeat.split[phase] for repeat in repeats) for phase in repeats[0].split
        }
    speeds = [
        sum(span.steps for span in repeat.spans) / sum(span.end - span.start for span in repeat.spans)
        for repeat in repeats
    ]
    precision = str(stack.precision).removeprefix("torch.")
    measurement = Measurement(
        speeds,
        timings.startup,
        warmup_seconds,
        seconds_by_phase,
        get_memory_usage(job),
        stack.compiler.is_compiling,
        precision,
        describe_machine(job),
    )
    yield Progress(stack.steps, result=measurement)


def _iterate_rollouts(agent: Agent, work: str) -> Iterator[Metrics]:
    """Collect rollouts indefinitely, with the policy if `work` is "acting" and otherwise with random actions."""
    stack = agent.stack
    if work == "acting":
        collect_rollout = stack.rollout(agent.policy, steps=16, memory=get_memory(agent.policy))
    else:
        collect_rollout = stack.rollout(lambda _, noise: uniform_action(stack.spaces, noise), steps=16)
    while True:
        collect_rollout()
        yield {}
