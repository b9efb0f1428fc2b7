"""The training time per step of a cell, and its ratio between cells."""

import math

from curiobench.reports.data.cell_results import CellResult

_TIMING_CONDITIONS = ("stack_size", "concurrent_jobs", "threads", "compiled")


def compute_seconds_per_step(cell_result: CellResult) -> float:
    """Return worker seconds per step, which is the same whether the stacks ran concurrently or sequentially."""
    spans = [span for stack in cell_result.stacks for span in stack.timings.spans]
    seconds, steps = sum(span.end - span.start for span in spans), sum(span.steps for span in spans)
    return seconds / steps if seconds and steps else math.nan


def compute_time_ratio(cell_result: CellResult, baseline: CellResult) -> float:
    """Return the time per step of `cell_result` divided by that of `baseline`, or NaN if their hardware differs."""
    has_same_hardware = cell_result.throughput["hardware"] == baseline.throughput["hardware"]
    if not has_same_hardware:
        return math.nan
    return compute_seconds_per_step(cell_result) / compute_seconds_per_step(baseline)


def has_same_timing_conditions(cell_result: CellResult, other: CellResult) -> bool:
    return all(
        cell_result.throughput[name] == other.throughput[name] for name in ("hardware", *_TIMING_CONDITIONS)
    )
