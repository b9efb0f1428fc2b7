"""Records the files, directory listings and environment variables that a user's code reads while it runs.

A read belongs to the innermost frame of the user's code. What a library reads for itself, such as a cache, is ignored.
"""

# ruff: noqa: PTH100, PTH111, PTH118, PTH207 (paths and patterns must stay as the code gave them, links unresolved)

import contextlib
import fnmatch
import functools
import glob
import hashlib
import inspect
import linecache
import os
import re
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from curiobench.bench.plugins.import_graph import hash_texts, is_installed
from curiobench.reports.data.records import InputKind

MISSING = "missing"  # the digest of a file that cannot be read
_VIRTUAL_DIRECTORIES = ("/dev/", "/proc/", "/sys/")
_SYSTEM_DIRECTORIES = ("/etc/", "/usr/", "/System/", "/Library/")
# Frames that read for Python or torch, whoever called them: imports, tracebacks and compilation.
_RUNTIME_FILES = re.compile(r"^<frozen importlib|/linecache\.py$|/torch/_(dynamo|inductor)/")
_ENVIRONMENT_CALLER = "curiobench.envs.tasks.checked_env"  # a library's environment may read a user's file
_EVENTS = {"open", "sqlite3.connect", "exec", "os.listdir", "os.scandir", "glob.glob/2"}
_EVENTS |= {"pathlib.Path.glob", "pathlib.Path.rglob"}
_tracers: list["InputTracer"] = []
_thread_state = threading.local()


@dataclass(frozen=True)
class Read:
    kind: InputKind
    name: str  # a path or glob pattern as the code gave it, or a pattern of variable names
    reader: str  # the file name of the code that read it, if known


def hash_variables() -> dict[str, str]:
    """Return a digest of each environment variable by name. The values may be secrets, so they are not returned."""
    with _suspend_tracing():
        return {name: hash_texts(name, value) for name, value in os.environ.items()}


def hash_input(kind: InputKind, name: str, variable_digests: Mapping[str, str]) -> str:
    """Return the current digest of the file, directory listing or environment variables that `name` matches."""
    if kind == "variable":
        return hash_texts(
            *sorted(variable_digests[match] for match in fnmatch.filter(variable_digests, name))
        )
    if kind == "listing":
        paths = [Path(path) for path in glob.glob(name, recursive=True, include_hidden=True)]
        return hash_texts(*sorted(path.name for path in paths if "__pycache__" not in path.parts))
    with contextlib.suppress(OSError, ValueError):
        if Path(name).is_file():  # reading a pipe would block, or consume its data
            with Path(name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return MISSING


class InputTracer:
    """Records the digest of each input that user code reads.

    User code is every file that is not installed, and the files in `source_paths`, which may be installed.
    """

    def __init__(self, source_paths: Collection[str], variable_digests: Mapping[str, str]) -> None:
        self.source_paths, self.variable_digests = source_paths, variable_digests
        self.digests: dict[Read, str] = {}  # at the first read
        self.written_paths: set[str] = set()
        self.iteration_sites: set[tuple[CodeType, int]] = set()

    def get_digests(self) -> dict[Read, str]:
        """Return the digest of each read, omitting outputs: files that the code created later, and deleted files."""
        return {
            read: digest
            for read, digest in list(self.digests.items())
            if read.kind != "file"
            or (
                os.path.abspath(read.name) not in self.written_paths
                if digest == MISSING
                else Path(read.name).exists()
            )
        }

    def record_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Record the read or write that the audit event `event` reports, raised in `frame`."""
        if event == "exec":
            self._record_import(arguments[0], frame)
        elif isinstance(arguments[0], int):  # a file descriptor
            return
        elif event == "open" and arguments[2] & (os.O_TRUNC | os.O_EXCL):
            self.written_paths.add(os.path.abspath(os.fsdecode(arguments[0])))
        elif event == "sqlite3.connect" or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_WRONLY):
            self._record_file(os.fsdecode(arguments[0]), frame)
        elif event == "glob.glob/2":
            self._record_listing(os.path.join(arguments[2] or "", os.fsdecode(arguments[0])), frame)
        elif event.startswith("pathlib."):
            parts = "**" * event.endswith("rglob"), str(arguments[1])
            self._record_listing(os.path.join(glob.escape(str(arguments[0])), *parts), frame)
        elif event == "os.listdir" or (
            event == "os.scandir" and not _is_in_package(frame, "glob", "pathlib")
        ):
            self._record_listing(os.path.join(glob.escape(os.fsdecode(arguments[0] or ".")), "*"), frame)

    def record_variable(self, name: str, frame: FrameType) -> None:
        """Record a read of the environment variable `name`, if user code made it or passed `name` to a library."""
        reader, callees = self._find_reader(frame)
        if reader is None or (reader.f_code, reader.f_lasti) in self.iteration_sites:
            return
        if not callees or any(name in argument for argument in _get_text_arguments(callees[-1])):
            self.record_read("variable", glob.escape(name), reader.f_code.co_filename)

    def record_variable_iteration(self, frame: FrameType) -> None:
        """Record an iteration over `os.environ` as reads of each name or prefix that the reader's file quotes.

        A copy of all variables hides which of them are used.
        """
        reader, callees = self._find_reader(frame)
        if reader and all(_is_in_package(callee, "os", "collections") for callee in callees):
            self.iteration_sites.add((reader.f_code, reader.f_lasti))
            source_text = "".join(linecache.getlines(reader.f_code.co_filename))
            for prefix in re.findall(r"""["']([A-Za-z_]\w+)["'{]""", source_text):
                self.record_read("variable", f"{prefix}*", reader.f_code.co_filename)

    def _record_file(self, name: str, frame: FrameType) -> None:
        path = os.path.abspath(name)
        if path in self.written_paths or path.startswith(_VIRTUAL_DIRECTORIES):
            return
        reader, callees = self._find_reader(frame)
        if reader and (not callees or not _is_library_file(path) or _is_argument(path, callees[-1])):
            self.record_read("file", name, reader.f_code.co_filename)

    def _record_listing(self, pattern: str, frame: FrameType) -> None:
        reader, callees = self._find_reader(frame)
        if reader and all(_is_in_package(callee, "os", "glob", "pathlib") for callee in callees):
            self.record_read("listing", pattern, reader.f_code.co_filename)

    def _record_import(self, code: object, frame: FrameType | None) -> None:
        """Record the file of a module that user code imports, since static analysis misses a computed name."""
        if not (frame and isinstance(code, CodeType) and _is_in_package(frame, "importlib")):
            return
        while frame and _is_in_package(frame, "importlib"):
            frame = frame.f_back
        if frame and self._is_user_frame(frame) and not _is_library_module(code.co_filename):
            self.record_read("file", code.co_filename, frame.f_code.co_filename)

    def record_read(self, kind: InputKind, name: str, reader: str) -> None:
        if (read := Read(kind, name, reader)) not in self.digests:
            self.digests[read] = hash_input(kind, name, self.variable_digests)

    def _find_reader(self, frame: FrameType | None) -> tuple[FrameType | None, list[FrameType]]:
        """Return the innermost frame of the user's code, if any, and the frames that it called, innermost first."""
        callees: list[FrameType] = []
        while frame and not _RUNTIME_FILES.search(frame.f_code.co_filename):
            if self._is_user_frame(frame) or frame.f_globals.get("__name__") == _ENVIRONMENT_CALLER:
                return frame, callees
            if _is_in_package(frame, "curiobench"):
                break
            callees.append(frame)
            frame = frame.f_back
        return None, callees

    def _is_user_frame(self, frame: FrameType) -> bool:
        filename = frame.f_code.co_filename
        return filename in self.source_paths or not (
            is_installed(filename) or filename.startswith("<frozen ") or _is_in_package(frame, "curiobench")
        )


@contextlib.contextmanager
def trace_inputs(source_paths: Collection[str], variable_digests: Mapping[str, str]) -> Iterator[InputTracer]:
    """Yield an `InputTracer` that records this process's reads until the context exits."""
    _install_audit_hook()
    tracer, environ_class = InputTracer(source_paths, variable_digests), type(os.environ)
    _tracers.append(tracer)
    os.environ.__class__ = _TracedEnviron  # there is no audit event for reading a variable
    try:
        yield tracer
    finally:
        os.environ.__class__ = environ_class
        _tracers.remove(tracer)


def notify_variable_read(name: str | None) -> None:
    """Report a read of the environment variable `name`, or an iteration if it is None, to the active tracer.

    torch.compile must call this function while it traces, and not trace it.
    """
    if not _is_tracing() or not (frame := inspect.currentframe()) or not (hook_frame := frame.f_back):
        return
    with _suspend_tracing():
        if (
            hook_frame.f_globals is not globals()
        ):  # the compiler, which reads on behalf of the code that it traces
            if name is not None:
                _tracers[-1].record_read("variable", glob.escape(name), reader="")
        elif hook_frame.f_back and name is None:
            _tracers[-1].record_variable_iteration(hook_frame.f_back)
        elif hook_frame.f_back and name is not None:
            _tracers[-1].record_variable(name, hook_frame.f_back)


class _TracedEnviron(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        notify_variable_read(name)
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        notify_variable_read(None)
        return super().__iter__()


@functools.cache  # a hook cannot be removed
def _install_audit_hook() -> None:
    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _is_tracing() and (frame := inspect.currentframe()) and frame.f_back:
            with _suspend_tracing():
                _tracers[-1].record_event(event, arguments, frame.f_back)

    sys.addaudithook(handle_event)


def _is_tracing() -> bool:
    return bool(_tracers) and not getattr(_thread_state, "suspended", False)


@contextlib.contextmanager
def _suspend_tracing() -> Iterator[None]:
    was_suspended, _thread_state.suspended = getattr(_thread_state, "suspended", False), True
    try:
        yield
    finally:
        _thread_state.suspended = was_suspended


def _is_in_package(frame: FrameType, *packages: str) -> bool:
    """Return whether `frame` runs code of one of the top-level `packages`."""
    return str(frame.f_globals.get("__name__")).partition(".")[0] in packages


def _get_text_arguments(frame: FrameType) -> list[str]:
    """Return the string and path arguments of `frame`'s function, including those in a list, tuple or dict."""
    names, varargs, keywords, values = inspect.getargvalues(frame)
    texts = []
    for value in (values.get(name) for name in (*names, varargs, keywords) if name):
        items = (
            value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
        )
        texts += [os.fsdecode(item) for item in items or () if isinstance(item, str | os.PathLike)]
    return texts


def _is_argument(path: str, frame: FrameType) -> bool:
    """Return whether `frame`'s function was passed `path` or a directory that contains it."""
    return any(
        text and Path(path).is_relative_to(os.path.abspath(os.path.expanduser(text)))
        for text in _get_text_arguments(frame)
    )


def _is_library_module(path: str) -> bool:
    """Return whether `path` is installed, or is one of curiobench's modules, which may be in a checkout."""
    return is_installed(path) or any(
        name.partition(".")[0] == "curiobench" and getattr(module, "__file__", None) == path
        for name, module in list(sys.modules.items())
    )


def _is_library_file(path: str) -> bool:
    """Return whether `path` is installed, or is in a system, hidden or cache directory."""
    relative_path = (
        Path(path).relative_to(Path.cwd()) if Path(path).is_relative_to(Path.cwd()) else Path(path)
    )
    return (
        is_installed(path)
        or str(relative_path).startswith(_SYSTEM_DIRECTORIES)
        or any(part.startswith(".") or "cache" in part.lower() for part in relative_path.parts)
    )
