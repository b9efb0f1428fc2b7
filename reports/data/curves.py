"""Reads a cell's curves, and computes sample-efficiency measures from them."""

import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from curiobench.reports.data.records import ResultError, Run, Scores
from curiobench.reports.statistics.estimates import Floats

# Present in every table of curves, whether measured or not.
COLUMNS = ["seed", "steps", "seconds", "episodes", "train_return", "eval_return"]
LATE_BUDGET_FRACTION = 0.9  # episodes that end after this fraction of the budget measure final performance


def read_curves(runs_by_record: Mapping[Path, Mapping[int, Run]]) -> pd.DataFrame:
    """Return the curves of the runs in `runs_by_record` (record path, then seed), sorted by seed and steps."""
    try:
        return _parse_curve_files(runs_by_record)
    except (OSError, ValueError) as error:
        if len(runs_by_record) > 1:
            for path, runs_by_seed in runs_by_record.items():
                read_curves({path: runs_by_seed})  # raises with the path of the corrupt file
        path = next(iter(runs_by_record)).with_suffix(".csv")
        reason = str(error).strip().partition("\n")[0]
        raise ResultError(f"{path} is damaged ({reason}): restore it, or delete it and its .json") from error


def _parse_curve_files(runs_by_record: Mapping[Path, Mapping[int, Run]]) -> pd.DataFrame:
    # pandas takes milliseconds a call and a cell may have thousands of stacks, so files with equal headers
    # are concatenated.
    lines_by_header: dict[bytes, list[bytes]] = defaultdict(list)
    for path, runs_by_seed in runs_by_record.items():
        data = path.with_suffix(".csv").read_bytes()
        if not data.startswith(b"seed,steps,seconds") or not data.endswith(b"\n"):
            raise ValueError("the header or the final newline is missing")
        header, *lines = data.splitlines()
        lines_by_header[header] += [line for line in lines if int(line.partition(b",")[0]) in runs_by_seed]
        # A finished run's last row is at its last step. These rows come last, so a truncated file lacks one.
        for run in runs_by_seed.values():
            if run.status == "finished" and data.rfind(b"\n%d,%d," % (run.seed, run.steps)) < 0:
                raise ValueError(f"the last row of seed {run.seed} is missing")
    parts = [
        pd.read_csv(io.BytesIO(b"\n".join([head, *body])), dtype=float)
        for head, body in lines_by_header.items()
    ]
    table = pd.concat(parts) if parts else pd.DataFrame()
    table = table.reindex(columns=list(dict.fromkeys([*COLUMNS, *table.columns])))
    table = table.replace([np.inf, -np.inf], np.nan).astype({"seed": "int64", "steps": "int64"})
    return table.sort_values(["seed", "steps"], ignore_index=True)


def normalize_returns(returns: Floats, scores: Scores) -> Floats:
    """Rescale `returns` so that `scores.random` is 0 and `scores.reference` is 1. Return NaN if that is undefined."""
    if scores.random is None or scores.reference is None or scores.random == scores.reference:
        return np.full_like(returns, np.nan)
    return (returns - scores.random) / (scores.reference - scores.random)


def compute_efficiency(
    curves: pd.DataFrame, column: str, threshold: float | None, confirmed_steps: Mapping[int, int | None]
) -> dict[int, dict[str, float]]:
    """Map each seed to the area under its `column` curve, and its steps, seconds and episodes to `threshold`.

    A seed is solved at its value in `confirmed_steps` or, if it has none, at its first point that reaches `threshold`.
    Each point represents the interval of steps that ends at it, so no value is assumed for step 0.
    """
    table = curves[["seed", "steps", "seconds", "episodes", column]].to_numpy(dtype=float)
    seeds, start_indices = np.unique(table[:, 0], return_index=True)
    measures_by_seed: dict[int, dict[str, float]] = {}
    for seed, rows in zip(seeds.astype(int).tolist(), np.split(table, start_indices)[1:], strict=True):
        _, steps, seconds, episodes, returns = rows.T
        is_measured = ~np.isnan(returns)
        measures = measures_by_seed[seed] = {}
        if is_measured.any():
            measures["area"] = returns[is_measured] @ np.diff(steps[is_measured], prepend=0)
            measures["area_steps"] = steps[is_measured][-1]
        is_solved = (
            steps == confirmed_steps[seed]
            if seed in confirmed_steps
            else returns >= (np.inf if threshold is None else threshold)
        )
        if is_solved.any():
            solved_index = np.argmax(is_solved)
            measures |= {
                "steps_to_threshold": steps[solved_index],
                "seconds_to_threshold": seconds[solved_index],
                "episodes_to_threshold": episodes[solved_index],
                "last_unsolved": steps[:solved_index][is_measured[:solved_index]].max(initial=0),
            }
    return measures_by_seed


def compute_late_means(curves: pd.DataFrame, column: str, budget: int) -> dict[int, float]:
    """Map each seed to the mean of `column` over the training episodes that ended in the last tenth of `budget`.

    Seeds without such an episode are omitted.
    """
    if column not in curves:
        return {}
    seed, steps, episodes, values = curves[["seed", "steps", "episodes", column]].to_numpy(float).T
    episode_counts = np.where(np.diff(seed, prepend=np.nan) == 0, np.diff(episodes, prepend=0), episodes)
    is_late = (steps > LATE_BUDGET_FRACTION * budget) & ~np.isnan(values)
    seeds, seed_indices = np.unique(seed[is_late].astype(int), return_inverse=True)
    totals = np.bincount(seed_indices, (values * episode_counts)[is_late])
    means = totals / np.bincount(seed_indices, episode_counts[is_late])
    return dict(zip(seeds.tolist(), means.tolist(), strict=True))
