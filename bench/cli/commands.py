"""The command handlers and exit statuses. Handlers import lazily, so that simple commands start quickly."""

import io
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curiobench.bench.cli import argument_parser
from curiobench.bench.input_errors import InputError
from curiobench.envs.tasks.task import EnvError
from curiobench.reports.data.records import DiskFullError, ResultError

if TYPE_CHECKING:
    import pandas as pd

    from curiobench.bench.api import Outcome
    from curiobench.reports.build import Report

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            name, arguments = argument_parser.parse_arguments(sys.argv[1:] if argv is None else argv)
            return _HANDLERS[name](**arguments)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits
        return EXIT_BROKEN_PIPE
    except (InputError, ResultError, EnvError) as error:
        print(f"curiobench: {error}", file=sys.stderr)
        return EXIT_FAILURE if isinstance(error, DiskFullError) else EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("curiobench: interrupted. Run the same command to resume from what was saved.", file=sys.stderr)
        return EXIT_INTERRUPTED


def _handle_run(**arguments: Any) -> int:
    from curiobench.bench import api

    return _print_outcome(api.run(**arguments))


def _handle_train(**arguments: Any) -> int:
    from curiobench.bench import api

    return _print_outcome(api.train(**arguments))


def _print_outcome(outcome: "Outcome") -> int:
    """Print the report and failures of `outcome`, and return the exit status."""
    if outcome.report:
        _print_report(outcome.report)
    for line in outcome.failures:
        print(f"Failed: {line}", file=sys.stderr)
    return EXIT_FAILURE if outcome.failures else EXIT_SUCCESS


def _handle_report(results_directories: list[str], **arguments: Any) -> int:
    from curiobench.bench import api

    _print_report(api.report(*results_directories, **arguments))
    return EXIT_SUCCESS


def _print_report(report: "Report") -> None:
    _print_dataframe(report.table)
    for caveat in report.caveats:
        print(caveat)
    print(f"Report: {report.index}")
    for grid, legend in report.grids:
        _print_dataframe(grid)
        print(legend, end="\n\n")
    for sentence in report.verdict:
        print(sentence)


def _print_dataframe(table: "pd.DataFrame") -> None:
    from curiobench.bench.terminal import print_table

    if len(table):
        print_table(map(str, table.columns), table.itertuples(index=False))


def _handle_import(logs: list[Path], label: str, env: str, out: Path, **options: Any) -> int:
    from curiobench.bench import api
    from curiobench.bench.log_import import import_runs
    from curiobench.bench.terminal import print_table

    command = api.format_command_line("import", logs, {"label": label, "env": env, "out": out} | options)
    monitor_layout, frames_per_step = options.pop("monitor_files", None), options.pop("frames_per_step", None)
    runs, warnings = import_runs(logs, label, env, out, options, command, monitor_layout, frames_per_step)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    rows = ([path, run.seed, f"{run.steps:,}", f"{run.episodes:,}"] for path, run in runs)
    print_table(["run", "seed", "steps", "episodes"], rows)
    print(f"To compare training returns: curiobench report YOUR_RESULTS {shlex.quote(str(out))}")
    return EXIT_SUCCESS


def _handle_speed(**arguments: Any) -> int:
    from curiobench.bench import api
    from curiobench.bench.experiment.settings import build_config, get_field_types
    from curiobench.bench.speed.matrix import Matrix
    from curiobench.bench.speed.measure import MeasurementError, measure_speed
    from curiobench.reports.data.throughput import build_speed_table
    from curiobench.reports.sections.speed import build_terminal_table

    command = api.format_command_line("speed", [], arguments)
    results_directory = Path(arguments.pop("out", "results/speed"))
    should_report = arguments.pop("report", True)
    settings = {name: value for name, value in arguments.items() if name not in get_field_types(Matrix)}
    try:
        record = measure_speed(build_config(Matrix, arguments), settings, results_directory, command)
    except MeasurementError as error:
        print(f"curiobench: {error}", file=sys.stderr)
        return EXIT_FAILURE
    _print_dataframe(build_terminal_table(build_speed_table([record])))
    if should_report:
        print(f"Report: {api.report(results_directory).index}")
    return EXIT_SUCCESS


def _handle_compare(base: Path, new: Path, out: Path | None = None, **options: Any) -> int:
    from curiobench.reports.sections.compare import compare_results

    comparison = compare_results(base, new, out or new, **options)
    print(comparison.markdown)
    return EXIT_FAILURE if comparison.failed else EXIT_SUCCESS


def _handle_eval(
    results_directory: Path, episodes: str | None = None, code: Path | None = None, device: str = "auto"
) -> int:
    from curiobench.bench.experiment.options import Options
    from curiobench.bench.experiment.settings import convert_setting, get_field_types
    from curiobench.bench.terminal import print_table
    from curiobench.bench.training.policies import rescore_policies

    episode_count = None
    if episodes is not None:
        episode_count = convert_setting("episodes", episodes, get_field_types(Options)["eval_episodes"])
    scores = rescore_policies(results_directory, episode_count, code, device)
    rows = [[*row[:3], f"{row[3]:.2f}", f"{row[4]:.2f}"] for row in scores]
    print_table(["task", "arm", "seed", "recorded return", "return now"], rows)
    return EXIT_SUCCESS


def _handle_play(
    results_directory: Path,
    out: Path | None = None,
    seed: int | None = None,
    video_format: str = "gif",
    max_steps: str = "1000",
    code: Path | None = None,
    device: str = "auto",
) -> int:
    from curiobench.algos.settings import Count
    from curiobench.bench.experiment.settings import convert_setting
    from curiobench.bench.training.video import record_videos

    output_directory = out or results_directory / "films"
    step_limit = convert_setting("max_steps", max_steps, Count)
    for line in record_videos(
        results_directory, output_directory, seed, video_format, step_limit, code, device
    ):
        print(line)
    return EXIT_SUCCESS


def _handle_check() -> int:
    from curiobench.bench.cli.diagnostics import run_diagnostics

    problem_count = 0
    for line, is_ok in run_diagnostics():
        print("ok     " if is_ok else "PROBLEM", line, flush=True)
        problem_count += not is_ok
    return EXIT_FAILURE if problem_count else EXIT_SUCCESS


def _handle_list(filter: str = "") -> int:
    from curiobench.bench.cli.listing import format_listing

    print(*format_listing(filter), sep="\n")
    return EXIT_SUCCESS


_HANDLERS: dict[str, Callable[..., int]] = {
    "run": _handle_run,
    "train": _handle_train,
    "report": _handle_report,
    "import": _handle_import,
    "speed": _handle_speed,
    "compare": _handle_compare,
    "eval": _handle_eval,
    "play": _handle_play,
    "check": _handle_check,
    "list": _handle_list,
}
