"""Computes a cell's training throughput and its conditions, and tabulates the rows of `curiobench speed`."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

import pandas as pd

from curiobench.reports.data import labels
from curiobench.reports.data.records import Machine, SpeedRecord, StackRecord

# Speed rows that are equal in these fields measure the same workload.
SPEED_KEY = ["work", "algo", "reward", "env", "backend", "seeds", "num_envs"]
SPEED_KEY += ["compiled", "precision", "workers", "settings"]
PHASES = ("simulate", "act", "simulate_and_act", "learn")


def format_hardware(machine: Machine | None) -> str:
    if machine is None:
        return "unknown hardware"
    cores = f"{machine.cores} core{'s' * (machine.cores != 1)}"
    return ", ".join(filter(None, [machine.cpu, cores, machine.gpu]))


def _compute_union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Return the length of the union of `intervals`, so that the time of concurrent stacks counts once."""
    length, max_end = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, max_end))
        max_end = max(max_end, end)
    return length


def _compute_rate(amount: float, seconds: float) -> float:
    return amount / seconds if amount and seconds else math.nan


def _join_distinct(values: Iterable[Any]) -> str:
    return "/".join(map(str, sorted(set(values))))


def compute_cell_throughput(stacks: Sequence[StackRecord]) -> dict[str, Any]:
    """Return the speed columns of the summary row of the cell that `stacks` trained."""
    timed_stacks = [stack for stack in stacks if stack.timings.total or stack.timings.spans]
    spans = [span for stack in timed_stacks for span in stack.timings.spans]
    seconds_by_phase: Counter[str] = Counter()
    for stack in timed_stacks:
        seconds_by_phase.update(stack.timings.split)
    step_count = sum(
        run.steps * stack.stack_size / len(stack.runs) for stack in timed_stacks for run in stack.runs
    )
    # Counted back from the last write, so that the pause before a resume is excluded.
    intervals = [(stack.updated - stack.timings.total, stack.updated) for stack in timed_stacks]
    timings = [stack.timings for stack in timed_stacks]
    return {
        "steps_per_second": _compute_rate(
            sum(span.steps for span in spans), _compute_union_length((span.start, span.end) for span in spans)
        ),
        "end_to_end_steps_per_second": _compute_rate(step_count, _compute_union_length(intervals)),
        "startup_seconds": fmean(timing.startup for timing in timings) if timings else math.nan,
        "warmup_seconds": fmean(timing.warmup for timing in timings) if timings else math.nan,
        **{
            f"{phase}_share": _compute_rate(seconds_by_phase[phase], seconds_by_phase.total())
            for phase in PHASES
        },
        "peak_memory_bytes": max((stack.peak_memory_bytes for stack in stacks), default=0) or math.nan,
        "hardware": _join_distinct(format_hardware(stack.machine) for stack in timed_stacks),
        "stack_size": _join_distinct(stack.stack_size for stack in timed_stacks),
        "concurrent_jobs": _join_distinct(stack.concurrent_jobs for stack in timed_stacks),
        "threads": _join_distinct(stack.threads for stack in timed_stacks),
        "device": _join_distinct(stack.device for stack in timed_stacks),
        "compiled": _join_distinct(stack.compiled for stack in timed_stacks),
        "precision": _join_distinct(stack.precision for stack in timed_stacks),
    }


def build_speed_table(speed_records: Sequence[SpeedRecord]) -> pd.DataFrame:
    """Return a table with one row per workload and machine. A later measurement replaces an earlier one."""
    rows = {}
    for record in sorted(speed_records, key=lambda record: record.created):
        for speed_row in record.rows:
            if not speed_row.repeats:
                continue
            row = labels.get_speed_fields(speed_row)
            split = row.pop("split")
            row |= {
                "hardware": format_hardware(record.machine),
                "steps_per_second": median(speed_row.repeats),
                **{f"{phase}_share": split.get(phase, math.nan) for phase in PHASES},
            }
            rows[tuple(row[key] for key in [*SPEED_KEY, "hardware"])] = row
    return pd.DataFrame(list(rows.values()))
