"""The runs of one cell under one label, merged from all results directories, and their measures."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from curiobench.reports.data import records
from curiobench.reports.data.curves import compute_efficiency, compute_late_means, normalize_returns
from curiobench.reports.data.records import Cell, Entry, Run, StackRecord
from curiobench.reports.data.throughput import compute_cell_throughput
from curiobench.reports.statistics import estimates
from curiobench.reports.statistics.estimates import Floats

# Measures that are fields of `Run`.
RECORDED_MEASURES = (
    "final_return",
    "steps_to_first_success",
    "episodes_to_first_success",
    "episodes_to_learn",
    "coverage",
    "max_position",
)
# Measures that are computed from a run's curve.
THRESHOLD_MEASURES = ("steps_to_threshold", "seconds_to_threshold", "episodes_to_threshold")


@dataclass(frozen=True, eq=False)
class CellResult:
    entry: Entry
    task: str  # cell results are compared only within a task
    label: str  # unique within `task`
    runs: list[Run]  # one for each of `entry.seeds`, in order
    stacks: list[StackRecord]  # the records that contain `runs`
    curves: pd.DataFrame
    worst: float  # the return assigned to a diverged run
    envpool_release: str | None = None  # None if EnvPool does not define the task, or no run recorded it

    @property
    def cell(self) -> Cell:
        return self.entry.cell

    @property
    def is_random_agent(self) -> bool:
        return self.cell.algo == "random"

    @functools.cached_property
    def final_runs(self) -> list[Run]:
        """The finished and diverged runs. Only these are used in statistics."""
        return [run for run in self.runs if records.is_final(run)]

    def is_threshold_confirmed(self, run: Run) -> bool:
        """Return whether `run`'s crossings of the cell's threshold were checked on new evaluation episodes."""
        return run.threshold is not None and run.threshold == self.cell.scores.threshold

    @property
    def unconfirmed(self) -> bool:
        """Whether a finished run's threshold crossing is unchecked, as in format 2 or after the threshold changed."""
        is_confirmed = all(self.is_threshold_confirmed(run) for run in self.runs if run.status == "finished")
        return self.cell.scores.threshold is not None and not is_confirmed

    @functools.cached_property
    def measures(self) -> dict[str, Floats]:
        """An array for each measure, with one value per element of `runs`. Missing values are NaN."""
        confirmed_steps = {run.seed: run.solved_at for run in self.runs if self.is_threshold_confirmed(run)}
        efficiency_by_seed = compute_efficiency(
            self.curves, self.cell.curve, self.cell.scores.threshold, confirmed_steps
        )
        rows = [self._compute_run_measures(run, efficiency_by_seed.get(run.seed, {})) for run in self.runs]
        columns = {
            name: np.array([row.get(name) for row in rows], dtype=float)
            for name in (*RECORDED_MEASURES, *THRESHOLD_MEASURES, "mean_return", "last_unsolved")
        }
        final_lengths = compute_late_means(self.curves, "episode_length", self.cell.steps)
        return columns | {
            "final_length": np.array([final_lengths.get(run.seed) for run in self.runs], dtype=float),
            "auc": normalize_returns(columns["mean_return"], self.cell.scores),
            "normalised_return": normalize_returns(columns["final_return"], self.cell.scores),
        }

    def _compute_run_measures(self, run: Run, efficiency: dict[str, float]) -> dict[str, Any]:
        """Return `run`'s measures by name. A diverged run gets the worst return for the rest of its budget."""
        row = {name: getattr(run, name) for name in RECORDED_MEASURES}
        area, covered_steps = efficiency.get("area", 0.0), efficiency.get("area_steps", 0.0)
        if run.diverged:
            remaining_steps = max(self.cell.steps - covered_steps, 0)
            mean_return = (area + remaining_steps * self.worst) / (covered_steps + remaining_steps)
            return row | {"final_return": self.worst, "mean_return": mean_return}
        is_complete = run.status == "finished" and covered_steps
        return row | efficiency | {"mean_return": area / covered_steps if is_complete else math.nan}

    def get_final_values(self, measure: str) -> Floats:
        """Return `measure` for each finished or diverged run, with NaN where it is missing."""
        return self.measures[measure][[records.is_final(run) for run in self.runs]]

    def get_scores(self, measure: str) -> Floats:
        """Return the values of `measure` over the finished and diverged runs, without NaN."""
        values = self.get_final_values(measure)
        return values[~np.isnan(values)]

    def get_capped_steps(self, measure: str, budget: int | None = None) -> Floats:
        """Return the step count `measure` for each finished or diverged run, with `budget` as cap and for NaN."""
        return np.fmin(self.get_final_values(measure), budget or self.cell.steps)

    def compute_step_bounds(self, measure: str, budget: int) -> tuple[Floats, Floats]:
        """Return lower and upper bounds on each run's true step count `measure`, capped at `budget`.

        The recorded value is only an upper bound, since a run is not measured at every step.
        """
        latest = self.get_final_values(measure)
        if measure == "steps_to_threshold":
            evaluation_interval = self.cell.steps // records.EVALUATION_POINTS
            earliest = np.minimum(self.get_final_values("last_unsolved"), latest - evaluation_interval) + 1
        else:  # all of a run's environments step at once
            earliest = latest - self.cell.settings.get("num_envs", 1) + 1
        return np.fmin(earliest, budget), np.fmin(latest, budget)

    @functools.cached_property
    def throughput(self) -> dict[str, Any]:
        return compute_cell_throughput(self.stacks)

    @property
    def conditions(self) -> str:
        """The hardware, stack size and concurrency, which must be equal for timings to be comparable."""
        return "{hardware}; stacks of {stack_size}; {concurrent_jobs} at once".format(**self.throughput)

    def compute_summary(self, has_success: bool) -> dict[str, Any]:
        """Return the measures aggregated over seeds. `has_success` is whether any run on the task succeeded."""
        statuses = [run.status for run in self.runs]
        row: dict[str, Any] = {
            "seeds": len(self.runs),
            **{status: statuses.count(status) for status in ("finished", "interrupted", "failed")},
            "diverged": sum(run.diverged for run in self.runs),
        }
        for name in ("final_return", "normalised_return", "auc"):
            row |= _make_estimate_columns(name, estimates.estimate_iqm(self.get_scores(name)))
        has_threshold = self.cell.scores.threshold is not None
        for share_column, name, is_defined in (
            ("share_solved", "steps_to_threshold", has_threshold),
            ("share_succeeded", "steps_to_first_success", has_success),
        ):
            share = mean_steps = estimates.Estimate()
            if is_defined and self.final_runs:
                interval = estimates.compute_wilson_interval(len(self.get_scores(name)), len(self.final_runs))
                share = estimates.Estimate(*map(float, interval))
                mean_steps = estimates.estimate_mean(self.get_capped_steps(name))
            row |= _make_estimate_columns(share_column, share) | _make_estimate_columns(name, mean_steps)
        row["threshold_confirmed"] = has_threshold and not self.unconfirmed
        for name in (
            "seconds_to_threshold",
            "episodes_to_threshold",
            "episodes_to_first_success",
            "episodes_to_learn",
        ):
            row[f"median_{name}"] = self._compute_censored_median(name)
        for name in ("coverage", "max_position", "final_length"):
            row[name] = estimates.estimate_mean(self.get_scores(name)).value
        return row | self.throughput

    def _compute_censored_median(self, measure: str) -> float:
        """Return the median of `measure`, counting missing values as infinite, or NaN if that is infinite.

        Seconds and episodes have no budget to cap them at, so they have no mean.
        """
        values = np.nan_to_num(self.get_final_values(measure), nan=np.inf)
        median = float(np.median(values)) if len(values) else math.inf
        return median if math.isfinite(median) else math.nan


def _make_estimate_columns(name: str, estimate: estimates.Estimate) -> dict[str, float]:
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
