"""Computes a cell's identity: the settings, protocol and code that can change its results."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib import metadata
from typing import Any

import msgspec

from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.import_graph import Source, cache_for_command, hash_texts
from curiobench.bench.plugins.loader import Plugin
from curiobench.bench.plugins.metadata import read_metadata
from curiobench.bench.plugins.user_code import UserCode, make_importable
from curiobench.reports.data.records import Cell, ResultError
from curiobench.reports.data.simulators import uses_envpool

TRAINING_MODULE = "curiobench.bench.training.loop"
# Seeds the global generators while a user's file is executed.
USER_CODE_MODULE = "curiobench.bench.plugins.user_code"
# Prefixes of the modules that training imports, but that cannot change a number. They parse input, whose result is
# in the cell's settings, or they schedule, time and store runs. Any other module counts.
EXCLUDED_MODULES = tuple(
    f"curiobench.{name}"
    for name in (
        "algos.runtime.timer",
        "bench.experiment.",
        "bench.gpus",
        "bench.input_errors",
        "bench.machine",
        "bench.plugins.",
        "bench.training.compile_cache",
        "bench.training.jobs",
        "bench.training.policy_migration",  # a cell's settings hold a hash of the weights that it starts from
        "bench.training.precompilation",
        "bench.training.training_timer",
        "envs.tasks.withdrawn",
        "reports.data.archives",
        "reports.data.storage",
        "reports.statistics.estimates",
        "reports.statistics.sample_size",
    )
)


def attach_code(
    training_spec: TrainingSpec,
    environment: UserCode,
    update_code: Callable[[UserCode], UserCode] = lambda code: code,
) -> TrainingSpec:
    """Return `training_spec` with the sources that determine its results, and with its cell's hashes and id."""
    cell, task = training_spec.cell, training_spec.task
    training_sources = _collect_result_sources(TRAINING_MODULE)
    simulator_module = task.get_simulator_name(cell.backend).partition(":")[0]
    task_sources = _collect_result_sources(type(task).__module__)
    simulator_sources = _collect_result_sources(simulator_module) | task_sources
    builtin_sources, user_codes = training_sources | simulator_sources, [update_code(environment)]
    digests = {"curiobench": _hash_sources(training_sources), "simulator": _hash_sources(simulator_sources)}
    if environment.sources:
        digests[f"environment {cell.env}"] = user_codes[0].digest
    for role in ("algorithm", "bonus", "encoder"):
        plugin: Plugin | None = getattr(training_spec, role)
        if plugin and plugin.built_in:
            plugin_sources = _collect_result_sources(plugin.source.module)
            builtin_sources |= plugin_sources
            digests[f"{role} {plugin.name}"] = _hash_sources(plugin_sources)
        elif plugin:
            user_codes.append(update_code(read_metadata(plugin).code))
            digests[f"{role} {os.path.relpath(plugin.source.path)}"] = user_codes[-1].digest
    _check_module_conflicts(user_codes)
    if user_sources := [source for code in user_codes for source in code.sources]:
        builtin_sources |= _collect_result_sources(USER_CODE_MODULE)
        builtin_sources |= {source for source in user_sources if source.is_builtin}

    versions = {"envpool": get_envpool_version()} if uses_envpool(cell) else {}
    code_digest = hash_texts(
        _hash_sources(builtin_sources), *(code.digest for code in user_codes), *versions.values()
    )
    cell = assign_cell_id(msgspec.structs.replace(cell, code=digests | versions, source=code_digest))
    return replace(training_spec, cell=cell, builtin_sources=builtin_sources, user_code=tuple(user_codes))


def _collect_result_sources(module: str) -> frozenset[Source]:
    """Return the sources of the built-in `module` and its transitive imports, without `EXCLUDED_MODULES`."""
    source = import_graph.read_source(module)
    assert source is not None
    return import_graph.collect_imported_sources(source, (), EXCLUDED_MODULES)


def _check_module_conflicts(user_codes: Iterable[UserCode]) -> None:
    """Raise InputError if two of `user_codes` import different files under one module name."""
    for first, second in itertools.combinations(user_codes, 2):
        for name in first.modules.keys() & second.modules.keys():
            if first.modules[name].text != second.modules[name].text:
                paths = f"{first.modules[name].path} and {second.modules[name].path}"
                raise InputError(f"one cell cannot import both {paths} as {name}: rename one")


@cache_for_command
def get_envpool_version() -> str:
    return metadata.version("envpool")


def _hash_sources(sources: Iterable[Source]) -> str:
    return hash_texts(*sorted(source.digest for source in sources))


def get_identity_fields(cell: Cell) -> dict[str, Any]:
    """Return the values that `cell`'s id hashes. The threshold is omitted, since it affects only scoring."""
    cell_fields = {
        name: getattr(cell, name) for name in ("algo", "env", "backend", "reward", "bonus", "steps")
    }
    return cell.settings | cell.protocol | cell_fields | {"code": cell.source}


def assign_cell_id(cell: Cell) -> Cell:
    """Return `cell` with an id made of a readable prefix and the hash of its identity fields."""
    prefix = re.sub(r"[^A-Za-z0-9_]+", "-", f"{cell.algo}-{cell.env}-{cell.reward}")[:80].strip("-")
    digest = hash_texts(json.dumps(get_identity_fields(cell), sort_keys=True))
    return msgspec.structs.replace(cell, id=f"{prefix}-{digest}")


@contextlib.contextmanager
def use_recorded_code(training_spec: TrainingSpec) -> Iterator[None]:
    """Make imports resolve to the user code recorded in `training_spec`, within the context.

    Raises ResultError if that code failed to load, or if the installed curiobench or EnvPool differs from the record.
    """
    if training_spec.error:
        raise ResultError(training_spec.error)
    plugin_sources = {plugin.source for plugin in (training_spec.algorithm, training_spec.bonus) if plugin}
    for source in training_spec.builtin_sources - plugin_sources:
        installed_source = import_graph.read_source(source.module)
        # Comparing the texts first avoids parsing every module in each worker.
        if not installed_source or (
            installed_source.text != source.text and installed_source.digest != source.digest
        ):
            raise ResultError(
                f"{source.module} has changed since the command started: run the command again or, on a"
                " cluster, install the same curiobench on every node"
            )
    expected_version = training_spec.cell.code.get("envpool")
    if expected_version and expected_version != get_envpool_version():
        raise ResultError(
            f"the worker has EnvPool {get_envpool_version()}, but the command began with {expected_version}:"
            " install the same release on every node"
        )
    with make_importable(*training_spec.user_code):
        yield


def get_stack_key(training_spec: TrainingSpec) -> str:
    """Return a key that is equal for cells that can train in one stack."""
    shared_fields = {
        name: value
        for name, value in get_identity_fields(training_spec.cell).items()
        if name not in training_spec.per_seed_settings
    }
    return json.dumps([shared_fields, training_spec.cell.scores.threshold], sort_keys=True)
