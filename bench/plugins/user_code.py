"""Discovers the dependencies of user code, and executes the text that was recorded when the command started.

The finder and `exec_module` are ours because the standard finders need the files on disk, and `SourceLoader` neither
seeds the global generators nor keeps tracebacks on the recorded text after a file is edited.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.import_graph import Source, hash_texts, is_installed
from curiobench.bench.plugins.input_tracing import hash_variables, trace_inputs

Result = TypeVar("Result")


@dataclass(frozen=True)
class UserCode:
    """The sources and other inputs that one algorithm, bonus, encoder or environment depends on."""

    sources: frozenset[Source] = frozenset()
    search_paths: tuple[str, ...] = ()  # the directories that contain its modules
    data: tuple[str, ...] = ()  # digests of its other inputs, such as files and environment variables

    @functools.cached_property
    def source_paths(self) -> frozenset[str]:
        return frozenset(source.path for source in self.sources if not source.is_builtin)

    @functools.cached_property
    def digest(self) -> str:
        return hash_texts(
            *sorted(source.digest for source in self.sources if not source.is_builtin), *self.data
        )

    @property
    def modules(self) -> dict[str, Source]:
        """The user's uninstalled modules by name, which workers import from their recorded text."""
        return {
            source.module: source
            for source in self.sources
            if source.module and not (source.is_builtin or source.is_installed)
        }


def discover_dependencies(
    run_user_code: Callable[[], Result], roots: Iterable[Source], search_paths: tuple[str, ...]
) -> tuple[Result, UserCode]:
    """Call `run_user_code`, and return its result and the `UserCode` that it depends on.

    That is `roots`, their static imports, and the modules and inputs that the call imports or reads.
    """

    def collect_sources(
        root_sources: Iterable[Source], import_paths: tuple[str, ...] = search_paths
    ) -> frozenset[Source]:
        return frozenset[Source]().union(
            *(import_graph.collect_imported_sources(root, import_paths) for root in root_sources)
        )

    code = UserCode(collect_sources(roots), search_paths)
    with make_importable(code), trace_inputs(code.source_paths, hash_variables()) as tracer:
        initial_modules = set(sys.modules)
        result = run_user_code()
        module_paths = {
            name: getattr(sys.modules[name], "__dict__", {}).get("__file__")
            for name in set(sys.modules) - initial_modules
        }
        # Importing by a computed name, or after changing `sys.path`, hides a module from its import statements.
        dynamic_imports = [
            name
            for name, path in module_paths.items()
            if path and not is_installed(path) and name not in code.modules
        ]
        import_paths = (*search_paths, *sys.path)
        dynamic_sources = [
            source
            for name in dynamic_imports
            if (source := import_graph.read_source(name, import_paths)) and not source.is_builtin
        ]
        sources = code.sources | collect_sources(dynamic_sources, import_paths)
    for name in UserCode(sources).modules.keys() - code.modules.keys():
        sys.modules.pop(name, None)
    # Directories are omitted, so that a project may be moved.
    data = {
        f"{read.kind} {Path(read.name).name} {digest}"
        for read, digest in tracer.get_digests().items()
        if read.name not in UserCode(sources).source_paths
    }
    return result, UserCode(sources, search_paths, tuple(sorted(data)))


@contextlib.contextmanager
def make_importable(*codes: UserCode) -> Iterator[None]:
    """Import the modules of `codes` from their recorded text, within the context.

    They are executed again on first import, so that earlier jobs and later file edits have no effect.
    """
    modules = {name: source for code in codes for name, source in code.modules.items()}
    top_level_names = {source.top_level_name for source in modules.values()}

    def pop_modules() -> dict[str, ModuleType]:
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name.partition(".")[0] in top_level_names
        }

    finder, saved_modules = _RecordedSourceFinder(modules), pop_modules()
    search_paths = [directory for code in codes for directory in code.search_paths]
    sys.meta_path.insert(0, finder)
    sys.path += search_paths
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for directory in search_paths:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(directory)]
        pop_modules()
        sys.modules.update(saved_modules)


def execute_source(source: Source, module: ModuleType) -> None:
    """Execute `source` in `module`, with the global generators seeded identically in every process."""
    from curiobench.envs.tasks.global_rng import (  # NumPy is slow to import
        IsolatedRng,
        preserve_global_rng,
        register_module_rngs,
    )

    # Tracebacks then show the recorded lines, on any machine.
    lines = source.text.splitlines(keepends=True)
    linecache.cache[source.path] = len(source.text), None, lines, source.path
    with preserve_global_rng(), IsolatedRng(int(hash_texts(source.module), 16)):
        exec(compile(source.text, source.path, "exec"), vars(module))
    register_module_rngs(module)


class _RecordedSourceFinder(importlib.abc.MetaPathFinder):
    """Finds the modules in `sources`, whether or not their files exist on this machine."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self.sources = sources

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self.sources.get(fullname)) is None:
            return None
        loader = _RecordedSourceLoader(source)
        return importlib.util.spec_from_file_location(fullname, source.path, loader=loader)


class _RecordedSourceLoader(SourceFileLoader):
    """Executes the text of `source` instead of its file. The base class provides package paths and resources."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.module, source.path)
        self.source = source

    def exec_module(self, module: ModuleType) -> None:
        execute_source(self.source, module)
