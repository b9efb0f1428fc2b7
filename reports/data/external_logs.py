"""Finds the distinct training runs among the logs of Stable-Baselines3 and CleanRL."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.monitor_runs import MonitorLayout, get_name_pattern, read_monitor_runs
from curiobench.reports.data.records import ResultError
from curiobench.reports.data.run_log import RunLog
from curiobench.reports.data.tensorboard_runs import read_tensorboard_runs

_EVALUATION_NAME = re.compile(r"(?<![a-z])(eval|(test|testing|val|valid|validation)(?![a-z]))", re.IGNORECASE)


def read_logs(
    input_paths: Sequence[Path], layout: MonitorLayout | None = None, budget: int | None = None
) -> tuple[list[RunLog], list[str]]:
    """Return the runs in or below `input_paths`, and a warning for everything that was skipped."""
    runs: list[RunLog] = []
    try:
        log_files = [path for input_path in input_paths for path in _find_log_files(input_path)]
        # The same file can be reached through several input paths or links.
        log_files = [paths[0] for paths in group_by(log_files, Path.resolve).values()]
        evaluation_paths = _find_evaluation_paths([path for path in log_files if not _is_event_file(path)])
        training_files = [path for path in log_files if path not in evaluation_paths]
        file_groups = group_by(training_files, lambda path: (path.parent.resolve(), _is_event_file(path)))
        for paths in file_groups.values():
            is_explicit = set(paths) <= set(input_paths)
            if _is_event_file(paths[0]):
                runs += read_tensorboard_runs(paths, is_explicit)
            else:
                runs += read_monitor_runs(paths, is_explicit, layout, budget)
    except OSError as error:
        raise ResultError(f"cannot read {error.filename}: {error.strerror}") from error
    runs, duplicate_warnings = _remove_duplicates(runs)
    run_warnings = [warning for run in runs for warning in run.warnings]
    return runs, [*_format_evaluation_warnings(evaluation_paths), *duplicate_warnings, *run_warnings]


def _is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


def _find_log_files(input_path: Path) -> list[Path]:
    if input_path.is_file():
        return [input_path]
    if not input_path.is_dir():
        raise ResultError(f"{input_path} does not exist")
    # Monitor files take precedence, since Stable-Baselines3's TensorBoard logs have only running means.
    for pattern in ("*monitor.csv", "*tfevents*"):
        # Hidden files and spreadsheets' lock files (~$) are not logs.
        if paths := [path for path in input_path.rglob(pattern) if not path.name.startswith((".", "~$"))]:
            return sorted(paths, key=_get_natural_sort_key)
    raise ResultError(f"{input_path} contains no *monitor.csv files and no TensorBoard logs")


def _get_natural_sort_key(path: Path) -> list[str]:
    """Return a key by which seed10 follows seed9."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(20), part) for part in path.parts]


def _find_evaluation_paths(monitor_paths: Sequence[Path]) -> dict[Path, str]:
    """Map each file to the part of its path that marks it as an evaluation log, unless that holds for all files."""
    absolute_parts = [path.absolute().parts for path in monitor_paths]
    common_depth = len([*takewhile(lambda names: len(set(names)) == 1, zip(*absolute_parts, strict=False))])
    evaluation_paths = {
        path: name
        for path, parts in zip(monitor_paths, absolute_parts, strict=True)
        if (name := next(filter(_EVALUATION_NAME.search, parts[common_depth:]), None))
    }
    return evaluation_paths if len(evaluation_paths) < len(monitor_paths) else {}


def _format_evaluation_warnings(evaluation_paths: Mapping[Path, str]) -> list[str]:
    return [
        f"skipped {path}, since the name {name!r} marks an evaluation log: rename it if it is a training run"
        for path, name in evaluation_paths.items()
    ]


def _remove_duplicates(runs: Sequence[RunLog]) -> tuple[list[RunLog], list[str]]:
    """Of each set of duplicates, keep the run with the most episodes, or else the first."""
    distinct_runs: dict[int, RunLog] = {}
    warnings = []
    for index, run in sorted(enumerate(runs), key=lambda item: -len(item[1].episodes)):
        if original := next((other for other in distinct_runs.values() if _is_duplicate(run, other)), None):
            warnings.append(f"skipped {run.path}, which duplicates the episodes of {original.path}")
        else:
            distinct_runs[index] = run
    return [distinct_runs[index] for index in sorted(distinct_runs)], warnings


def _is_duplicate(run: RunLog, original: RunLog) -> bool:
    """Return whether `run` is a copy of `original`, possibly made during training, or a deterministic rerun."""
    if not run.episodes or (run.env_id, run.hyperparameters) != (original.env_id, original.hyperparameters):
        return False
    if "seed" in run.hyperparameters and all(
        (episode.end_step, episode.episode_return) == (other.end_step, other.episode_return)
        for episode, other in zip(run.episodes, original.episodes, strict=False)
    ):
        return True
    if (
        run.path.is_file()
        and len({(log.path.parent, get_name_pattern(log.path)) for log in (run, original)}) == 1
    ):
        return False  # the user declared these numbered files to be separate runs
    # Returns and lengths do not suffice: all runs that never solve MountainCar have the same ones.
    return run.start_time == original.start_time and _get_episode_keys(run) <= _get_episode_keys(original)


def _get_episode_keys(run: RunLog) -> set[tuple[int, float, float]]:
    return {(episode.end_step, episode.end_time, episode.episode_return) for episode in run.episodes}
