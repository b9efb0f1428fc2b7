"""Reads and writes checkpoints and policies as NumPy archives, which have checksums and contain no code."""

import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curiobench.reports.data.records import FORMAT, ResultError
from curiobench.reports.data.storage import StackFiles, check_format, open_atomically

Arrays = dict[str, NDArray[Any]]
_HEADER_KEY = "header.json"


def write_archive(path: Path, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
    """Atomically write `arrays` and the JSON `header` to `path`."""
    header_json = json.dumps({"format": FORMAT, **header}).encode()
    with open_atomically(path, StackFiles(path).results_directory) as file:
        np.savez(file, **{_HEADER_KEY: np.frombuffer(header_json, np.uint8), **arrays})  # type: ignore[arg-type]


def read_archive(path: Path) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays in `path`. Raise ResultError if it is missing or corrupt."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(archive[_HEADER_KEY].tobytes())
            check_format(path, header["format"])
            return header, {name: archive[name] for name in archive if name != _HEADER_KEY}
    except (OSError, ValueError, KeyError, EOFError, NotImplementedError, zipfile.BadZipFile) as error:
        stack_name = path.name.partition(".")[0]
        raise ResultError(
            f"{path} is missing or damaged ({error}): restore it, or delete {stack_name}.* to train its seeds again"
        ) from error


def read_format_version(path: Path) -> int:
    return int(read_archive(path)[0]["format"])


def read_policies(seed_paths: Collection[tuple[int, Path]]) -> Arrays:
    """Return the policy tensors of each `(seed, path)`, stacked along axis 0 in the order of `seed_paths`."""
    archives_by_path = {path: read_archive(path) for path in {path for _, path in seed_paths}}
    rows = []
    for seed, path in seed_paths:
        header, arrays = archives_by_path[path]
        rows.append((arrays, header["seeds"].index(seed)))
    return {name: np.stack([arrays[name][row] for arrays, row in rows]) for name in rows[0][0]}
