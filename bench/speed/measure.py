"""`curiobench speed`: steps per second of the simulator alone, of acting, and of training."""

import contextlib
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from curiobench.bench.execution import planning
from curiobench.bench.execution.local import LocalExecutor
from curiobench.bench.speed.matrix import Case, Matrix, list_cases
from curiobench.bench.speed.messages import Measurement, MeasurementConfig
from curiobench.bench.terminal import stderr_console
from curiobench.bench.training.jobs import JobEnded
from curiobench.reports.data import records, storage
from curiobench.reports.data.labels import format_speed_name, get_speed_fields

MEASURE_ENTRY_POINT = "curiobench.bench.speed.timed_run:measure_job"


class MeasurementError(Exception):
    """A worker failed while it was being timed."""


def measure_speed(
    matrix: Matrix, settings: Mapping[str, Any], results_directory: Path, command: str
) -> records.SpeedRecord:
    """Measure every case of `matrix`, saving the record after each so that an interruption loses only one."""
    resources = planning.detect_local_resources(matrix)
    cases = list_cases(matrix, settings, planning.choose_precision(matrix, resources))
    stacks_by_case = [
        planning.split_seeds(case.training_spec, range(case.seeds), 1, case.hardware, resources)
        for case in cases
    ]
    created = time.time()
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(created))
    path = results_directory / "speed" / f"{timestamp}-{int(created % 1 * 1e6):06}.json"
    storage.check_inside(path, results_directory)
    rows: list[records.SpeedRow] = []
    simulator_speeds: dict[object, float] = {}
    with contextlib.closing(LocalExecutor(resources, matrix.stall_timeout)) as executor:
        for case, stacks in zip(cases, stacks_by_case, strict=True):
            config = MeasurementConfig(case.work, matrix.repeats, matrix.seconds)
            measurements = _measure_case(case, stacks, config, executor)
            row = _build_row(case, measurements)
            median = statistics.median(row.repeats)
            if case.work == "simulator":
                simulator_speeds[case.simulator_key] = median
            elif case.simulator_key in simulator_speeds:
                row.share_of_ceiling = median / simulator_speeds[case.simulator_key]
            rows.append(row)
            name = f"{format_speed_name(get_speed_fields(row))} on {row.env}, {row.seeds} x {row.num_envs}"
            stderr_console.print(f"{len(rows)}/{len(cases)} {name}: {median:,.0f} steps/s")
            record = records.SpeedRecord(
                command=command, created=created, machine=measurements[0].machine, rows=rows
            )
            storage.write_record(path, record)
    return record


def _measure_case(
    case: Case, stacks: Sequence[tuple[int, ...]], config: MeasurementConfig, executor: LocalExecutor
) -> list[Measurement]:
    """Time as many of `stacks` as would train concurrently. The others would run at the same speed."""
    stack_runs = [tuple((case.training_spec, seed) for seed in seeds) for seeds in stacks]
    jobs = planning.make_jobs(stack_runs, case.hardware, executor.resources, "")
    worker_count = max(
        min(jobs[0].concurrency, executor.resources.memory // max(job.memory for job in jobs)), 1
    )
    worker_count = jobs[0].concurrency if executor.resources.device == "cuda" else worker_count
    measurements, single_seed_event = [], threading.Event()
    with tempfile.TemporaryDirectory() as directory_name:
        (Path(directory_name) / "config.json").write_bytes(msgspec.json.encode(config))
        queue = deque(replace(job, concurrency=worker_count) for job in jobs[:worker_count])
        for _, event in executor.run(
            queue, Path(directory_name), single_seed_event.is_set, MEASURE_ENTRY_POINT
        ):
            if isinstance(event, JobEnded):
                if event.one_seed_only:
                    single_seed_event.set()
                elif event.error:
                    raise MeasurementError(
                        f"the measurement of {case.training_spec.cell.id} failed: {event.error}"
                    )
            elif event.result:
                measurements.append(event.result)
    if single_seed_event.is_set():
        return _measure_case(case, [(seed,) for seeds in stacks for seed in seeds], config, executor)
    return measurements


def _build_row(case: Case, measurements: list[Measurement]) -> records.SpeedRow:
    """Combine the workers' `measurements` of `case` into one row."""
    cell, seconds_by_phase = case.training_spec.cell, measurements[0].seconds_by_phase
    is_simulator_only = case.work == "simulator"
    return records.SpeedRow(
        work=case.work,
        algo=None if is_simulator_only else cell.algo,
        reward="extrinsic" if is_simulator_only else cell.reward,
        env=cell.env,
        backend=cell.backend,
        seeds=case.seeds,
        num_envs=case.training_spec.num_envs,
        compiled=measurements[0].compiled,
        precision=measurements[0].precision,
        workers=len(measurements),
        settings={} if is_simulator_only else case.settings,
        repeats=[
            sum(speeds) for speeds in zip(*(measurement.speeds for measurement in measurements), strict=True)
        ],
        startup_seconds=max(measurement.startup_seconds for measurement in measurements),
        warmup_seconds=max(measurement.warmup_seconds for measurement in measurements),
        split={
            phase: seconds / sum(seconds_by_phase.values()) for phase, seconds in seconds_by_phase.items()
        },
        peak_memory_bytes=sum(measurement.memory_bytes for measurement in measurements),
    )
