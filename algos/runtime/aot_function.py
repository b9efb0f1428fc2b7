"""Functions compiled ahead of time, and cached on disk so that later runs load them without tracing.

A program's inputs are its function's arguments and every tensor in its closure: weights, state and `PerSeed`
settings. Only shapes and plain Python values are compiled in, and the name of its `.program` file covers those. That
file holds metadata, and names a `.library` file by the hash of the traced graph. So functions that trace to the same
graph are compiled once, as a learner's update is for all tasks of one shape and all bonuses.
"""

import ast
import contextlib
import hashlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import filelock
import optree
import torch
from torch import Tensor

from curiobench.algos.runtime import onednn_matmul, torch_internals
from curiobench.algos.runtime.closure_state import ClosureState
from curiobench.algos.runtime.closure_tracing import (
    CONSTANT_TYPES,
    BuildError,
    TracedFunction,
    format_path,
    trace_function,
)
from curiobench.envs.tracing import UntraceableError, is_tracing

Metadata = dict[str, Any]


class RestartRequiredError(Exception):
    """A failed trace has left the run's Python state half changed. The cache now says to run that function eagerly."""


class AotFunction:
    """Replaces `function` with a program wherever the two are equivalent, and otherwise calls it eagerly.

    With `check_calls`, it checks the arguments' shapes and the compiled-in Python values before each call.
    `on_eager(reason)` is called when `function` first runs eagerly.
    """

    untraced_attributes = (
        "path_stem",
        "on_eager",
        "closure_state",
        "state_inputs",
        "state_tensors",
        "run_library",
    )

    def __init__(
        self,
        function: Callable[..., Any],
        path_stem: Path,
        on_eager: Callable[[str], None] = lambda reason: None,
        check_calls: bool = True,
    ) -> None:
        self.function, self.path_stem, self.on_eager = function, path_stem, on_eager
        self.check_calls, self.is_loaded = check_calls, False
        self.eager_reason: str | None = None

    def __call__(self, *args: Any) -> Any:
        if self.eager_reason or is_tracing():  # if traced, it becomes part of the caller's program
            return self.function(*args)
        if not self.is_loaded:
            self._load_library(args)
        if self.check_calls and self.eager_reason is None and (reason := self._find_mismatch(args)):
            self._switch_to_eager(reason)
        if self.eager_reason:
            return self.function(*args)
        leaves = optree.tree_leaves(cast(Any, args)) if args else []
        inputs = [leaf.contiguous() for leaf in leaves if isinstance(leaf, Tensor)]
        return self.result_structure.unflatten(self.run_library(inputs + self.state_inputs))

    def precompile_and_run_eagerly(self, *args: Any) -> Any:
        """On the first call, build the program unless it is cached or being built elsewhere. Then call `function`."""
        if not self.is_loaded and not is_tracing():
            self.is_loaded = True
            with contextlib.suppress(filelock.Timeout, RestartRequiredError):
                self._read_or_build(args, ClosureState(self.function), precompile_only=True)
        return self.function(*args)

    def _find_mismatch(self, args: tuple[Any, ...]) -> str | None:
        """Return why the program does not apply to a call with `args`, or None if it does."""
        if _describe_call(args) != self.signature:
            return "an argument's shape or Python value changes between calls"
        if path := self.closure_state.find_change():
            return f"{format_path(path)} changes between calls, and is not a tensor updated in place"
        if list(map(Tensor.data_ptr, self.state_tensors)) != self.state_addresses:
            return "the storage of a tensor was replaced"
        return None

    def _switch_to_eager(self, reason: str) -> None:
        """Run eagerly from now on. Further checks would take time in proportion to state that may keep growing."""
        self.eager_reason = reason
        self.on_eager(reason)

    def _load_library(self, args: tuple[Any, ...]) -> None:
        self.closure_state, self.signature = ClosureState(self.function), _describe_call(args)
        metadata, library = self._read_or_build(args, self.closure_state, precompile_only=False)
        self.is_loaded = True
        if reason := metadata.get("eager_reason"):
            self._switch_to_eager(reason)
            return
        self.state_tensors = [self.closure_state.tensors[path] for path in metadata["state"]]
        self.state_inputs = [tensor.detach() for tensor in self.state_tensors]
        self.state_addresses = [tensor.data_ptr() for tensor in self.state_tensors]
        self.result_structure = optree.tree_structure(ast.literal_eval(metadata["result"]))
        self.run_library = torch_internals.load_library(library)
        is_large = metadata["max_multiplication_count"] >= onednn_matmul.MIN_MULTIPLICATION_COUNT
        if is_large and onednn_matmul.is_onednn_faster():
            self.run_library = onednn_matmul.wrap_with_onednn(self.run_library)

    def _read_or_build(
        self, args: tuple[Any, ...], state: ClosureState, precompile_only: bool
    ) -> tuple[Metadata, bytes]:
        """Return the metadata and library for `args` and `state`: from the cache if it matches, or else built."""
        key = hashlib.sha256(repr([_describe_call(args), state.digest]).encode()).hexdigest()[:16]
        path = self.path_stem.with_name(f"{self.path_stem.name}-{key}.program")

        def describe_state(paths: Iterable[str]) -> dict[str, str]:
            return {name: _describe_layout(state.tensors[name]) for name in paths if name in state.tensors}

        def read_cached() -> tuple[Metadata, bytes] | None:
            metadata = json.loads(_read_cache_file(path) or "{}")
            if not metadata:
                return None
            if "eager_reason" in metadata:
                return metadata, b""
            library = _read_cache_file(path.with_name(metadata["library"]))
            is_valid = metadata["state"] == describe_state(metadata["state"])
            return (metadata, library) if library and is_valid else None

        def build() -> tuple[Metadata, bytes]:
            try:
                # Tracing executes the function, and results must not depend on whether the cache was warm.
                with _preserve_values(() if precompile_only else state.tensors.values()):
                    traced = trace_function(self.function, args, state)
            except (UntraceableError, RuntimeError, TypeError) as error:
                # If the function itself is at fault, the eager call raises the error again.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                _write_cache_file(path, json.dumps({"eager_reason": reason}).encode())
                raise RestartRequiredError(reason) from error
            library_path = path.with_name(f"{_hash_graph(traced)}.library")
            metadata = {
                "state": describe_state(traced.state_paths),
                "result": traced.result_template,
                "max_multiplication_count": traced.max_multiplication_count,
                "library": library_path.name,
            }
            _write_cache_file(path, json.dumps(metadata).encode())
            with _make_lock(library_path, wait=not precompile_only):
                return metadata, _read_cache_file(library_path) or _build_library(traced, library_path)

        if program := read_cached():
            return program
        with _make_lock(self.path_stem, wait=not precompile_only):
            return read_cached() or build()


def _describe_call(args: tuple[Any, ...]) -> object:
    """Return a signature of `args` that is equal for calls that one program can serve."""
    leaves, structure = optree.tree_flatten(cast(Any, args))
    return structure, list(map(_describe_argument, leaves)), torch.is_grad_enabled()


def _describe_argument(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.requires_grad
    return repr(leaf) if isinstance(leaf, CONSTANT_TYPES) else type(leaf).__qualname__


def _build_library(traced: TracedFunction, path: Path) -> bytes:
    try:
        library = torch_internals.build_library(traced.module, traced.example_inputs)
    except Exception as error:
        raise BuildError(str(error)) from error
    _write_cache_file(path, library)
    return library


def _make_lock(path: Path, wait: bool) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), timeout=-1 if wait else 0)


def _compute_checksum(path: Path, content: bytes) -> bytes:
    """Hash `content` with the file's name, so that a renamed file is rejected."""
    return hashlib.sha256(f"{path.parent.name}/{path.name}".encode() + content).hexdigest().encode()


def _read_cache_file(path: Path) -> bytes | None:
    """Return the content of a cache file, or None if it is missing or fails its checksum."""
    with contextlib.suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == _compute_checksum(path, content):
            return content
    return None


def _write_cache_file(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):  # on a full disk, the next run builds it again
        path.write_bytes(_compute_checksum(path, content) + b"\n" + content)


def _hash_graph(traced: TracedFunction) -> str:
    """Hash all that determines a library. The cache directory covers the torch version and the processor."""
    module = traced.module
    constants = [getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr")]
    cache_key_parts = [
        module.code,
        [constant.tolist() for constant in constants],
        [*map(_describe_layout, traced.example_inputs + constants)],
        inspect.getsource(torch_internals),
    ]
    return hashlib.sha256(repr(cache_key_parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def _preserve_values(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Restore the contents of `tensors` on exit."""
    backups = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.is_inference()]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, backup in backups:
                tensor.copy_(backup)


def _describe_layout(tensor: Tensor) -> str:
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return f"{tensor.dtype}{list(tensor.shape)}{strides}"
