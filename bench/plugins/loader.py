"""Finds and loads algorithm, bonus and encoder files, built in or the user's."""

import ast
import importlib
import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from curiobench.bench.input_errors import InputError, match_name
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.import_graph import Source, hash_texts
from curiobench.bench.plugins.user_code import execute_source

ALGORITHMS = {
    "random": "learners.random_agent",
    "random_search": "learners.random_search",
    "reinforce": "learners.reinforce",
    "dqn": "learners.dqn",
    "a2c": "learners.a2c",
    "icm": "learners.a2c",  # with the hybrid reward
    "ppo": "learners.ppo",
}
BONUSES = {
    name: f"bonuses.{name}"
    for name in ("icm", "rnd", "count", "e3b", "noveld", "ride", "disagreement", "re3", "ngu")
} | {"shuffled": "bonuses.icm"}


@dataclass(frozen=True)
class Plugin:
    """A file's source as read when the command started. Workers receive it, so they need no shared file system."""

    name: str
    source: Source
    built_in: bool


def find_plugin(kind: str, name: str, base_directory: Path = Path()) -> Plugin:
    """Return the built-in algorithm or bonus `name`, or the .py file `name` relative to `base_directory`."""
    if name.endswith(".py"):
        path = base_directory / Path(name).expanduser()
        try:
            text = importlib.util.decode_source(path.read_bytes())
            return Plugin(path.name, Source("", str(path), text), built_in=False)
        except (OSError, SyntaxError, UnicodeError) as error:
            raise InputError(
                f"cannot read the {kind} file: {path}: {getattr(error, 'strerror', error)}"
            ) from None
    modules_by_name = ALGORITHMS if kind == "algorithm" else BONUSES
    name = match_name(kind, name, modules_by_name)
    return get_builtin_plugin(modules_by_name[name], name)


def get_builtin_plugin(module: str, name: str) -> Plugin:
    """Return the plugin for `curiobench.algos.<module>`, under `name`."""
    source = import_graph.read_source(f"curiobench.algos.{module}")
    assert source is not None
    return Plugin(name, source, built_in=True)


def load_plugin(plugin: Plugin) -> ModuleType:
    """Return the module for `plugin`'s recorded source. A user's file runs anew, so jobs share no globals."""
    source = plugin.source
    if plugin.built_in and import_graph.read_source(source.module) == source:
        return importlib.import_module(source.module)
    module = create_empty_module(source)
    execute_source(source, module)
    return module


def get_summary(plugin: Plugin) -> str:
    """Return the first line of `plugin`'s module docstring."""
    return (ast.get_docstring(ast.parse(plugin.source.text)) or "").partition("\n")[0]


def create_empty_module(source: Source) -> ModuleType:
    """Create a module for `source` and register it in `sys.modules`, without executing the source."""
    module = ModuleType(f"curiobench_plugin_{hash_texts(source.path, source.text)}")
    module.__file__ = source.path
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    return module
