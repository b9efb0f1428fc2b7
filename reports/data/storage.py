"""The layout of a results directory, and the reading and atomic writing of its files.

DIR/experiments/NAME.json     a Manifest: the entries that one command requested
DIR/cells/CELL/STACK.json     a StackRecord: the seeds of one cell that trained together
DIR/cells/CELL/STACK.csv      their curves
DIR/speed/NAME.json           a SpeedRecord
DIR/tuning/NAME.json          a TuningRecord: tuning trials whose runs were removed

A results directory may come from anyone. Every write and deletion is confined to it by `check_inside`, and every
name that becomes part of a path is validated by `check_name`.
"""

import contextlib
import csv
import errno
import io
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from msgspec import Struct

from curiobench.reports.data.migrations import migrate_record
from curiobench.reports.data.records import (
    FORMAT,
    Cell,
    DiskFullError,
    Manifest,
    ResultError,
    StackRecord,
)

Record = TypeVar("Record", bound=Struct)
_FILE_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)


class _Version(Struct):
    format: int


@dataclass(frozen=True)
class StackFiles:
    """The paths of a stack's files, derived from the path of its `record`."""

    record: Path

    @property
    def results_directory(self) -> Path:
        return self.record.parent.parent.parent

    @property
    def curves(self) -> Path:
        return self.record.with_suffix(".csv")

    @property
    def checkpoint(self) -> Path:
        return self.record.with_suffix(".checkpoint.npz")

    @property
    def policy(self) -> Path:
        return self.record.with_suffix(".policy.npz")

    def discard(self) -> None:
        """Delete the record, the curves and the checkpoint."""
        for path in (self.record, self.curves, self.checkpoint):
            delete_file(path, self.results_directory)


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether `path` is `directory` or below it, with the symbolic links of both resolved."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def check_inside(path: Path, root: Path) -> None:
    """Raise ResultError if `path` resolves outside `root`, which the user named and which may itself be a link."""
    if not is_inside(path, root):
        link = next((ancestor for ancestor in (path, *path.parents) if ancestor.is_symlink()), path)
        raise ResultError(
            f"{link} is a link that leaves {root}, to {os.path.realpath(link)!r}: remove the link, or use another --out"
        )


def check_name(name: str, origin: Path) -> str:
    """Return `name`, which was read from `origin`, if it is a plain file name."""
    if not _FILE_NAME.fullmatch(name):
        raise ResultError(f"{origin} is damaged: the stored name {name!r} is not a plain file name")
    return name


def delete_file(path: Path, root: Path) -> None:
    """Delete `path` if it exists. If it is a link, only the link is deleted."""
    check_inside(path.parent, root)
    with wrap_write_errors(path):
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to a ResultError or DiskFullError that names `path`."""
    try:
        yield
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        error_type = DiskFullError if is_disk_full else ResultError
        raise error_type(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def open_atomically(path: Path, root: Path | None = None) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` after it is completely written and synced.

    `root` is the directory that the user named, by default the parent of `path`. A link at `path` is replaced.
    """
    check_inside(path.parent, root or path.parent)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with wrap_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def check_format(path: Path, format_version: int) -> None:
    """Raise ResultError if `format_version`, read from `path`, is newer than this release supports."""
    if format_version > FORMAT:
        raise ResultError(
            f"{path} has format {format_version}, but this release reads up to {FORMAT}: upgrade curiobench"
        )


def write_record(path: Path, record: Struct) -> None:
    root = StackFiles(path).results_directory if isinstance(record, StackRecord) else path.parent.parent
    with open_atomically(path, root) as file:
        file.write(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")


def read_record(path: Path, record_type: type[Record]) -> Record:
    """Decode the JSON in `path` as `record_type`, and migrate it to the current format."""
    try:
        data = path.read_bytes()
        check_format(path, msgspec.json.decode(data, type=_Version).format)
        record = msgspec.json.decode(data, type=record_type)
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        raise ResultError(f"{path} is damaged ({error}): restore or delete it") from error
    if isinstance(record, Manifest | StackRecord):
        migrate_record(record)
    return record


def write_stack(path: Path, record: StackRecord, curves: Sequence[Mapping[str, float | None]]) -> None:
    """Write the curves, then the record: a record that says "finished" always has all its curves.

    A row is one seed at one of at most 100 log points. `seed`, `steps` and `seconds` are always
    filled; any other column is empty where it was not measured.
    """
    columns = {"seed": None, "steps": None, "seconds": None} | {key: None for row in curves for key in row}
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(curves)
    with open_atomically(path.with_suffix(".csv"), StackFiles(path).results_directory) as file:
        file.write(text.getvalue().encode())
    write_record(path, record)


def list_manifest_paths(results_directory: Path) -> list[Path]:
    return sorted(results_directory.glob("experiments/[!.]*.json"))


def list_speed_paths(results_directory: Path) -> list[Path]:
    return sorted(results_directory.glob("speed/[!.]*.json"))


def get_cell_directory(results_directory: Path, cell: Cell) -> Path:
    return results_directory / "cells" / check_name(Path(cell.id).name, results_directory)


def list_stack_paths(results_directory: Path, cell: Cell) -> list[Path]:
    return sorted(get_cell_directory(results_directory, cell).glob("[!.]*.json"))
