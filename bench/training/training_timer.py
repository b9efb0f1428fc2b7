"""Measures training time, separately from warm-up time."""

import time
from collections.abc import Iterator

from curiobench.algos.runtime.training_stack import TrainingStack
from curiobench.algos.stack import Metrics
from curiobench.reports.data.records import Span, Timings


class TrainingTimer:
    """Accumulates into `timings`, which may include time from before a resume.

    It synchronises the device only after a warm-up update and when the time is read.
    """

    def __init__(self, stack: TrainingStack, timings: Timings) -> None:
        self.stack, self.timings = stack, timings
        # The offset that gives Unix time, unaffected by later changes of the system clock.
        self.epoch = time.time() - time.perf_counter()
        self.is_span_open = False  # whether the last span can be extended
        self.resume_timing()

    def run_update(self, updates: Iterator[Metrics]) -> Metrics:
        """Advance `updates` once and return its metrics. An update with a warm-up call counts as warm-up time."""
        stack = self.stack
        start_time, start_steps = self._get_current_time(), stack.steps
        start_phase_seconds = dict(stack.timer.seconds)
        warmup_call_count = stack.compiler.warmup_calls_made
        metrics = next(updates, None)
        if metrics is None or stack.steps == start_steps:
            raise RuntimeError("train() must collect a rollout before each yield, and must not return")
        if stack.compiler.warmup_calls_made > warmup_call_count:
            self._record_span(start_time, start_steps, start_phase_seconds)
            stack.timer.synchronize()
            self.timings.warmup += self._get_current_time() - start_time
            self.resume_timing()
        return metrics

    def read_training_seconds(self) -> float:
        """Bring `timings` up to date, and return the total seconds of training, excluding warm-up."""
        self.stack.timer.synchronize()
        self._record_span(self._get_current_time(), self.stack.steps, dict(self.stack.timer.seconds))
        return sum(span.end - span.start for span in self.timings.spans)

    def resume_timing(self) -> None:
        """Start a new span, excluding the time since the last reading."""
        self.is_span_open = False
        self.last_reading = self._get_current_time(), self.stack.steps, dict(self.stack.timer.seconds)

    def _get_current_time(self) -> float:
        return self.epoch + time.perf_counter()

    def _record_span(self, end_time: float, steps: int, phase_seconds: dict[str, float]) -> None:
        """Add the interval from `last_reading` to `end_time` to `timings.spans` and `timings.split`."""
        start_time, previous_steps, previous_phase_seconds = self.last_reading
        if steps == previous_steps:
            return
        span = self.timings.spans.pop() if self.is_span_open else Span(start_time, start_time, 0)
        self.timings.spans.append(
            Span(span.start, end_time, span.steps + (steps - previous_steps) * len(self.stack.seeds))
        )
        self.is_span_open, self.last_reading = True, (end_time, steps, phase_seconds)

        if self.stack.device.type == "cuda" and not self.stack.timer.is_profiling:
            return  # without synchronising after every phase, the host clock cannot separate the phases
        rollout_seconds, act_seconds = (
            phase_seconds.get(phase, 0) - previous_phase_seconds.get(phase, 0) for phase in ("rollout", "act")
        )
        split = (
            {"simulate": rollout_seconds - act_seconds, "act": act_seconds}
            if act_seconds
            else {"simulate_and_act": rollout_seconds}
        )
        for phase, duration in (split | {"learn": end_time - start_time - rollout_seconds}).items():
            self.timings.split[phase] = self.timings.split.get(phase, 0) + duration
