"""Records a stack's learning curves during training, and builds the record of each run."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from curiobench.algos.runtime.training_stack import TrainingStack
from curiobench.algos.stack import Metrics
from curiobench.bench.training.jobs import Row
from curiobench.reports.data.records import Run, Timings


@dataclass
class TrainingLog:
    """The non-tensor state of a checkpoint. The field names are its JSON keys."""

    rows: list[tuple[int, Row]] = field(default_factory=list)  # each with the index of its run
    logged_steps: int = 0
    totals: list[list[float]] = field(default_factory=list)  # of `EpisodeStatistics`, at the last log point
    diverged_at: dict[int, int] = field(default_factory=dict)  # by seed index
    timings: Timings = field(default_factory=Timings)
    resumed_at: list[int] = field(default_factory=list)
    earlier_conditions: list[dict[str, str]] = field(default_factory=list)
    first_weights: list[float] = field(default_factory=list)  # each seed's initial sum of absolute weights
    compiled: bool = False
    peak_memory: int = 0
    truncated_at: int | None = None  # as in `StackRecord`

    def has_passed_point(self, stack: TrainingStack, point_count: int) -> bool:
        """Return whether `stack` has passed one of `point_count` evenly spaced points since the last logged row."""
        return stack.steps * point_count // stack.budget > self.logged_steps * point_count // stack.budget

    def append_rows(
        self, stack: TrainingStack, snapshot: dict[str, Tensor], metrics: Metrics, seconds: float
    ) -> list[tuple[int, Row]]:
        """Append and return a row for each seed, except those that have diverged to non-finite weights."""
        seeds, episode_statistics = stack.seeds, stack.episode_statistics
        episode_statistics.flush_deferred_steps()
        previous_totals = torch.tensor(self.totals or 0, dtype=torch.float64)
        totals = episode_statistics.totals.cpu()
        episodes, returns, lengths, reward_sum = (totals - previous_totals).unbind(1)
        columns = {
            "episodes": totals[:, 0],
            "train_return": returns / episodes,
            "episode_length": lengths / episodes,
            "extrinsic_reward": reward_sum / (stack.steps - self.logged_steps),
            "max_position": episode_statistics.max_position,
            **({"coverage": episode_statistics.visited.mean(1)} if stack.task.axes else {}),
        }
        values = {name: column.expand(len(seeds)).tolist() for name, column in (metrics | columns).items()}
        are_weights_finite = torch.ones(len(seeds), dtype=torch.bool)
        for tensor in snapshot.values():
            are_weights_finite &= tensor.reshape(len(seeds), -1).isfinite().all(1).cpu()

        rows: list[tuple[int, Row]] = []
        for index, (seed, is_finite) in enumerate(zip(seeds, are_weights_finite.tolist(), strict=True)):
            if not is_finite:
                self.diverged_at.setdefault(index, stack.steps)
            if index not in self.diverged_at:
                row = {name: round_significant_digits(column[index]) for name, column in values.items()}
                row |= {"seed": seed, "steps": stack.steps, "seconds": round_significant_digits(seconds)}
                rows.append((index, row))
        self.rows += rows
        self.logged_steps, self.totals = stack.steps, totals.tolist()
        return rows

    def build_runs(self, stack: TrainingStack, final_returns: list[float] | None) -> list[Run]:
        """Return a `Run` for each seed. Those that have not diverged are finished if `final_returns` is given."""
        episode_statistics, runs = stack.episode_statistics, []
        episode_statistics.flush_deferred_steps()
        columns = (
            episode_statistics.totals[:, 0],
            episode_statistics.first_success,
            episode_statistics.visited.int(),
            episode_statistics.max_position,
            episode_statistics.episodes_to_learn,
        )
        values_by_seed = zip(*(column.tolist() for column in columns), strict=True)
        for index, (episodes, first_success, visited, max_position, episodes_to_learn) in enumerate(
            values_by_seed
        ):
            seed = stack.seeds[index]
            run = Run(seed=seed, status="interrupted", steps=self.diverged_at.get(index, stack.steps))
            if index in self.diverged_at:
                run.status, run.diverged = "failed", True
                run.error = f"diverged: its weights were NaN or infinite by step {run.steps:,}"
            elif final_returns is not None:
                run.status, run.final_return = "finished", final_returns[index]
            if first_success[0] <= run.steps:
                run.steps_to_first_success, run.episodes_to_first_success = map(int, first_success)
            if stack.task.success_share:
                has_learned = math.isfinite(episodes_to_learn) and not run.diverged
                run.episodes_to_learn = int(episodes_to_learn) if has_learned else None
                # bsuite's limit: about the number of episodes needed to try every action sequence once.
                episode_limit = 2**stack.task.time_limit + 100
                run.learned = (
                    has_learned and episodes_to_learn < episode_limit and episodes_to_learn <= 10_000
                )
            if stack.task.axes:
                run.coverage, run.visited = sum(visited) / len(visited), "".join(map(str, visited))
            run.episodes, run.max_position = int(episodes), round_significant_digits(max_position)
            runs.append(run)
        return runs


def round_significant_digits(value: float) -> float | None:
    """Round `value` to six significant digits to keep files small. Integers stay exact; NaN and inf become None."""
    if not math.isfinite(value):
        return None
    return int(value) if value == int(value) else float(f"{value:.6g}")
