"""Resolves a task name that a user typed to a built-in, EnvPool or Gymnasium task."""

import json
import re
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from curiobench.bench.experiment.parsing import parse_kwargs
from curiobench.bench.experiment.vizdoom_lookup import find_vizdoom_task
from curiobench.bench.input_errors import InputError, make_unknown_name_error, normalize_name
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.import_graph import cache_for_command
from curiobench.bench.plugins.user_code import UserCode, discover_dependencies
from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.atari import AtariTask
from curiobench.envs.tasks.deep_sea import SIZES
from curiobench.envs.tasks.env_kwargs import (
    EnvParameter,
    check_kwargs,
    drop_registered_scores,
)
from curiobench.envs.tasks.external_task import DEFAULT_TIME_LIMIT
from curiobench.envs.tasks.registry import TASKS
from curiobench.envs.tasks.task import EnvError, Task


def _map_name_aliases(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to itself, and each name without its `-vN` suffix to the newest version."""
    sorted_names = sorted(names, key=lambda name: int(re.findall(r"(?<=-v)\d+$|$", name)[0] or 0))
    return {re.sub(r"-v\d+$", "", name): name for name in sorted_names} | {
        name: name for name in sorted_names
    }


_TASKS_BY_ALIAS = {alias: TASKS[name] for alias, name in _map_name_aliases(TASKS).items()}
_CANONICAL_NAMES = {
    normalize_name(alias): name
    for name in _TASKS_BY_ALIAS
    for alias in (name, name.removeprefix("MiniGrid-"))
}


def canonicalize_task_name(name: str) -> str:
    """Return the registry's spelling of a built-in task's `name`, with a version only if `name` has one."""
    return _CANONICAL_NAMES.get(normalize_name(name), name)


@dataclass(frozen=True)
class ResolvedTask:
    task: Task
    code: UserCode = field(default_factory=UserCode)
    error: str | None = None  # the traceback of a user's environment that failed to load


def find_task(
    name: str,
    backend: str | None,
    base_directory: Path = Path(),
    kwargs: Mapping[str, Any] = {},
    validate_kwargs: bool = True,
) -> ResolvedTask:
    """Look up `name` in the built-in registry, then in EnvPool if it accepts all `kwargs`, then in Gymnasium.

    The module of a Gymnasium `module:Id` may be installed, or be in `base_directory` or the working directory.
    `validate_kwargs` is false for a stored cell, whose `kwargs` an earlier release may have accepted.
    """
    name, task = name.strip(), _TASKS_BY_ALIAS.get(canonicalize_task_name(name))
    if backend != "gymnasium" and (backend or ":" not in name):
        if vizdoom_task := find_vizdoom_task(name, kwargs):
            task = vizdoom_task
        elif task is None or kwargs:
            task = _find_envpool_task(task.name if task else name, kwargs, not backend, validate_kwargs)
        if task and backend and backend not in task.backends:
            raise InputError(
                f"the {backend} back end does not have {task.name}: use --backend {task.backends[0]}"
            )
        if task:
            return ResolvedTask(task)
    search_paths = str(base_directory.absolute()), str(Path.cwd())
    return _find_gymnasium_task(name, search_paths, repr(dict(kwargs)), validate_kwargs)


def _find_envpool_task(
    name: str, kwargs: Mapping[str, Any], allow_gymnasium: bool, validate_kwargs: bool
) -> Task | None:
    """Return the EnvPool task `name` with `kwargs`, or None if `allow_gymnasium` and only Gymnasium can run it."""
    import gymnasium

    if re.match(r"babyai|minigrid(fetch|goto|putnear)|fetch\d|goto|putnear", normalize_name(name)):
        raise InputError(f"{name!r} needs MiniGrid's mission text, which agents here do not get")
    if re.fullmatch(r"(minigrid)?obstructedmazefull(v\d)?", normalize_name(name)):
        raise InputError(f"{name!r} is left out, since EnvPool's levels differ from the minigrid package's")
    envpool_id, gymnasium_id = (
        {normalize_name(alias): task_id for alias, task_id in _map_name_aliases(names).items()}.get(
            normalize_name(name)
        )
        for names in (envpool.list_registered_tasks(), gymnasium.registry)
    )
    try:
        if envpool_id and kwargs.keys() <= envpool.list_settable_kwargs(envpool_id):
            return _describe_envpool_task(envpool_id, kwargs, validate_kwargs)
    except EnvError as error:
        raise InputError(str(error)) from None
    if gymnasium_id and allow_gymnasium:
        return None
    if envpool_id:
        known_names = envpool.list_settable_kwargs(envpool_id)
        raise make_unknown_name_error(
            f"argument of {envpool_id}", min(kwargs.keys() - known_names), sorted(known_names)
        )
    if name in TASKS and not gymnasium_id:
        raise InputError(f"{name} has a fixed protocol, so it takes no env_kwargs")
    if gymnasium_id or ":" in name:
        raise InputError(f"{'with env_kwargs, ' * bool(kwargs)}{name!r} needs --backend gymnasium")
    raise _make_unknown_task_error(name, [*TASKS, *envpool.list_registered_tasks(), *gymnasium.registry])


def _describe_envpool_task(name: str, kwargs: Mapping[str, Any], validate_kwargs: bool) -> Task:
    from envpool import make_spec

    config = make_spec(name).config
    # Its defaults come from C++, so their types are exact.
    parameters = {key: EnvParameter(getattr(config, key), type(getattr(config, key))) for key in kwargs}
    if validate_kwargs:
        check_kwargs(name, kwargs, parameters)
    return drop_registered_scores(envpool.describe_task(name, kwargs), kwargs, parameters)


def _make_unknown_task_error(name: str, known_names: list[str]) -> InputError:
    """Return the error for the unknown task `name`, with a suggestion from `known_names`."""
    if normalize_name(name).startswith("deepsea"):
        return InputError(f"{name!r} needs a size from {SIZES[0]} to {SIZES[-1]}, as in DeepSea-20")
    match = re.fullmatch(r"(ale/)?(.+?)(noframeskip|deterministic)?(v\d)?", normalize_name(name))
    if (
        match
        and (game := _TASKS_BY_ALIAS.get(canonicalize_task_name(match[2])))
        and isinstance(game, AtariTask)
    ):
        sticky_flag = " --sticky-actions 0.25" if match[1] or match[4] == "v0" else ""
        return InputError(
            f"{name!r} is another Atari protocol; the nearest here, with frame skip 4 and up to 30 no-ops, is"
            f" {game.name}{sticky_flag}"
        )
    if re.search(r"-v\d+$", name.lower()):
        return make_unknown_name_error("environment", name, known_names)
    unversioned_names = [
        alias for alias, task_id in _map_name_aliases(known_names).items() if alias != task_id
    ]
    return make_unknown_name_error("environment", name, unversioned_names)


@cache_for_command
def _find_gymnasium_task(
    name: str, search_paths: tuple[str, ...], env_kwargs: str, validate_kwargs: bool
) -> ResolvedTask:
    """Describe the Gymnasium environment `name`, and record the user code that it depends on."""
    import gymnasium

    from curiobench.envs.tasks.checked_env import get_registered_spec
    from curiobench.envs.tasks.gymnasium import GymnasiumTask, describe_task

    if name not in gymnasium.registry:
        canonical_names = {
            normalize_name(alias): task_id for alias, task_id in _map_name_aliases(gymnasium.registry).items()
        }
        name = canonical_names.get(normalize_name(name), name)
    module = name.rpartition(":")[0]

    def resolve_task() -> ResolvedTask:
        try:
            task = describe_task(name, parse_kwargs(env_kwargs), validate_kwargs)
            spec = get_registered_spec(name)
        except EnvError as error:
            raise InputError(str(error)) from None
        except (Exception, SystemExit) as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            library_prefixes = ("gymnasium.", "curiobench.", "importlib")
            # An error without a frame of user code is an input error, such as an unknown id.
            if all(frame.f_globals["__name__"].startswith(library_prefixes) for frame in frames):
                raise InputError(f"cannot use {name!r}: {' '.join(str(error).split())}") from None
            # The user's code is broken, which fails only the cells on this task.
            return ResolvedTask(
                GymnasiumTask(name, (1,), DEFAULT_TIME_LIMIT), error=traceback.format_exc().strip()
            )
        # The arguments may be computed, and the entry point's module may be named only in a string.
        entry_sources = frozenset[import_graph.Source]()
        if isinstance(spec.entry_point, str):
            entry_module = spec.entry_point.partition(":")[0]
            if entry_source := import_graph.read_source(entry_module, search_paths):
                entry_sources = import_graph.collect_imported_sources(entry_source, search_paths)
        arguments = json.dumps(spec.kwargs, default=_encode_json_fallback, skipkeys=True)
        return ResolvedTask(task, UserCode(entry_sources, data=(arguments,)))

    roots = filter(None, [import_graph.read_source(module, search_paths)])
    resolved_task, code = discover_dependencies(resolve_task, roots, search_paths)
    code = UserCode(
        code.sources | resolved_task.code.sources, search_paths, code.data + resolved_task.code.data
    )
    if isinstance(task := resolved_task.task, GymnasiumTask):
        # Code that imports a generator's module may use it later than `describe_task` observes.
        imported_modules = {name for source in code.sources for name in import_graph.list_imports(source)}
        unused_generators = tuple(
            name
            for name in task.unused_generators
            if {"python": "random"}.get(name, name) not in imported_modules
        )
        resolved_task = replace(resolved_task, task=replace(task, unused_generators=unused_generators))
    return replace(resolved_task, code=code)


def _encode_json_fallback(value: Any) -> object:
    """Return an array as a list, and any other `value` as its type name, since a repr may contain an address."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__qualname__
