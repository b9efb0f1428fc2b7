"""Reads CleanRL's training episodes from TensorBoard event files."""

import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from curiobench.reports.data.records import ResultError
from curiobench.reports.data.run_log import CLEANRL, Episode, RunLog

RETURN_TAG, LENGTH_TAG = "charts/episodic_return", "charts/episodic_length"
# A file whose first episode ends after this many of the run's longest intervals between episodes is no new run.
_RESUME_INTERVAL_COUNT = 3


@dataclass
class _EventFile:
    path: Path
    start_time: float = math.inf
    purge_step: float = math.inf  # earlier files' events from this step on are obsolete
    episodes: list[Episode] = field(default_factory=list)
    hyperparameters: dict[str, str] = field(default_factory=dict)
    tags: set[str] = field(default_factory=set)


def read_tensorboard_runs(paths: Sequence[Path], is_explicit: bool) -> list[RunLog]:
    """Read the runs in `paths`, which share a directory. It has several only if the user named each file."""
    event_files = sorted(map(_read_event_file, paths), key=lambda event_file: event_file.start_time)
    directory = paths[0].parent
    runs: list[RunLog] = []
    for event_file in event_files:
        if runs and (resume_step := _find_resume_step(runs[-1], event_file)) is not None:
            runs[-1] = _append_event_file(runs[-1], event_file, resume_step)
        elif runs and not is_explicit:
            raise ResultError(
                f"{directory}: {event_file.path.name} starts another run at step"
                f" {event_file.episodes[0].end_step:,}: give each run a directory, or name the event files"
            )
        else:
            path = event_file.path if is_explicit else directory
            empty_run = RunLog(path, CLEANRL, event_file.start_time, [], None)
            runs.append(_append_event_file(empty_run, event_file, 0))
    if not runs[0].episodes:
        tags = {tag for event_file in event_files for tag in event_file.tags}
        raise ResultError(f"{directory} has no {RETURN_TAG}{_describe_return_tags(tags)}")
    return runs


def _describe_return_tags(tags: set[str]) -> str:
    if "rollout/ep_rew_mean" in tags:
        return ", only Stable-Baselines3's running mean rollout/ep_rew_mean: import the monitor files"
    return_tags = sorted(tag for tag in tags if re.search("return|rew", tag, re.IGNORECASE))
    listing = f", only {', '.join(map(repr, return_tags[:5]))}" if return_tags else ""
    return f"{listing}: log each episode's return, not an average, under that tag"


def _find_resume_step(run: RunLog, event_file: _EventFile) -> float | None:
    """Return the step from which `event_file` replaces the episodes of `run`, or None if it is another run."""
    if not (run.episodes and event_file.episodes):
        return event_file.purge_step
    first_step = event_file.episodes[0].end_step
    if first_step >= event_file.purge_step:
        return event_file.purge_step
    if event_file.hyperparameters.get("seed") not in (None, run.hyperparameters.get("seed")):
        return None
    end_steps = [0, *(episode.end_step for episode in run.episodes)]
    max_interval = max(end - start for start, end in itertools.pairwise(end_steps))
    return first_step if first_step > min(end_steps[-1], _RESUME_INTERVAL_COUNT * max_interval) else None


def _append_event_file(run: RunLog, event_file: _EventFile, resume_step: float) -> RunLog:
    episodes = [episode for episode in run.episodes if episode.end_step < resume_step]
    downtime = event_file.start_time - (episodes[-1].end_time if episodes else run.start_time)
    episodes += [episode._replace(end_time=episode.end_time - downtime) for episode in event_file.episodes]
    hyperparameters = run.hyperparameters | event_file.hyperparameters
    env_id = hyperparameters.get("env_id") or hyperparameters.get("gym_id")
    if run.env_id not in (None, env_id):
        raise ResultError(
            f"{run.path} has events of {run.env_id!r} and {env_id!r}: give each run a directory"
        )
    return replace(run, episodes=episodes, env_id=env_id, hyperparameters=hyperparameters)


def _read_event_file(path: Path) -> _EventFile:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ImportError:
        raise ResultError("reading TensorBoard logs needs `pip install 'curiobench[tensorboard]'`") from None

    event_file = _EventFile(path)
    episodes: list[Episode] = []
    lengths_by_step: dict[int, deque[float]] = defaultdict(deque)
    for event in LegacyEventFileLoader(str(path.resolve())).Load():
        event_file.start_time = min(event_file.start_time, event.wall_time)
        if event.HasField("session_log") and event.session_log.status == event.session_log.START:
            event_file.purge_step = min(event_file.purge_step, event.step)
            episodes = [episode for episode in episodes if episode.end_step < event.step]
        for value in event.summary.value:
            event_file.tags.add(value.tag)
            if value.tag in ("hyperparameters", "hyperparameters/text_summary"):
                # A Markdown table, with a header row.
                table = b"".join(value.tensor.string_val).decode(errors="replace")
                event_file.hyperparameters = dict(re.findall(r"^\|(\w+)\|(.*)\|$", table, re.MULTILINE)[1:])
            elif value.tag == LENGTH_TAG:
                lengths_by_step[event.step].append(_decode_scalar(value))
            elif value.tag == RETURN_TAG:
                if not math.isfinite(episode_return := _decode_scalar(value)):
                    raise ResultError(f"{path}: {RETURN_TAG} at step {event.step:,} is not a finite scalar")
                if episodes and event.step < episodes[-1].end_step:
                    raise ResultError(
                        f"{path}: the step of {RETURN_TAG} decreases from {episodes[-1].end_step:,} to"
                        f" {event.step:,}: log one run to a file, with its global step"
                    )
                episodes.append(Episode(event.step, event.wall_time, episode_return, math.nan))
    for episode in episodes:
        lengths = lengths_by_step.get(episode.end_step)
        event_file.episodes.append(episode._replace(length=lengths.popleft()) if lengths else episode)
    return event_file


def _decode_scalar(value: Any) -> float:
    """Return the number in a Summary.Value, or NaN. An unset `simple_value` would read as 0."""
    from tensorboard.util.tensor_util import make_ndarray

    if value.HasField("simple_value"):
        return float(value.simple_value)
    if (
        value.HasField("tensor")
        and (array := make_ndarray(value.tensor)).size == 1
        and array.dtype.kind in "fiu"
    ):
        return float(array.item())
    return math.nan
