"""Reads the declarations of an algorithm or bonus file, such as `Config` and `PRESETS`."""

import ast
import dataclasses
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from curiobench.algos.declarations import Workload
from curiobench.algos.settings import Presets
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.import_graph import cache_for_command
from curiobench.bench.plugins.loader import Plugin
from curiobench.bench.plugins.user_code import UserCode, discover_dependencies
from curiobench.envs.tasks.task import Task

# Maps each field of `PluginMetadata` to the module-level name that declares it.
_DECLARATION_NAMES = {
    "config": "Config",
    "presets": "PRESETS",
    "speed_preset": "SPEED_PRESET",
    "discrete_only": "DISCRETE_ONLY",
    "takes_bonus": "TAKES_BONUS",
    "monte_carlo": "MONTE_CARLO",
    "coded_obs": "CODED_OBS",
    "episodic": "EPISODIC",
    "architecture": "ARCHITECTURE",
    "workload": "workload",
}


@dataclass(frozen=True)
class NoConfig:
    """The `Config` of a file that declares no settings."""


@dataclass(frozen=True)
class PluginMetadata:
    """A plugin's declarations, which docs/extending.md describes."""

    config: type = NoConfig
    presets: Presets = field(default_factory=dict)
    speed_preset: Mapping[str, Any] = field(default_factory=dict)
    discrete_only: bool = False
    takes_bonus: bool = True
    monte_carlo: bool = False
    coded_obs: bool = False
    episodic: bool | Callable[[Any], bool] = False
    architecture: tuple[str, ...] = ()
    workload: Callable[[Any], Workload] = lambda config: Workload()
    defined_names: frozenset[str] = frozenset()  # the globals of a user's file
    code: UserCode = field(default_factory=UserCode)
    error: str | None = None  # the traceback of a user's file that failed to load

    def get_preset(self, task: Task) -> dict[str, Any]:
        """Return the merged presets that apply to `task`."""
        return {name: value for key in task.preset_keys for name, value in self.presets.get(key, {}).items()}


@cache_for_command
def read_metadata(plugin: Plugin) -> PluginMetadata:
    """Return the declarations of `plugin`, and for a user's file its dependencies and any load error.

    In a built-in file only the declarations are executed, so that validation and `--help` do not import torch.
    """
    source = plugin.source
    if plugin.built_in:
        module = loader.create_empty_module(source)
        exec(compile(_extract_declarations(ast.parse(source.text)), source.path, "exec"), vars(module))
        return extract_metadata(module)

    def load_metadata() -> PluginMetadata:
        try:
            module = loader.load_plugin(plugin)
        except (Exception, SystemExit):
            return PluginMetadata(error=traceback.format_exc().strip())
        return replace(extract_metadata(module), defined_names=frozenset(vars(module)))

    search_paths = (str(Path(source.path).absolute().parent),)
    metadata, code = discover_dependencies(load_metadata, [source], search_paths)
    return replace(metadata, code=code)


def extract_metadata(module: ModuleType) -> PluginMetadata:
    """Return the declarations among the attributes of `module`."""
    declarations = {
        key: getattr(module, name) for key, name in _DECLARATION_NAMES.items() if hasattr(module, name)
    }
    metadata = PluginMetadata(**declarations)
    if not dataclasses.is_dataclass(metadata.config):
        raise InputError(f"Config in {module.__file__} must be a dataclass")
    return metadata


def _extract_declarations(tree: ast.Module) -> ast.Module:
    """Return the statements of `tree` that bind or modify a declaration, and those that they depend on."""
    modified_names = {node: _find_modified_names(node) for node in tree.body}
    required_names, retained_nodes = set(_DECLARATION_NAMES.values()), set[ast.stmt]()
    while (
        new_nodes := {node for node, names in modified_names.items() if names & required_names}
        - retained_nodes
    ):
        retained_nodes |= new_nodes
        required_names = required_names.union(*map(_find_referenced_names, new_nodes))
    return ast.Module([node for node in tree.body if node in retained_nodes], [])


def _find_modified_names(node: ast.stmt) -> set[str]:
    """Return the names that `node` binds. A statement like `PRESETS.update(...)` may modify any name in it."""
    match node:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
    return _find_referenced_names(node)


def _find_referenced_names(node: ast.stmt) -> set[str]:
    """Return the names in `node`, except class fields, since a field may have the name of a function."""
    fields = {
        field.target
        for child in ast.walk(node)
        if isinstance(child, ast.ClassDef)
        for field in child.body
        if isinstance(field, ast.AnnAssign)
    }
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name) and child not in fields}
