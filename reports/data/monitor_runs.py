"""Decides which monitor files of a directory are the environments of one vectorised run."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from curiobench.reports.data.curves import LATE_BUDGET_FRACTION
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.monitor_csv import read_monitor_file
from curiobench.reports.data.records import ResultError
from curiobench.reports.data.run_log import RunLog

MonitorLayout = Literal["envs", "runs"]

_ENV_INDEX = re.compile(r"(?:env|rank|worker|monitor)?[_-]?(\d+)[._]?monitor\.csv")
# Monitor also counts the steps that wrappers take in a reset, so the environments' counts drift apart.
_STEP_DRIFT_TOLERANCE = 1.05
_LAYOUT_HINT = (
    "pass --monitor-files envs if they are one vectorised run, or --monitor-files runs if each is a run"
)
# RL Zoo dumps an OrderedDict with a Python tag, which no safe YAML loader accepts.
_ZOO_ENTRY = re.compile(r"^[- ] - - (\w+)\n((?:    .*\n)+)", re.MULTILINE)


def read_monitor_runs(
    paths: Sequence[Path], is_explicit: bool, layout: MonitorLayout | None, budget: int | None
) -> list[RunLog]:
    """Read the runs in `paths`, which share a directory. `is_explicit` means that the user named each file."""
    hyperparameters = _read_zoo_hyperparameters(paths[0].parent)
    logs = [replace(read_monitor_file(path), hyperparameters=hyperparameters) for path in paths]
    if layout:
        return logs if layout == "runs" else [_merge_envs(logs)]
    if not is_explicit:
        _check_vectorised(logs, budget)
        return [_merge_envs(logs)]
    runs = []
    for group in group_by(logs, lambda log: get_name_pattern(log.path)).values():
        _check_no_env_omitted(group)
        has_concurrent_pair = any(map(_is_concurrent, itertools.combinations(group, 2)))
        if has_concurrent_pair and "seed" not in group[0].path.name.lower():
            _check_vectorised(group, budget)
            runs.append(_merge_envs(group))
        else:
            runs += group
    return runs


def get_name_pattern(path: Path) -> str:
    return re.sub(r"\d+", "#", path.name)


def _merge_envs(logs: Sequence[RunLog]) -> RunLog:
    """Merge `logs` into one run. Environments step together, so step n of one is step n * len(logs) of the run."""
    if len({log.env_id for log in logs}) > 1:
        raise ResultError(
            f"the monitor files in {logs[0].path.parent} differ in env_id: import one task's files"
        )
    episodes = (
        episode._replace(end_step=episode.end_step * len(logs)) for log in logs for episode in log.episodes
    )
    return replace(
        logs[0],
        path=logs[0].path.parent,
        episodes=sorted(episodes),
        warnings=[warning for log in logs for warning in log.warnings],
    )


def _check_vectorised(logs: Sequence[RunLog], budget: int | None) -> None:
    if len(logs) == 1:
        return
    if not _is_lockstep(logs):
        cause = "they differ in env_id, or were not stepped together"
    elif not _has_env_indices([log.path for log in logs]):
        cause = "their names are not consecutive indices such as 0.monitor.csv and 1.monitor.csv"
    elif budget and all(
        log.episodes and LATE_BUDGET_FRACTION < log.episodes[-1].end_step / budget < 1 / LATE_BUDGET_FRACTION
        for log in logs
    ):
        cause = f"each file alone has the {budget:,} steps of the budget"
    else:
        return
    raise ResultError(
        f"the {len(logs)} monitor files in {logs[0].path.parent} are ambiguous, since {cause}: {_LAYOUT_HINT}"
    )


def _check_no_env_omitted(logs: Sequence[RunLog]) -> None:
    """Reject `logs` if they are a subset of a vectorised run's files, which would undercount its steps."""
    directory, name_pattern = logs[0].path.parent, get_name_pattern(logs[0].path)
    siblings = [path for path in directory.glob("*monitor.csv") if get_name_pattern(path) == name_pattern]
    if (
        len(siblings) > len(logs)
        and _has_env_indices(siblings)
        and _is_lockstep([*map(read_monitor_file, siblings)])
    ):
        raise ResultError(
            f"{logs[0].path} is one of the {len(siblings)} environments of a vectorised run: import {directory},"
            " or pass --monitor-files runs if each file is a run"
        )


def _has_env_indices(paths: Sequence[Path]) -> bool:
    indices = sorted(int(match[1]) for path in paths if (match := _ENV_INDEX.fullmatch(path.name)))
    return len(indices) == len(paths) and indices == list(range(indices[0], indices[0] + len(paths)))


def _is_concurrent(logs: Sequence[RunLog]) -> bool:
    """Return whether `logs` have one env_id and overlap in time."""
    first_end_time = min((log.episodes[-1].end_time for log in logs if log.episodes), default=math.inf)
    return len({log.env_id for log in logs}) == 1 and max(log.start_time for log in logs) <= first_end_time


def _is_lockstep(logs: Sequence[RunLog]) -> bool:
    """Return whether `logs` are concurrent and have similar step counts at every time."""
    episodes = sorted((e for log in logs for e in log.episodes), key=lambda e: (e.end_time, e.end_step))
    step_margin = 2 * max((episode.length for episode in episodes), default=0)
    max_steps = itertools.accumulate((episode.end_step for episode in episodes), max)
    return _is_concurrent(logs) and all(
        max_step <= _STEP_DRIFT_TOLERANCE * episode.end_step + step_margin
        for episode, max_step in zip(episodes, max_steps, strict=True)
    )


def _read_zoo_hyperparameters(run_directory: Path) -> dict[str, str]:
    """Return the algorithm, env_kwargs and hyperparameters that RL Zoo saves in a subdirectory named after the task."""
    hyperparameters = {}
    for path in sorted([*run_directory.glob("*/args.yml"), *run_directory.glob("*/config.yml")]):
        for name, value in _ZOO_ENTRY.findall(path.read_text(encoding="utf-8", errors="replace")):
            if path.name == "config.yml" or name in ("algo", "env_kwargs"):
                hyperparameters[name] = " ".join(value.split()).removeprefix("- ")
    return hyperparameters
