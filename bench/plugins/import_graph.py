"""Collects the sources that a module imports, directly or transitively, without executing any of them.

The traversal is ours because `modulefinder` crashes on namespace packages, misses `import_module("name")` and follows
`TYPE_CHECKING` imports, while `pkgutil` and `importlib.util.find_spec` execute a submodule's parent packages.
"""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, TypeVar, cast

# Never followed, even if they are run from a checkout: each run records their versions instead.
_LIBRARIES = {*sys.stdlib_module_names, "__main__", "envpool", "gymnasium", "numpy", "torch"}
_INSTALL_DIRECTORIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
# Running such a file reports the error, with its traceback.
_PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)
_caches: list[Any] = []

CachedFunction = TypeVar("CachedFunction", bound=Callable[..., Any])


@dataclass(frozen=True)
class Source:
    module: str  # empty for a user's algorithm or bonus file, which is executed and not imported
    path: str
    text: str

    @property
    def is_package(self) -> bool:
        return Path(self.path).stem == "__init__"

    @property
    def top_level_name(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_builtin(self) -> bool:
        return self.top_level_name == "curiobench"

    @property
    def is_installed(self) -> bool:
        return is_installed(self.path)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the module's name and syntax tree, which comments, docstrings and formatting do not affect."""
        try:
            return hash_texts(self.module, repr(_serialize_syntax(_parse_source(self.text))))
        except _PARSE_ERRORS:
            return hash_texts(self.module, self.text)


@functools.cache
def _parse_source(text: str) -> ast.Module:
    return ast.parse(text)


def _serialize_syntax(node: object) -> object:
    """Convert a syntax tree to nested lists, without docstrings. Unlike `ast.dump`, it ignores the Python version."""
    if isinstance(node, list):
        return [_serialize_syntax(child) for child in node if not _is_inert_statement(child)]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value is not None and value != [])
    return [type(node).__name__, *([name, _serialize_syntax(value)] for name, value in fields)]


def _is_inert_statement(node: object) -> bool:
    """Return whether `node` is a docstring, any other bare constant, or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def hash_texts(*texts: str) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 of `texts`."""
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:12]


def is_installed(path: str) -> bool:
    """Return whether `path` is in site-packages or the standard library."""
    return path.startswith(tuple(directory + os.sep for directory in _INSTALL_DIRECTORIES))


def cache_for_command(function: CachedFunction) -> CachedFunction:
    """Memoise `function`, whose result depends on files, until `clear_source_caches` is called."""
    _caches.append(functools.cache(function))
    return cast(CachedFunction, _caches[-1])


def clear_source_caches() -> None:
    """Clear every `cache_for_command` cache, since files may have been edited since a notebook's last command."""
    importlib.invalidate_caches()
    for cache in _caches:
        cache.cache_clear()


@cache_for_command
def collect_imported_sources(
    root: Source, search_paths: tuple[str, ...] = (), excluded_prefixes: tuple[str, ...] = ()
) -> frozenset[Source]:
    """Return `root` and every built-in or user module that it imports, transitively and at any nesting level.

    Installed packages are omitted unless `root` is part of them. `search_paths` are searched before `sys.path`.
    Modules whose names start with one of `excluded_prefixes` are neither returned nor followed.
    """
    sources, pending_sources = {root}, [root]
    while pending_sources:
        for name in list_imports(pending_sources.pop()):
            source = None if name.startswith(excluded_prefixes) else read_source(name, search_paths)
            if not source or source in sources:
                continue
            if source.is_builtin or source.top_level_name == root.top_level_name or not source.is_installed:
                sources.add(source)
                pending_sources.append(source)
    return frozenset(sources)


@cache_for_command
def read_source(module: str, search_paths: tuple[str, ...] = ()) -> Source | None:
    """Return the source of `module`, searching `search_paths` first, or None if it has no readable Python source."""
    spec = _find_module_spec(module, search_paths)
    if spec and spec.origin is None and (package_paths := list(spec.submodule_search_locations or ())):
        return Source(module, str(Path(package_paths[0], "__init__.py")), "")  # a namespace package
    if spec is None or not (path := str(spec.origin)).endswith(".py"):
        return None
    try:
        return Source(module, path, importlib.util.decode_source(Path(path).read_bytes()))
    except (OSError, SyntaxError, UnicodeError):  # importing it reports the error, with its traceback
        return None


@cache_for_command
def _find_module_spec(module: str, search_paths: tuple[str, ...]) -> ModuleSpec | None:
    """Return the spec of `module` without importing its parent packages, or None if it is missing or a library."""
    package, _, name = module.rpartition(".")
    if package:
        package_paths = list(
            getattr(_find_module_spec(package, search_paths), "submodule_search_locations", None) or ()
        )
        return PathFinder.find_spec(name, package_paths) if package_paths else None
    if not name or name in _LIBRARIES:
        return None
    local_spec = PathFinder.find_spec(name, search_paths) if name != "curiobench" else None
    if local_spec and local_spec.origin:
        return local_spec
    try:
        return importlib.util.find_spec(name) or local_spec  # as in Python, a namespace package comes last
    except ValueError:  # an in-memory module, whose `__spec__` is None
        return None


@functools.cache
def list_imports(source: Source) -> set[str]:
    """Return the names that `source` imports and that may be modules, with their parent packages, which also run."""
    try:
        pending_nodes: list[ast.AST] = [_parse_source(source.text)]
    except _PARSE_ERRORS:
        return set()
    names = [source.module]
    package = source.module if source.is_package else source.module.rpartition(".")[0]
    while pending_nodes:
        match pending_nodes.pop():
            case ast.Import(names=aliases):
                names += [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with contextlib.suppress(ImportError):  # a relative import beyond the top-level package
                    base = importlib.util.resolve_name("." * level + (module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in aliases]
            case ast.If(test=ast.Name(id="TYPE_CHECKING"), orelse=else_body):
                pending_nodes += else_body
            case ast.Call(func, [ast.Constant(value=str(name)), *_]) if "import" in ast.unparse(func):
                names.append(name)  # as in `importlib.import_module("helper")`
            # Built-in modules have no such calls, so their expressions are skipped for speed.
            case node if not (source.is_builtin and isinstance(node, ast.expr)):
                pending_nodes += ast.iter_child_nodes(node)
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
