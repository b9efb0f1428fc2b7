"""Expands an experiment's arms over tasks and swept values into cells."""

import functools
import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.experiment_spec import Experiment, ExperimentItem, ItemFactory, Ranges
from curiobench.bench.experiment.parsing import MAX_CELLS, MAX_RUNS, check_nesting, parse_seeds_setting
from curiobench.bench.experiment.setting_aliases import make_unknown_setting_error
from curiobench.bench.experiment.settings import convert_setting
from curiobench.bench.experiment.toml_files import SUITES, apply_extends, find_experiment_path, read_table
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.experiment.tuning_tables import SEARCH_ONLY_KEYS, read_ranges, read_search, read_select
from curiobench.bench.experiment.validation import (
    ARM_KEYS,
    check_keys_are_known,
    check_settings_have_effect,
    check_step_budget,
    deduplicate_items,
)
from curiobench.bench.input_errors import InputError, make_unknown_name_error, normalize_name
from curiobench.bench.plugins import import_graph, loader
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.bench.plugins.metadata import read_metadata
from curiobench.reports.data.records import Entry

DEFAULT_SEEDS = 8
_PER_TASK_SETTINGS = ("steps", "threshold")  # each may be a table by task
_PATH_SETTINGS = {"algo", "bonus", "encoder", "init_from"}
# A default label does not list these as `name=value`.
_UNLABELLED_SETTINGS = {"algo", "reward", "bonus", "steps", "backend", "eval_episodes"}


def read_experiment(name: str, flags: Mapping[str, Any]) -> Experiment:
    """Read and expand the built-in suite or TOML file `name`. `flags` override its settings."""
    path = find_experiment_path(name)
    try:
        table = read_table(path)
        experiment = expand_experiment(path.stem, table, flags, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    file = None if path.parent == SUITES else os.path.relpath(path.resolve())
    return replace(experiment, file=file, version=hash_texts(json.dumps(apply_extends(table), default=str)))


def expand_experiment(
    name: str, table: Mapping[str, Any], flags: Mapping[str, Any], base_directory: Path = Path()
) -> Experiment:
    """Validate the experiment `table` and resolve its cells. `flags` override its settings.

    Paths in `table` are relative to `base_directory`.
    """
    import_graph.clear_source_caches()
    for key, value in (*table.items(), *flags.items()):
        check_nesting("a setting" if key == "arm" else key, value)
    file_table, flags = _normalize_keys(table), _normalize_keys(flags)
    shared_settings = apply_extends(file_table)
    arms, select = shared_settings.pop("arm", None), shared_settings.pop("select", None)
    search, focus = shared_settings.pop("search", None), shared_settings.pop("focus", None)
    focus = None if focus is None else convert_setting("focus", focus, str).strip()
    if search is not None and (select is not None or not isinstance(search, dict)):
        raise InputError("search must be a table, written [search], and takes the place of [select]")
    if not isinstance(arms, list) or not arms or not all(isinstance(arm, dict) for arm in arms):
        raise InputError("an experiment needs at least one [[arm]] table")
    arms = [_normalize_keys(arm) for arm in arms]
    # Inherited settings need not apply to this file's arms.
    explicit_keys = shared_settings.keys() & file_table.keys()
    if "extends" in file_table and (overridden_keys := explicit_keys.intersection(*arms)):
        raise InputError(
            f"{min(overridden_keys)} would change nothing, as every arm sets its own: give it as a flag"
        )
    for key in flags.keys() & _PATH_SETTINGS:  # a path in a flag is relative to the working directory
        path = Path(str(flags[key])).expanduser()
        if path.suffix == ".py" or (key == "init_from" and path.is_dir()):
            flags[key] = str(path.absolute())

    _check_size([shared_settings | arm | flags for arm in arms])
    for setting in _PER_TASK_SETTINGS:
        if "envs" not in flags:
            _check_task_table(setting, [shared_settings | arm | flags for arm in arms])
    # A top-level bonus applies to the arms that request a bonus or, if none does, to all arms.
    bonus_for_all = not any(map(_requests_bonus, arms))
    items: list[ExperimentItem] = []
    spaces: list[tuple[Ranges, ItemFactory]] = []
    role: Literal["main", "tuning"] = "main" if select is None and search is None else "tuning"
    for arm_number, table in enumerate(arms, 1):
        try:
            arm = _Arm(shared_settings, table, flags, base_directory, role, bonus_for_all, focus)
            if search is not None:
                common_ranges = read_ranges(search.get("ranges", {}))
                for item, ranges, make_item in arm.build_search_spaces(common_ranges):
                    items.append(item)
                    spaces.append((ranges, make_item))
            elif "ranges" in arm.settings:
                raise InputError("ranges needs a [search] table")
            else:
                items += arm.expand_items()
        except InputError as error:
            raise InputError(f"arm {arm_number}: {error}" if len(arms) > 1 else str(error)) from None
    labels = dict.fromkeys(item.entry.arm for item in items)
    if "focus" in file_table and focus not in labels:
        raise make_unknown_name_error("arm to focus on", focus, labels)
    check_keys_are_known(explicit_keys | flags.keys(), items, "reward" in shared_settings | flags)
    check_settings_have_effect(explicit_keys | flags.keys(), [item.training_spec for item in items])
    if search is not None:
        searched_names = {name for ranges, _ in spaces for name in ranges}
        if unused_names := read_ranges(search.get("ranges", {})).keys() - searched_names - flags.keys():
            setting_names = {name for item in items for name in item.entry.cell.settings}
            raise make_unknown_setting_error("setting to search", min(unused_names), setting_names)
        if len(deduplicate_items(items)) < len(items):
            raise InputError("two arms are the same: leave one out")
        select_table = {key: value for key, value in search.items() if key not in SEARCH_ONLY_KEYS}
        select = read_select(select_table, items, "search")
        return Experiment(
            name, items, select, base_directory, read_search(search, spaces, len(items[0].entry.seeds))
        )
    items = deduplicate_items(items)
    return Experiment(name, items, None if select is None else read_select(select, items), base_directory)


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` with the dashes in its keys replaced by underscores."""
    normalized = {key.replace("-", "_"): value for key, value in table.items()}
    if len(normalized) < len(table):
        raise InputError("a setting is given twice, with dashes and with underscores")
    return normalized


def _parse_envs(arm: Mapping[str, Any]) -> list[str]:
    """Return the task names in `arm`'s `envs`, which is a list or a comma-separated string."""
    if not arm.get("envs"):
        raise InputError('no task is given: add a line such as envs = ["CartPole-v1"]')
    envs = arm["envs"].split(",") if isinstance(arm["envs"], str) else arm["envs"]
    return list(convert_setting("envs", envs, list[str]))


def _parse_sweep(arm: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Validate `arm`'s `sweep` table, and return the list of values for each swept setting."""
    sweep = arm.get("sweep", {})
    if not isinstance(sweep, dict) or not all(
        isinstance(values, list) and values for values in sweep.values()
    ):
        raise InputError(
            "sweep must give a list of values for each setting, as in sweep = { gamma = [0.9, 0.99] }"
        )
    if invalid_keys := (ARM_KEYS - {"algo"}) & sweep.keys():
        raise InputError(f"{min(invalid_keys)} cannot be swept")
    return _normalize_keys(sweep)


def _requests_bonus(arm: Mapping[str, Any]) -> bool:
    """Return whether `arm` sets or sweeps a bonus, or an algorithm or reward that implies one."""
    values = {name: [value] for name, value in arm.items()} | _parse_sweep(arm)
    normalized_values = {
        normalize_name(str(value)) for name in ("algo", "reward") for value in values.get(name, ())
    }
    return "bonus" in values or bool(normalized_values & {"icm", "hybrid", "intrinsic"})


def _check_size(arms: list[dict[str, Any]]) -> None:
    """Raise InputError if `arms` would expand to more than `MAX_CELLS` cells or `MAX_RUNS` runs."""
    cell_count = run_count = 0
    for arm in arms:
        arm_cell_count = len(_parse_envs(arm)) * math.prod(map(len, _parse_sweep(arm).values()))
        cell_count += arm_cell_count
        run_count += arm_cell_count * len(parse_seeds_setting(arm.get("seeds", DEFAULT_SEEDS)))
        if cell_count > MAX_CELLS or run_count > MAX_RUNS:
            raise InputError(
                f"this is at least {cell_count:,} cells and {run_count:,} runs, and the limits are {MAX_CELLS:,} and"
                f" {MAX_RUNS:,}: lower seeds, envs or the swept values"
            )


def _check_task_table(setting: str, arms: list[dict[str, Any]]) -> None:
    """Raise InputError if a per-task table for `setting` has a key that is in no arm's `envs`."""
    envs = {env: None for arm in arms for env in _parse_envs(arm)}
    for arm in arms:
        if isinstance(arm.get(setting), dict) and (unknown_tasks := arm[setting].keys() - envs):
            raise make_unknown_name_error(f"task in {setting}", min(unknown_tasks), envs)


class _Arm:
    """One `[[arm]]` table, merged with the file's top-level settings and the flags."""

    def __init__(
        self,
        shared_settings: dict[str, Any],
        table: dict[str, Any],
        flags: dict[str, Any],
        base_directory: Path,
        role: Literal["main", "tuning"],
        bonus_for_all: bool,
        focus: str | None,
    ) -> None:
        # --bonus does not replace the shuffled control.
        if normalize_name(str(table.get("bonus"))) == "shuffled":
            flags = {name: value for name, value in flags.items() if name != "bonus"}
        self.table, self.flags = table, flags
        self.settings = shared_settings | table | flags
        self.base_directory, self.role = base_directory, role
        self.bonus_for_all, self.focus = bonus_for_all, focus
        self.sweep = {
            name: values for name, values in _parse_sweep(self.settings).items() if name not in flags
        }
        if conflicts := self.sweep.keys() & table.keys():
            raise InputError(f"{min(conflicts)} is both set and swept")
        if "algo" not in self.settings and "algo" not in self.sweep:
            raise InputError('no algorithm is given: add a line such as algo = "a2c"')
        self.seeds = parse_seeds_setting(self.settings.get("seeds", DEFAULT_SEEDS))

    def make_item(self, env: str, values: Mapping[str, Any]) -> ExperimentItem:
        """Return the arm's item for the task `env` and the swept or sampled `values`."""
        settings = self.settings | dict(values)
        for setting in _PER_TASK_SETTINGS:
            if isinstance(values_by_task := settings.get(setting), dict):
                del settings[setting]
                settings |= {setting: values_by_task[env]} if env in values_by_task else {}
        algo = convert_setting("algo", settings["algo"], str)
        algorithm = loader.find_plugin("algorithm", algo, self.base_directory)
        has_arm_bonus = "bonus" in self.table or "bonus" in _parse_sweep(self.settings)
        if not (
            has_arm_bonus
            or algorithm.name == "icm"
            or (self.bonus_for_all and read_metadata(algorithm).takes_bonus)
        ):
            settings.setdefault("reward", "extrinsic")
        overrides = {key: value for key, value in settings.items() if key not in ARM_KEYS}
        training_spec = resolve_cell(algo, env, overrides, self.base_directory)
        check_step_budget(training_spec)
        effective_settings = _get_effective_settings(training_spec) | {"algo": algorithm.name}
        label = (
            convert_setting("label", settings["label"], str)
            if "label" in settings
            else _format_label(self.table, values, effective_settings)
        ).strip()
        swept = {name: effective_settings[name] for name in values if name in effective_settings}
        entry = Entry(
            arm=label,
            cell=training_spec.cell,
            seeds=self.seeds,
            swept=swept,
            role=self.role,
            focus=label == self.focus,
        )
        return ExperimentItem(entry, training_spec, settings.get("init_from"))

    def expand_items(self) -> list[ExperimentItem]:
        """Return one item for each task and combination of swept values, without duplicate cells."""
        combinations = [
            dict(zip(self.sweep, values, strict=True)) for values in itertools.product(*self.sweep.values())
        ]
        items = [self.make_item(env, values) for env in _parse_envs(self.settings) for values in combinations]
        check_keys_are_known((self.table | self.sweep).keys(), items, "reward" in self.settings | self.sweep)
        check_settings_have_effect((self.table | self.sweep).keys(), [item.training_spec for item in items])
        unique_items: dict[str, ExperimentItem] = {}
        for item in items:
            unique_items.setdefault(f"{item.entry.cell.id}{item.init_from}", item)
        return list(unique_items.values())

    def build_search_spaces(self, common_ranges: Ranges) -> list[tuple[ExperimentItem, Ranges, ItemFactory]]:
        """Return, for each task, the first trial's item, the applicable ranges, and a factory for further trials."""
        if self.sweep:
            raise InputError("[search] cannot be combined with sweep: give those values as a list in ranges")
        arm_ranges = read_ranges(self.settings.get("ranges", {}))
        spaces: list[tuple[ExperimentItem, Ranges, ItemFactory]] = []
        if conflicts := arm_ranges.keys() & self.table.keys():
            raise InputError(f"{min(conflicts)} is both set and searched")
        for base_item in self.expand_items():
            env, settings = base_item.entry.cell.env, base_item.entry.cell.settings
            if unknown_names := arm_ranges.keys() - settings.keys():
                raise make_unknown_setting_error("setting to search", min(unknown_names), settings)
            searchable_names = settings.keys() - self.table.keys() - self.flags.keys()
            ranges = {
                name: value_range
                for name, value_range in {**common_ranges, **arm_ranges}.items()
                if name in searchable_names
            }
            for name, value_range in ranges.items():
                values = value_range if isinstance(value_range, list) else [value_range.low, value_range.high]
                for value in values:
                    self.make_item(env, {name: value})  # raises InputError if `value` is out of bounds
            first_item = self.make_item(env, {name: settings[name] for name in ranges})
            spaces.append((first_item, ranges, functools.partial(self.make_item, env)))
        return spaces


def _get_effective_settings(training_spec: TrainingSpec) -> dict[str, Any]:
    """Return the cell's settings that have an effect, by setting name."""
    cell = training_spec.cell
    cell_fields = {name: getattr(cell, name) for name in ("steps", "reward", "bonus", "backend")}
    return {
        name: value
        for name, value in (cell.settings | cell.protocol | cell_fields).items()
        if name not in training_spec.inapplicable_settings
    }


def _format_label(arm: Mapping[str, Any], sweep: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Return the default label: the algorithm, reward and bonus, and the `settings` that `arm` itself sets."""
    words = ["sweep" if "algo" in sweep else settings["algo"]]
    default_reward = "hybrid" if settings["algo"] == "icm" else "extrinsic"
    if settings["reward"] != default_reward and "reward" not in sweep:
        words.append(settings["reward"])
    if "bonus" in arm and settings["bonus"] not in (None, "icm") and "reward" not in sweep:
        words.append(settings["bonus"])
    labelled_names = (arm.keys() & settings.keys()) - _UNLABELLED_SETTINGS
    words += [f"{name}={settings[name]}" for name in sorted(labelled_names)]
    return " ".join([*words, *(["pre-trained"] if "init_from" in arm else [])])
