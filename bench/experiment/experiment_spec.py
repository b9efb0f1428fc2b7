"""The dataclasses of a validated and expanded experiment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from curiobench.bench.experiment.identity import assign_cell_id
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.reports.data.records import Entry


@dataclass(frozen=True)
class Select:
    """The `[select]` table: rerun each arm's best swept settings on fresh seeds."""

    metric: Literal["final_return", "auc", "steps_to_threshold", "steps_to_first_success"] = "final_return"
    seeds: Any = None  # a count (default: that of the tuning seeds) starts after the highest tuning seed


@dataclass(frozen=True)
class ExperimentItem:
    """A manifest entry and the `TrainingSpec` of its cell."""

    entry: Entry
    training_spec: TrainingSpec
    init_from: str | None = None  # an arm label or a results directory, not yet resolved

    def replace_cell(self, **fields: Any) -> "ExperimentItem":
        """Return a copy whose cell has `fields` replaced and its id recomputed."""
        cell = assign_cell_id(msgspec.structs.replace(self.entry.cell, **fields))
        return replace(
            self,
            entry=msgspec.structs.replace(self.entry, cell=cell),
            training_spec=replace(self.training_spec, cell=cell),
        )

    def apply_precision(self, precision: str) -> "ExperimentItem":
        """Return the item with `precision` among its settings if it uses a built-in convolutional encoder.

        On a pixel task, a bonus has such an encoder even if the learner does not.
        """
        training_spec = self.training_spec
        if (
            training_spec.task.pixels
            and not training_spec.encoder
            and (training_spec.workload.encoder != "flat" or training_spec.bonus)
        ):
            return self.replace_cell(settings=training_spec.cell.settings | {"precision": precision})
        return self


@dataclass(frozen=True)
class Range:
    """The interval in which a setting is searched. An integer setting gets integer samples."""

    low: float
    high: float
    log: bool = False


Ranges = Mapping[str, Range | list[Any]]  # a list holds the values to choose from
ItemFactory = Callable[[Mapping[str, Any]], ExperimentItem]  # builds an item from sampled setting values


@dataclass(frozen=True)
class Search:
    """The `[search]` table. Each item of the experiment is the first trial of one arm on one task."""

    trials: int
    batch: int
    seed: int
    spaces: list[tuple[Ranges, ItemFactory]]  # one for each item


@dataclass(frozen=True)
class Experiment:
    name: str
    items: list[ExperimentItem]
    select: Select | None = None
    base_directory: Path = field(default_factory=Path)  # paths in the file are relative to it
    search: Search | None = None
    kind: Literal["run", "train"] = "run"  # `kind`, `file` and `version` are as in `Manifest`
    file: str | None = None
    version: str = ""
