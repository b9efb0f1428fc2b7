"""Finds the state that a function can reach without its arguments, and detects changes to it.

A traced graph takes the tensors of that state as inputs, and has its Python values compiled in as constants.
"""

import contextlib
import datetime
import functools
import hashlib
import inspect
import itertools
import logging
import operator
import os
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBRARIES = {*sys.stdlib_module_names, "curiobench", "gymnasium", "msgspec", "numpy", "optree", "torch"}
_PLUGIN_PACKAGES = ("curiobench.algos.learners.", "curiobench.algos.bonuses.")
# Their Python values are constant between calls, or are part of a program's name.
_UNGUARDED_PACKAGES = ("curiobench.algos.runtime.", "curiobench.envs.")
_FUNCTION_WRAPPERS = (functools.partial, property, staticmethod, classmethod)
_CONSTRUCTORS = ("__init__", "__post_init__")
_SCALAR_TYPES = (
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    torch.dtype,
    torch.device,
    range,
)
_CLOCKS = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time, datetime.datetime)
_FILE_READERS = (np.load, np.loadtxt, np.genfromtxt, np.fromfile, torch.load)
_EXTERNAL_SOURCE_IDS = {id(x) for x in (*_CLOCKS, *_FILE_READERS, os.environ, os.getenv, os.urandom)}
_IO_NAMES = {"open", "print", "breakpoint", "read_text", "read_bytes", "write_text", "write_bytes"}
_MAX_VALUE_COUNT, _MAX_PICKLED_BYTES = 20_000, 2**20  # checking either takes about a millisecond
_get_cell_contents = operator.attrgetter("cell_contents")


class ClosureState:
    """The state that `function` reaches through its closure, and through the globals and classes of plugin code.

    A class may list in `untraced_attributes` the attributes that traced code never reads.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.tensors: dict[str, Tensor] = {}  # by path
        self.external_source: str | None = None  # the path of a clock, a file or a generator
        self._containers: dict[str, Iterable[Any]] = {}  # lists, and live views of dicts
        self._cells: dict[str, CellType] = {}
        self._namespaces: dict[str, Mapping[str, Any]] = {}  # of modules and classes; paths end in the key
        self._opaque_objects: dict[str, object] = {}  # compared by their pickles
        self._hasher = hashlib.sha256()
        self._traverse(function)
        self._keys = [path.rpartition("/")[2] for path in self._namespaces]
        self._initial_values, self._initial_pickles = self._read_values(), self._pickle_opaque_objects()
        self._initial_sizes = [len(list(container)) for container in self._containers.values()]
        self.digest = hashlib.sha256(b"".join([self._hasher.digest(), *self._initial_pickles])).hexdigest()

    def is_too_large(self) -> bool:
        """Return whether `find_change` would take longer than a compiled call saves."""
        pickled_bytes = sum(map(len, self._initial_pickles))
        return len(self._initial_values) > _MAX_VALUE_COUNT or pickled_bytes > _MAX_PICKLED_BYTES

    def find_change(self) -> str | None:
        """Return the path of a Python value or a tensor binding that has changed since construction, or None."""
        values, initial_values = self._read_values(), self._initial_values
        if len(values) != len(initial_values):
            sizes = zip(self._containers.items(), self._initial_sizes, strict=True)
            return next(path for (path, container), size in sizes if len(list(container)) != size)
        if not all(map(operator.is_, values, initial_values)):
            for path, value, initial_value in zip(self._list_paths(), values, initial_values, strict=True):
                if value is not initial_value and not _is_equal_scalar(value, initial_value):
                    return path
        if self._opaque_objects:
            pickles = zip(
                self._opaque_objects, self._pickle_opaque_objects(), self._initial_pickles, strict=True
            )
            return next((path for path, current, initial in pickles if current != initial), None)
        return None

    def _read_values(self) -> list[Any]:
        """Return every guarded value. This runs before each compiled call, so it has no loop in Python."""
        return [
            *itertools.chain.from_iterable(self._containers.values()),
            *map(_get_cell_contents, self._cells.values()),
            *map(operator.getitem, self._namespaces.values(), self._keys),
        ]

    def _list_paths(self) -> Iterator[str]:
        """Yield the path of each of `_read_values`."""
        for path, container in self._containers.items():
            names = getattr(container, "mapping", None)  # of a dict's view
            yield from (
                (f"{path.removesuffix('/')}/{name}" for name in names) if names else (path for _ in container)
            )
        yield from itertools.chain(self._cells, self._namespaces)

    def _pickle_opaque_objects(self) -> list[bytes]:
        return [pickle.dumps(node) for node in self._opaque_objects.values()]

    def _traverse(self, function: Callable[..., Any]) -> None:
        visited: dict[tuple[int, bool], object] = {}  # holds each node, so that its id is not reused
        queue: deque[tuple[str, Any, bool]] = deque([("", function, True)])
        while queue:
            path, node, is_guarded = queue.popleft()
            module_name = _get_module_name(node)
            if not _is_library(module_name) or module_name.startswith("curiobench."):
                is_guarded = not module_name.startswith(_UNGUARDED_PACKAGES)
            if is_guarded:
                self._hasher.update(f"{path}={_describe_value(node)};".encode(errors="replace"))
            if isinstance(node, _SCALAR_TYPES) or (id(node), is_guarded) in visited:
                continue
            visited[id(node), is_guarded] = node
            if id(node) in _EXTERNAL_SOURCE_IDS or isinstance(node, logging.Logger):
                self.external_source = path
            elif isinstance(node, Tensor):
                if (id(node), not is_guarded) not in visited:
                    self.tensors[path] = node
                queue += [(f"{path}/{name}", child, False) for name, child in vars(node).items()]
            else:
                children = self._register_node(path, node, is_guarded)
                queue += [(f"{path}/{name}", child, is_guarded) for name, child in children.items()]

    def _register_node(self, path: str, node: Any, is_guarded: bool) -> Mapping[Any, Any]:
        """Record how to detect changes to `node`, if it `is_guarded`, and return its children by name."""
        if isinstance(node, FunctionType):
            return self._register_function(path, node, is_guarded)
        if isinstance(node, type):
            return self._register_class(path, node)
        if isinstance(node, ModuleType):  # `_register_names` has followed the attributes that the code uses
            return {}
        if isinstance(node, _FUNCTION_WRAPPERS) or inspect.isroutine(node):
            names = ("func", "args", "keywords", "fget", "__func__", "__self__")
            return {name: getattr(node, name) for name in names if hasattr(node, name)}
        if isinstance(node, tuple):
            return dict(enumerate(node))
        if isinstance(node, list | deque | dict):
            if is_guarded:
                self._containers[path] = node.values() if isinstance(node, dict) else node
                if isinstance(node, dict):
                    self._containers[f"{path}/"] = node.keys()
            return node if isinstance(node, dict) else dict(enumerate(node))
        if hasattr(node, "__dict__") and not isinstance(node, random.Random | np.ndarray):
            if is_guarded:
                self._containers[path] = vars(node).values()
            excluded = getattr(type(node), "untraced_attributes", ())
            return {name: x for name, x in vars(node).items() if name not in excluded} | {"class": type(node)}
        if is_guarded:
            try:
                pickle.dumps(node)
                self._opaque_objects[path] = node
            except (pickle.PicklingError, TypeError, AttributeError):
                if isinstance(node, Iterator):  # a generator or an open file, whose position cannot be read
                    self.external_source = path
        return {}

    def _register_function(self, path: str, function: FunctionType, is_guarded: bool) -> dict[str, Any]:
        children: dict[str, Any] = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable is not assigned yet
                children[name] = cell.cell_contents
                if is_guarded:
                    self._cells[f"{path}/{name}"] = cell
        if _is_library(_get_module_name(function)):
            return children
        names = sorted(_collect_names(function.__code__))
        # A name may also be a module that the function imports itself, or one that it holds in its closure.
        local_names = set(names) - function.__globals__.keys()
        modules = {name: sys.modules[name] for name in sorted(local_names & sys.modules.keys())}
        modules |= {name: x for name, x in children.items() if isinstance(x, ModuleType)}
        for name, module in modules.items():
            children |= self._register_names(path, f"{name}/", vars(module), names, {id(module)})
        children |= self._register_names(path, "", function.__globals__, names, set())
        if io_names := _IO_NAMES.intersection(names):
            self.external_source = min(io_names)
        return children | {
            "defaults": (function.__defaults__, function.__kwdefaults__),
            "attributes": vars(function),
        }

    def _register_names(
        self, path: str, prefix: str, namespace: Mapping[str, Any], names: list[str], module_ids: set[int]
    ) -> dict[str, Any]:
        """Guard the `names` in a module's `namespace`, and in the modules among them. Returns their values."""
        children = {}
        for name in names:
            if name in namespace:
                value = children[prefix + name] = namespace[name]
                if not _is_library(namespace.get("__name__", "")):
                    self._namespaces[f"{path}/{prefix}{name}"] = namespace
                if isinstance(value, ModuleType) and id(value) not in module_ids:
                    module_ids.add(id(value))
                    children |= self._register_names(path, f"{prefix}{name}/", vars(value), names, module_ids)
        return children

    def _register_class(self, path: str, cls: type) -> dict[str, Any]:
        if _is_library(cls.__module__):
            return {}
        children: dict[str, Any] = {"bases": cls.__bases__}
        for name, value in vars(cls).items():
            is_code = isinstance(value, FunctionType | property)
            is_internal = name.startswith(("__", "_abc_", "_field")) or inspect.isdatadescriptor(value)
            if name not in _CONSTRUCTORS and (is_code or not is_internal):
                self._namespaces[f"{path}/{name}"], children[name] = vars(cls), value
        return children


def _get_module_name(node: object) -> str:
    """Return the name of the module that defines `node`, if it is a function or a class, or else its type."""
    if isinstance(node, FunctionType):
        return str(node.__globals__.get("__name__"))
    return str((node if isinstance(node, type) else type(node)).__module__)


def _is_library(module_name: str) -> bool:
    """Return whether the globals and classes of that module can be taken as constant."""
    return module_name.partition(".")[0] in _LIBRARIES and not module_name.startswith(_PLUGIN_PACKAGES)


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    return set(code.co_names).union(*(_collect_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _describe_value(node: object) -> str:
    """Return a scalar's value, or what identifies any other `node` across processes."""
    if isinstance(node, _SCALAR_TYPES):
        return repr(node)
    if isinstance(node, FunctionType):  # it may come from a package that a program's name does not cover
        return _describe_code(node.__code__)
    is_code = isinstance(node, type) or inspect.isroutine(node)
    return getattr(node, "__qualname__", "") if is_code else type(node).__qualname__


def _is_equal_scalar(value: object, other: object) -> bool:
    return isinstance(value, _SCALAR_TYPES) and type(value) is type(other) and repr(value) == repr(other)


def _describe_code(constant: object) -> str:
    """Return a code object's instructions, names and constants, or the value of one of those constants."""
    if isinstance(constant, CodeType):
        return repr([constant.co_code, constant.co_names, *map(_describe_code, constant.co_consts)])
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
