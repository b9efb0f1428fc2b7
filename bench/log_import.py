"""Converts the logs of Stable-Baselines3 and CleanRL to a results directory."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from curiobench.bench.experiment.expansion import expand_experiment
from curiobench.bench.experiment.identity import assign_cell_id
from curiobench.bench.experiment.parsing import parse_count
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.envs.tasks.atari import AtariTask
from curiobench.envs.tasks.registry import TASKS
from curiobench.reports.data import labels, storage
from curiobench.reports.data.curves import LATE_BUDGET_FRACTION
from curiobench.reports.data.external_logs import read_logs
from curiobench.reports.data.monitor_runs import MonitorLayout
from curiobench.reports.data.records import LOG_POINTS, Entry, Manifest, Run, StackRecord
from curiobench.reports.data.run_log import STABLE_BASELINES, Episode, RunLog
from curiobench.reports.data.training_returns import to_training_return_cell

ATARI_FRAME_SKIP = 4  # the default of Stable-Baselines3's and CleanRL's wrappers
# Hyperparameters that may differ between the runs of one arm.
_PER_RUN_HYPERPARAMETER = re.compile(
    r"seed|cuda|track|capture_video|save_model|upload_model|hf_\w+|wandb_\w+"
)


def import_runs(
    log_paths: Sequence[Path],
    label: str,
    env: str,
    output_directory: Path,
    task_options: Mapping[str, Any],
    command: str,
    monitor_layout: MonitorLayout | None = None,
    frames_per_step: int | None = None,
) -> tuple[list[tuple[Path, Run]], list[str]]:
    """Write the runs as one arm, replacing any import of `label` on that task. Return them and the warnings."""
    if frames_per_step is not None and frames_per_step < 1:
        raise InputError(f"--frames-per-step must be at least 1, got {frames_per_step}")
    # Resolved like a trained arm, so that both get the same protocol and reference scores.
    (item,) = expand_experiment(
        "import", {"arm": [{"algo": "random", "envs": [env], "label": label, **task_options}]}, {}
    ).items
    if item.training_spec.error:
        raise InputError(f"{env} does not run: {item.training_spec.error.splitlines()[-1]}")
    base_cell, label = item.entry.cell, item.entry.arm
    requested_budget = base_cell.steps if "steps" in task_options else None
    logs, warnings = read_logs(log_paths, monitor_layout, requested_budget)
    _check_same_arm(logs)
    notes = _check_env_ids(logs, base_cell.env)
    frame_skips = [frames_per_step or _infer_frame_skip(log, base_cell.env) for log in logs]
    logs = [_convert_frames(log, frame_skip) for log, frame_skip in zip(logs, frame_skips, strict=True)]
    if not frames_per_step:
        warnings += dict.fromkeys(
            f"divided the monitor lengths of {log.env_id} by {frame_skip}, as make_atari_env needs: pass"
            " --frames-per-step 1 if no wrapper skipped frames"
            for log, frame_skip in zip(logs, frame_skips, strict=True)
            if frame_skip > 1 and log.library == STABLE_BASELINES and "NoFrameskip" not in str(log.env_id)
        )
    budget = requested_budget or _infer_budget(logs)

    runs, rows = [], []
    for seed, log, frame_skip in zip(_assign_seeds(logs), logs, frame_skips, strict=True):
        _check_reaches_budget(log, budget, frame_skip)
        curve = _compute_curve(log, budget).assign(seed=seed)
        runs.append(Run(seed=seed, status="finished", steps=budget, episodes=int(curve["episodes"].iloc[-1])))
        rows += [
            {str(column): None if pd.isna(value) else value for column, value in row.items()}
            for row in curve.to_dict("records")
        ]
    cell = msgspec.structs.replace(
        to_training_return_cell(base_cell),
        algo=logs[0].library,
        steps=budget,
        settings={name: value for name, value in base_cell.settings.items() if name in task_options},
        source=hash_texts(repr(rows)),
        code={part: value for part, value in base_cell.code.items() if part.startswith("environment")},
        notes=notes,
    )
    cell, current_time = assign_cell_id(cell), time.time()
    record = StackRecord(cell=cell, runs=runs, command=command, updated=current_time)
    storage.write_stack(storage.get_cell_directory(output_directory, cell) / "imported.json", record, rows)
    entry = Entry(arm=label, cell=cell, seeds=sorted(run.seed for run in runs))
    task_key = labels.to_canonical_json([cell.env, cell.protocol])
    manifest = Manifest(name=f"imported {label}", command=command, created=current_time, entries=[entry])
    storage.write_record(output_directory / "experiments" / f"{hash_texts(label, task_key)}.json", manifest)
    return [(log.path, run) for log, run in zip(logs, runs, strict=True)], warnings


def _check_same_arm(logs: Sequence[RunLog]) -> None:
    """Reject `logs` whose hyperparameters differ.

    CleanRL and RL Zoo write all experiments below one directory, and pooling them would inflate the variance.
    """
    configurations = [{"library": log.library} | log.hyperparameters for log in logs]
    for log, configuration in zip(logs, configurations, strict=True):
        for key in labels.find_differing_keys([configurations[0], configuration]):
            if not _PER_RUN_HYPERPARAMETER.fullmatch(key):
                raise InputError(
                    f"{logs[0].path} and {log.path} differ in {key}, so they are not one arm: import them separately"
                )


def _check_env_ids(logs: Sequence[RunLog], env: str) -> list[str]:
    """Reject a log of another task than `env`. Return report notes for missing ids, and other ids of the task."""
    expected_id, notes = env.rpartition(":")[2], []
    for log in logs:
        if log.env_id is None:
            notes.append(
                "Its logs have no env_id. If one file contains several environments, as VecMonitor's does, its"
                " step counts omit the episodes that were still running."
            )
        elif (logged_id := log.env_id.rpartition(":")[2]) != expected_id:
            if logged_id in TASKS or _normalize_env_id(logged_id) != _normalize_env_id(expected_id):
                raise InputError(f"{log.path} is a run on {log.env_id!r}, not on {env}")
            notes.append(f"It ran on {log.env_id}, which may differ from {env}.")
    return list(dict.fromkeys(notes))


def _normalize_env_id(env_id: str) -> str:
    """Remove the namespace, version, case and punctuation, in which ALE, Shimmy and EnvPool differ."""
    return re.sub(r"^\w+/|(NoFrameskip|Deterministic)?-v\d+$|[-_]", "", env_id).lower()


def _infer_frame_skip(log: RunLog, env: str) -> int:
    """Return the logged steps per agent step. On ALE, episodes are measured inside the frame skip wrapper."""
    logged_id = (log.env_id or "").rpartition(":")[2]
    is_atari = isinstance(TASKS.get(env), AtariTask) or re.search(r"ALE/|NoFrameskip", env)
    if is_atari and log.library == STABLE_BASELINES and not log.start_time:
        raise InputError(
            f"{log.path} has no metadata, so column l can count frames or steps: pass --frames-per-step"
            f" {ATARI_FRAME_SKIP} for make_atari_env, or 1 for VecMonitor"
        )
    # EnvPool's ids, such as Pong-v5, and VecMonitor, which logs no id, count agent steps.
    return ATARI_FRAME_SKIP if is_atari and re.search(r"^ALE/|-v[04]$|NoFrameskip", logged_id) else 1


def _convert_frames(log: RunLog, frame_skip: int) -> RunLog:
    """Return `log` with its frame counts converted to agent steps."""
    # A monitor file's steps are sums of lengths, whereas CleanRL logs the agent's step.
    step_divisor = frame_skip if log.library == STABLE_BASELINES else 1
    episodes = [
        episode._replace(end_step=episode.end_step // step_divisor, length=episode.length / frame_skip)
        for episode in log.episodes
    ]
    return replace(log, episodes=episodes)


def _infer_budget(logs: Sequence[RunLog]) -> int:
    if total_timesteps := logs[0].hyperparameters.get("total_timesteps"):
        return parse_count(total_timesteps.removesuffix(".0"))
    return max([1, *(log.episodes[-1].end_step for log in logs if log.episodes)])


def _assign_seeds(logs: Sequence[RunLog]) -> list[int]:
    """Return the logged seeds if they are distinct, and otherwise the runs' indices."""
    seed_texts = [log.hyperparameters.get("seed", "") for log in logs]
    seeds = [int(text) for text in seed_texts if re.fullmatch(r"[0-9]{1,9}", text)]
    return seeds if len(set(seeds)) == len(logs) else list(range(len(logs)))


def _check_reaches_budget(log: RunLog, budget: int, frame_skip: int) -> None:
    if any(LATE_BUDGET_FRACTION * budget < episode.end_step <= budget for episode in log.episodes):
        return
    detail = f"its last ended at step {log.episodes[-1].end_step:,}" if log.episodes else "it has no episodes"
    flags = "--steps"
    if frame_skip > 1 and log.library == STABLE_BASELINES:
        detail, flags = f"{detail}, at {frame_skip} frames per step", "--steps or --frames-per-step"
    raise InputError(
        f"{log.path} has no episode in the last tenth of {budget:,} steps ({detail}): omit it, or set {flags}"
    )


def _compute_curve(log: RunLog, budget: int) -> pd.DataFrame:
    """Return, at evenly spaced steps, the means of the episodes that ended since the previous point."""
    episodes = pd.DataFrame(log.episodes, columns=Episode._fields)
    episodes = episodes[episodes["end_step"] <= budget]
    # Rounding down puts a point on the last step before the final tenth, so no interval spans that boundary.
    point_steps = {budget * index // LOG_POINTS for index in range(1, LOG_POINTS + 1)} - {0}
    points = pd.Index(sorted(point_steps), name="steps")
    intervals = episodes.groupby(points[points.searchsorted(episodes["end_step"])])
    seconds = (intervals["end_time"].max() - log.start_time).clip(lower=0)
    columns = {
        "seconds": seconds.reindex(points, fill_value=0).cummax().round(3),
        "episodes": intervals.size().reindex(points, fill_value=0).cumsum(),
        "train_return": intervals["episode_return"].mean(),
        "episode_length": intervals["length"].mean(),
    }
    return pd.DataFrame(columns, index=points).reset_index()
