"""Resolves an algorithm, a task and settings into a cell and its `TrainingSpec`."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from curiobench.algos.settings import EPISODE_STEPS
from curiobench.bench.experiment.identity import attach_code
from curiobench.bench.experiment.options import CELL_OPTIONS, TASK_OPTIONS, Options
from curiobench.bench.experiment.parsing import parse_kwargs
from curiobench.bench.experiment.settings import (
    build_config,
    find_inapplicable_settings,
    find_per_seed_fields,
    get_field_types,
)
from curiobench.bench.experiment.task_lookup import ResolvedTask, find_task
from curiobench.bench.experiment.training_spec import (
    RESERVED,
    TrainingSpec,
    get_bonus_setting_names,
    get_reward_metadata,
)
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.loader import Plugin
from curiobench.bench.plugins.metadata import PluginMetadata, read_metadata
from curiobench.envs.tasks.task import EnvError, Task
from curiobench.envs.tasks.withdrawn import check_offered
from curiobench.reports.data.records import Axis, Cell, Scores


def resolve_cell(
    algo: str, env: str, overrides: Mapping[str, Any], base_directory: Path = Path()
) -> TrainingSpec:
    """Return the `TrainingSpec` for training `algo` on `env`, with paths relative to `base_directory`.

    From lowest to highest precedence, values come from the default, the family preset, the task preset and
    `overrides`. Overrides that do not apply are ignored.
    """
    algorithm = loader.find_plugin("algorithm", algo, base_directory)
    if algorithm.name == "icm" or "bonus" in overrides:
        overrides = {"reward": "hybrid", **overrides}
    if algorithm.name == "icm":
        algorithm = loader.find_plugin("algorithm", "a2c")
    options = build_config(Options, overrides)
    resolved_task = find_task(env, options.backend, base_directory, parse_kwargs(options.env_kwargs))
    task = resolved_task.task
    try:
        check_offered(task)
    except EnvError as env_error:
        raise InputError(str(env_error)) from None
    bonus = loader.find_plugin("bonus", options.bonus, base_directory)

    learner_metadata, bonus_metadata = read_metadata(algorithm), read_metadata(bonus)
    encoder = None
    if str(overrides.get("encoder")).endswith(".py"):
        if "encoder" in get_field_types(learner_metadata.config):
            encoder = loader.find_plugin("encoder", overrides["encoder"], base_directory)
        overrides = {name: value for name, value in overrides.items() if name != "encoder"}
    preset = {"eval_episodes": task.eval_episodes} | learner_metadata.get_preset(task)
    option_values = preset | dict(overrides)
    options = build_config(Options, option_values)
    _check_task_options(task, option_values)
    task = configure_task(task, option_values)
    active_bonus = None if options.reward == "extrinsic" else bonus
    plugins = [plugin for plugin in (algorithm, active_bonus, encoder) if plugin]
    plugin_errors = (read_metadata(plugin).error for plugin in plugins)
    if error := resolved_task.error or next(filter(None, plugin_errors), None):
        settings = {name: value for name, value in overrides.items() if name not in RESERVED}
        training_spec = _build_training_spec(
            resolved_task, task, algorithm, active_bonus, encoder, options, settings, []
        )
        return replace(training_spec, error=error)
    _check_compatibility(algorithm, bonus, encoder, task, options)

    config, settings, inapplicable = _resolve_config(learner_metadata, task, options, overrides)
    if encoder:
        settings["encoder"] = encoder.name
        inapplicable.pop("encoder", None)
    accepted_settings, bonus_workload = {*CELL_OPTIONS, *settings}, None
    per_seed_settings = find_per_seed_fields(learner_metadata.config)
    workload, num_envs = learner_metadata.workload(config), getattr(config, "num_envs", 1)
    if learner_metadata.takes_bonus and not bonus_metadata.error:
        context = SimpleNamespace(own_return=options.reward == "intrinsic" or workload.value_heads > 1)
        # The bonus's best weight depends on the learner, so its presets may set that too.
        reward_metadata = replace(
            get_reward_metadata(),
            presets={task.family: get_reward_metadata().get_preset(task) | learner_metadata.get_preset(task)},
        )
        _, reward_settings, reward_inapplicable = _resolve_config(reward_metadata, task, context, overrides)
        setting_names = get_bonus_setting_names(bonus_metadata, learner_metadata)
        bonus_metadata = _add_episode_defaults(bonus_metadata, task, options.steps // num_envs)
        bonus_config, bonus_settings, bonus_inapplicable = _resolve_config(
            bonus_metadata, task, options, overrides, setting_names
        )
        accepted_settings |= {*reward_settings, *bonus_settings}
        if active_bonus:
            settings |= reward_settings | bonus_settings
            inapplicable |= reward_inapplicable | bonus_inapplicable
            per_seed_settings |= find_per_seed_fields(get_reward_metadata().config)
            per_seed_settings |= {setting_names[name] for name in find_per_seed_fields(bonus_metadata.config)}
            bonus_workload = bonus_metadata.workload(bonus_config)
            if reward_settings["bonus_scale"] == "returns" and workload.buffer_size:
                raise InputError(
                    f"bonus_scale returns needs whole rollouts, and {algorithm.name} learns from a replay"
                )

    notes = []
    if options.reward == "intrinsic" and learner_metadata.monte_carlo:
        if "episodic_intrinsic" in overrides and not settings["episodic_intrinsic"]:
            reason = f"for {algorithm.name}, whose returns always stop at episode ends"
            inapplicable["episodic_intrinsic"] = reason
        settings["episodic_intrinsic"] = True
        notes.append("Its returns stop at episode ends, which tell an intrinsic-only agent about the task.")
    settings |= task.agent_settings
    return replace(
        _build_training_spec(resolved_task, task, algorithm, active_bonus, encoder, options, settings, notes),
        num_envs=num_envs,
        workload=workload,
        bonus_workload=bonus_workload,
        per_seed_settings=frozenset(per_seed_settings),
        coded_obs=learner_metadata.coded_obs,
        inapplicable_settings={name: reason for name, reason in inapplicable.items() if name in overrides},
        accepted_settings=None if bonus_metadata.error else frozenset(accepted_settings),
    )


def _add_episode_defaults(metadata: PluginMetadata, task: Task, steps_per_env: int) -> PluginMetadata:
    """Return `metadata` with each `EpisodeSteps` setting defaulting to the longest episode that a run can have."""
    types = get_field_types(metadata.config)
    defaults = {
        field.name: min(task.time_limit, max(steps_per_env, field.default))
        for field in dataclasses.fields(metadata.config)
        if EPISODE_STEPS in getattr(types[field.name], "__metadata__", ()) and isinstance(field.default, int)
    }
    return replace(metadata, presets={task.family: defaults | metadata.get_preset(task)})


def configure_task(task: Task, settings: Mapping[str, Any]) -> Task:
    """Return `task` with the entries of `settings` that are options of its family applied."""
    try:
        return task.apply_options(build_config(type(task.options), settings))
    except ValueError as error:
        raise InputError(str(error)) from None


def _resolve_config(
    metadata: PluginMetadata,
    task: Task,
    context: object,
    overrides: Mapping[str, Any],
    setting_names: Mapping[str, str] = {},
) -> tuple[object, dict[str, Any], dict[str, str]]:
    """Return a plugin's `Config`, its values by setting name, and the reason for each inapplicable setting.

    `setting_names` maps field names to the names that users type. Inapplicable settings keep their preset values, so
    that they cannot give one cell two ids.
    """
    preset = {setting_names.get(name, name): value for name, value in metadata.get_preset(task).items()}
    requested: Any = build_config(metadata.config, preset | dict(overrides), setting_names)
    inapplicable = {
        setting_names.get(name, name): reason
        for name, reason in find_inapplicable_settings(requested, context, task).items()
    }
    config: Any = build_config(
        metadata.config,
        preset | {name: value for name, value in overrides.items() if name not in inapplicable},
        setting_names,
    )
    settings = {setting_names.get(name, name): value for name, value in dataclasses.asdict(config).items()}
    # An inapplicable setting that equals its preset value is not an error, so its reason is empty.
    unchanged_names = {
        setting_names.get(name, name)
        for name in get_field_types(metadata.config)
        if getattr(requested, name) == getattr(config, name)
    }
    return (
        config,
        settings,
        {name: "" if name in unchanged_names else reason for name, reason in inapplicable.items()},
    )


def _check_task_options(task: Task, settings: Mapping[str, Any]) -> None:
    """Raise InputError if `settings` changes an option that only another family than `task`'s has."""
    for options, title in TASK_OPTIONS.items():
        requested: object = build_config(options, settings)
        for name in get_field_types(options):
            if not hasattr(task.options, name) and getattr(requested, name) != getattr(options, name):
                raise InputError(f"{name} is for {title}, not for {task.name}")


def _check_compatibility(
    algorithm: Plugin, bonus: Plugin, encoder: Plugin | None, task: Task, options: Options
) -> None:
    """Raise InputError if a plugin lacks a required name, or `algorithm` does not support `task` or `options`."""
    required_names = (algorithm, "Policy"), (algorithm, "train"), (bonus, "Bonus"), (encoder, "Encoder")
    for plugin, required_name in required_names:
        if not plugin or plugin.built_in or read_metadata(plugin).error:
            continue
        if required_name not in read_metadata(plugin).defined_names:
            raise InputError(f"{plugin.source.path} defines no {required_name}")
    learner_metadata = read_metadata(algorithm)
    if reserved_names := RESERVED & set(get_field_types(learner_metadata.config)):
        raise InputError(
            f"{algorithm.source.path}: rename the setting {min(reserved_names)!r}, which the harness uses"
        )
    if task.continuous and learner_metadata.discrete_only:
        raise InputError(
            f"{algorithm.name} needs discrete actions, and {task.name} has continuous ones: try ppo or a2c"
        )
    if options.reward != "extrinsic" and not learner_metadata.takes_bonus:
        raise InputError(f"{algorithm.name} takes no bonus, so its reward cannot be {options.reward}")


def _build_training_spec(
    resolved_task: ResolvedTask,
    task: Task,
    algorithm: Plugin,
    bonus: Plugin | None,
    encoder: Plugin | None,
    options: Options,
    settings: dict[str, Any],
    notes: list[str],
) -> TrainingSpec:
    """Build the cell from its resolved parts, and return its `TrainingSpec` with code hashes and id."""
    backend = options.backend or task.backends[0]
    cell = Cell(
        id="",
        algo=algorithm.name,
        env=task.name,
        family=task.family,
        backend=backend,
        reward=options.reward,
        bonus=bonus.name if bonus else None,
        steps=options.steps,
        settings=json.loads(json.dumps(settings, default=str)),  # as after a JSON round trip
        protocol=task.get_backend_protocol(backend) | {"eval_episodes": options.eval_episodes},
        source="",
        curve="train_return" if task.pixels else "eval_return",
        scores=Scores(
            threshold=task.threshold if options.threshold is None else options.threshold,
            worst=task.worst,
            random=task.random,
            reference=options.threshold if task.reference is None else task.reference,
        ),
        coverage_axes=[Axis(axis.name, axis.low, axis.high, axis.bins) for axis in task.axes],
        notes=[*notes, *task.notes],
    )
    return attach_code(TrainingSpec(cell, task, algorithm, bonus, encoder), resolved_task.code)
