"""Messages between `curiobench speed` and its workers."""

from dataclasses import dataclass

from curiobench.bench.speed.matrix import Work
from curiobench.reports.data import records


@dataclass(frozen=True)
class MeasurementConfig:
    work: Work
    repeats: int
    seconds: float


@dataclass(frozen=True)
class Measurement:
    """The results of one worker."""

    speeds: list[float]
    startup_seconds: float
    warmup_seconds: float
    seconds_by_phase: dict[str, float]
    memory_bytes: int
    compiled: bool
    precision: str
    machine: records.Machine
