"""The messages between the scheduler and a local or remote worker."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.bench.plugins.input_tracing import hash_variables
from curiobench.reports.data.records import Cell
from curiobench.reports.data.storage import StackFiles, get_cell_directory

Row = dict[str, int | float | None]  # one seed at one log point


class OneSeedOnlyError(Exception):
    """Raised when a job has several seeds but its policy has no seed axis, so each run needs its own job."""


@dataclass(frozen=True, eq=False)
class Job:
    """One stack to train. Each row is a run, of one cell or of several that differ only in `PerSeed` settings."""

    training_spec: TrainingSpec  # of the first row
    seeds: tuple[int, ...]  # one for each row
    device: str = "cpu"
    compile: Literal["on", "try", "off"] = "off"  # "try" falls back to running eagerly
    threads: int = 1
    concurrency: int = 1
    memory: int = 0  # estimated bytes
    command: str = ""
    training_specs: tuple[TrainingSpec, ...] = ()  # one for each row, with each cell's rows contiguous
    # Hashed in the main process, where the next command checks them. A worker's environment variables differ.
    variable_digests: Mapping[str, str] = field(default_factory=hash_variables, repr=False)

    @property
    def runs(self) -> list[tuple[TrainingSpec, int]]:
        training_specs = self.training_specs or [self.training_spec] * len(self.seeds)
        return list(zip(training_specs, self.seeds, strict=True))

    @functools.cached_property
    def cell_slices(self) -> list["CellSlice"]:
        """The contiguous rows of each cell in the stack."""
        cell_ids = [training_spec.cell.id for training_spec, _ in self.runs]
        # Hash the cell ids too, so that stacks with equal `seeds` and different cells get different checkpoint paths.
        digest = hash_texts(repr(self.seeds), *cell_ids * (len(set(cell_ids)) > 1))[:6]
        slices: list[CellSlice] = []
        for _, group in itertools.groupby(self.runs, lambda run: run[0].cell.id):
            training_specs, seeds = zip(*group, strict=True)
            start = slices[-1].rows.stop if slices else 0
            rows, stem = slice(start, start + len(seeds)), f"seeds-{seeds[0]}-{seeds[-1]}-{digest}"
            slices.append(CellSlice(training_specs[0].cell, seeds, rows, stem))
        return slices

    def get_files(self, results_directory: Path) -> StackFiles:
        """Return the files of the first cell, which include the checkpoint of the whole stack."""
        return self.cell_slices[0].get_files(results_directory)


@dataclass(frozen=True)
class CellSlice:
    """The rows of a stack that belong to one cell. `name` is the stem of their result files."""

    cell: Cell
    seeds: tuple[int, ...]
    rows: slice
    name: str

    def get_files(self, results_directory: Path) -> StackFiles:
        return StackFiles(get_cell_directory(results_directory, self.cell) / f"{self.name}.json")


def make_job(runs: Sequence[tuple[TrainingSpec, int]], template: Job | None = None) -> Job:
    """Return a job that trains `runs`, with its other fields copied from `template` if given."""
    training_specs, seeds = zip(*runs, strict=True)
    return replace(
        template or Job(training_specs[0], seeds),
        training_spec=training_specs[0],
        seeds=seeds,
        training_specs=training_specs,
    )


@dataclass(frozen=True)
class Progress:
    """A progress report from a running job, which also serves as its heartbeat."""

    steps: int  # of each seed
    rows: list[tuple[int, Row]] = field(default_factory=list)  # new log rows, each with its run's index
    phase: Literal["training", "saving", "saved"] = "training"
    note: str | None = None  # a message for the user
    result: Any = None  # the result of a speed measurement or device check


@dataclass(frozen=True)
class JobEnded:
    """The final event of a job."""

    error: str | None = None
    out_of_memory: bool = False  # on the GPU
    one_seed_only: bool = False
    stopped: bool = False  # whether a stop was requested


Event = Progress | JobEnded
