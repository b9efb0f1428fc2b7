"""The commands as functions. Keyword arguments are the flags, with underscores."""

import html
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curiobench.bench.execution.runner import run_experiment
from curiobench.bench.experiment.expansion import expand_experiment, read_experiment
from curiobench.bench.experiment.experiment_spec import Experiment
from curiobench.bench.experiment.options import Execution
from curiobench.bench.experiment.settings import build_config, get_field_types
from curiobench.bench.experiment.task_lookup import canonicalize_task_name
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins.loader import find_plugin
from curiobench.bench.plugins.user_code import UserCode, make_importable
from curiobench.reports.data.merging import read_manifests
from curiobench.reports.data.storage import check_inside

if TYPE_CHECKING:
    from curiobench.reports.build import Report

Location = str | os.PathLike[str]
_SERIALIZED_FILE = re.compile(r"\w+_[0-9a-f]{6}\.py|__pycache__")


@dataclass(frozen=True)
class Outcome:
    folder: Path
    failures: list[str]  # a line for each group of runs that failed, with the cause
    report: "Report | None"

    def _repr_html_(self) -> str | None:
        failures = "".join(f"<pre>Failed: {html.escape(line)}</pre>" for line in self.failures)
        return failures + self.report.html if self.report else None


def train(
    algo: Location, env: str | Callable[..., Any], *, out: Location | None = None, **settings: Any
) -> Outcome:
    """Train one algorithm on one task: `train("a2c", "CartPole-v1", seeds=8, reward="hybrid")`."""
    settings = _normalize_settings(settings | {"env": env}, out)
    search_paths = (str(_get_code_directory(out).absolute()),) if callable(env) else ()
    env = settings.pop("env")
    execution, arm = _split_execution_settings(settings)
    with make_importable(UserCode(search_paths=search_paths)):
        experiment = expand_experiment("train", {"arm": [arm | {"algo": os.fspath(algo), "envs": env}]}, {})
    name = f"{Path(find_plugin('algorithm', os.fspath(algo)).name).stem}-{experiment.items[0].entry.cell.env}"
    command = format_command_line("train", [algo, env], settings | {"out": out})
    return _run_and_report(Experiment(name, experiment.items, kind="train"), out, execution, command)


def run(experiment: Location, *, out: Location | None = None, **settings: Any) -> Outcome:
    """Train every cell of a built-in suite or a TOML file. Settings override the file's."""
    settings = _normalize_settings(settings, out)
    execution, flags = _split_execution_settings(settings)
    command = format_command_line("run", [experiment], settings | {"out": out})
    return _run_and_report(read_experiment(os.fspath(experiment), flags), out, execution, command)


def report(
    *folders: Location,
    out: Location | None = None,
    arms: Sequence[str] = (),
    envs: Sequence[str] = (),
    benchmarks: Location | None = None,
    all: bool = False,
    figure_width: str | float = "page",
    math: bool = False,
) -> "Report":
    """Merge the results directories `folders` into `report/` under `out`, by default the first of them."""
    from curiobench.reports.build import build_report

    if not folders:
        raise InputError("no results directory is given")
    paths = [Path(directory) for directory in folders]
    envs = [canonicalize_task_name(env) for env in envs]
    report_directory = Path(out or paths[0]) / "report"
    benchmarks_path = Path(benchmarks) if benchmarks else None
    return build_report(
        paths,
        report_directory,
        arms=arms,
        envs=envs,
        benchmarks=benchmarks_path,
        all=all,
        figure_width=figure_width,
        math=math,
    )


def format_command_line(name: str, arguments: Iterable[object], flags: dict[str, Any]) -> str:
    """Return the shell command that runs the subcommand `name` with `arguments` and `flags`."""
    tokens = ["curiobench", name, *map(str, arguments)]
    for key, value in flags.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            tokens.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list | tuple | range):
            tokens += [f"--{flag}", ",".join(map(str, value)) + "," * (len(value) < 2)]
        elif isinstance(value, dict):
            tokens += [f"--{flag}", repr(value)]
        elif value is not None:
            tokens += [f"--{flag}", str(value)]
    return shlex.join(tokens)


def _normalize_settings(settings: dict[str, Any], out: Location | None) -> dict[str, Any]:
    """Convert paths to strings, NumPy values to Python's, and code objects to files. Drop None values."""

    def normalize_value(key: str, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if key in ("env", "bonus", "encoder") and not isinstance(value, str):
            from curiobench.bench.plugins.object_serialization import save_as_module

            return save_as_module(key, value, _get_code_directory(out))
        return value.tolist() if hasattr(value, "tolist") else value

    return {key: normalize_value(key, value) for key, value in settings.items() if value is not None}


def _get_code_directory(out: Location | None) -> Path:
    """Return the directory for serialised classes and functions.

    Their imports are resolved there, so raise `InputError` if it contains a file that curiobench did not
    write.
    """
    directory = Path(out or "results", "code")
    check_inside(directory, directory.parent)
    for path in directory.glob("[!.]*") if out else ():
        if not _SERIALIZED_FILE.fullmatch(path.name):
            raise InputError(
                f"curiobench did not write {path}, and training could import it: move it, or change out"
            )
    return directory


def _split_execution_settings(settings: dict[str, Any]) -> tuple[Execution, dict[str, Any]]:
    """Split `settings` into the `Execution` options and the remaining settings."""
    other_settings = {key: value for key, value in settings.items() if key not in get_field_types(Execution)}
    return build_config(Execution, settings), other_settings


def _choose_results_directory(experiment: Experiment) -> Path:
    """Return `results/NAME` or, if another experiment file uses that, `results/NAME-2` and so on."""
    name = re.sub(r"[^\w-]+", "-", experiment.name)
    for number in itertools.count(1):
        directory = Path("results", f"{name}-{number}" if number > 1 else name)
        # Manifests in earlier formats do not record their experiment file.
        owners = {
            (manifest.name, manifest.file) for manifest in read_manifests(directory) if manifest.version
        }
        if not owners or experiment.kind == "train" or (experiment.name, experiment.file) in owners:
            break
    return directory


def _run_and_report(
    experiment: Experiment, out: Location | None, execution: Execution, command: str
) -> Outcome:
    """Run `experiment` into `out` or the default directory, and build the report unless it is disabled."""
    results_directory = Path(out) if out else _choose_results_directory(experiment)
    failures = run_experiment(experiment, results_directory, execution, command)
    should_report = execution.report and not execution.dry_run
    return Outcome(results_directory, failures, report(results_directory) if should_report else None)
