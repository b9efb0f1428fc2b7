"""Looks up the names in a stored cell, which may come from anyone, in registries and in the `--code` directory."""

import contextlib
import os
import re
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from curiobench.bench.experiment.parsing import parse_kwargs
from curiobench.bench.experiment.task_lookup import ResolvedTask, find_task
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins import import_graph, loader
from curiobench.bench.training.policy_migration import find_retired_task
from curiobench.reports.data.records import Cell
from curiobench.reports.data.storage import is_inside

# String arguments that select among a simulator's built-in variants. Any other may name a file or a program.
_VARIANT_ARGUMENTS = {
    *("desc", "map_name"),  # toy text
    *("maze_map", "reward_type", "target_position", "target_rotation", "tasks_to_complete"),  # robotics
    *("touch_get_obs", "touch_visualisation", "hand_task", "adroit_task"),
    *("env_name", "map_id", "rules", "scenario", "task", "task_name"),
}
_PLAIN_TEXT = re.compile(r"[\w -]*")


@dataclass(frozen=True)
class StoredNames:
    """Resolves the plugin and task names of the untrusted `cell`, loading user code only from `code_directory`."""

    cell: Cell
    results_directory: Path
    code_directory: Path | None

    def find_plugin(self, kind: str, name: str) -> loader.Plugin:
        """Return the built-in plugin `name`, or the entry of `code_directory` with exactly that file name."""
        if not name.endswith(".py"):
            return loader.find_plugin(kind, name)
        code_directory = self._require_code_directory()
        paths_by_name = {path.name: path for path in code_directory.glob("*.py")}
        if name not in paths_by_name:
            raise InputError(f"cannot read the {kind} file: {code_directory} has no file named {name!r}")
        return loader.find_plugin(kind, str(paths_by_name[name].absolute()))

    def find_task(self) -> ResolvedTask:
        """Return the cell's task, after validating its module name and `env_kwargs`."""
        env_kwargs = parse_kwargs(self.cell.protocol.get("env_kwargs", ""))
        module, separator, _ = self.cell.env.strip().rpartition(":")
        # The user's own environment defines the meaning of its arguments.
        if not (separator and self._check_module(module)):
            for name, value in env_kwargs.items():
                for text in _iterate_strings(value):
                    self._check_argument(name, text)
        if retired_task := find_retired_task(self.cell, env_kwargs):
            return ResolvedTask(retired_task)
        search_directory = self.code_directory.resolve() if self.code_directory else Path.cwd()
        with contextlib.ExitStack() as stack:
            if self._is_in_results_directory(Path.cwd()):
                # `find_task` also imports from the working directory. The standard library is importable anyway.
                search_directory = (
                    search_directory if self.code_directory else Path(sysconfig.get_path("stdlib"))
                )
                stack.enter_context(contextlib.chdir(search_directory))
            return find_task(
                self.cell.env, self.cell.backend, search_directory, env_kwargs, validate_kwargs=False
            )

    def _require_code_directory(self) -> Path:
        if self.code_directory is None:
            raise InputError(
                f"{self.cell.id} needs code of your own: give the directory that holds it with --code"
            )
        return self.code_directory

    def _is_in_results_directory(self, path: Path) -> bool:
        """Return whether `path` goes through the results directory, other than a part of it that `--code` names."""
        code_directory = self.code_directory
        if (
            code_directory
            and is_inside(code_directory, self.results_directory)
            and is_inside(path, code_directory)
        ):
            return False
        parents = Path(os.path.normpath(path.absolute())).parents
        return any(is_inside(ancestor, self.results_directory) for ancestor in (path, *parents))

    def _is_user_path(self, path: Path) -> bool:
        return (
            self.code_directory is not None
            and is_inside(path, self.code_directory)
            and not self._is_in_results_directory(path)
        )

    def _check_module(self, module: str) -> bool:
        """Return True for a module in `code_directory`, and False for an installed Gymnasium environment."""
        search_paths = (str(self._require_code_directory().resolve()),)
        is_valid = all(part.isidentifier() and part != "__main__" for part in module.split("."))
        # `import_graph` does not read Gymnasium itself.
        if is_valid and f"{module}.".startswith("gymnasium.envs."):
            return False
        if is_valid and (source := import_graph.read_source(module, search_paths)):
            path = Path(source.path)
            if (
                path.is_relative_to(search_paths[0])
                and not source.is_installed
                and not self._is_in_results_directory(path)
            ):
                return True
            imported_names = (
                name
                for imported_source in import_graph.collect_imported_sources(source)
                for name in import_graph.list_imports(imported_source)
            )
            if not self._is_in_results_directory(path) and any(
                name.partition(".")[0] == "gymnasium" for name in imported_names
            ):
                return False
        raise InputError(
            f"{self.cell.id} names the module {module!r}, which is neither in --code {self.code_directory} nor an"
            " installed Gymnasium environment"
        )

    def _check_argument(self, name: str, text: str) -> None:
        """Raise `InputError` if `text`, from the `env_kwargs` entry `name`, may name a file outside `--code`."""
        if not text or (name in _VARIANT_ARGUMENTS and _PLAIN_TEXT.fullmatch(text)):
            return
        # Each word is checked too, since some arguments are command lines.
        paths = (Path(os.path.expanduser(word)) for word in (text, *text.split()))  # noqa: PTH111
        if not text.isprintable() or not all(map(self._is_user_path, paths)):
            raise InputError(
                f"{self.cell.id} has env_kwargs {name}={text!r}, which may name a file: if you trust it, give"
                " --code a directory that contains that path, relative to the working directory"
            )


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, str | bytes):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)
