"""The report's sections on the measurements of `curiobench speed` and of pytest-benchmark."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from curiobench.reports.data.labels import format_speed_name
from curiobench.reports.data.records import ResultError
from curiobench.reports.render import text
from curiobench.reports.render.document import Table
from curiobench.reports.render.panels import Chart, Panel, Series
from curiobench.reports.sections.tables import format_cost_columns, make_table

_AXIS_LABELS = {"seeds": "seeds", "num_envs": "environments per seed", "workers": "workers"}


def _format_speed_rows(speed_table: pd.DataFrame) -> list[dict[str, str]]:
    """Format each measurement of `speed_table` as a row of strings."""
    has_several_machines = len(speed_table) > 0 and speed_table["hardware"].nunique() > 1
    return [
        {
            "task": row["env"],
            "work": format_speed_name(row),
            "seeds": str(row["seeds"]),
            "envs": str(row["num_envs"]),
            "workers": str(row["workers"]),
            "steps/s": text.format_count(row["steps_per_second"]),
            "range": f"{text.format_count(min(row['repeats']))} to {text.format_count(max(row['repeats']))}",
            "repeats": str(len(row["repeats"])),
            "of ceiling": text.format_percent(row["share_of_ceiling"] or np.nan),
            **format_cost_columns(row),
            **({"hardware": row["hardware"]} if has_several_machines else {}),
        }
        for row in speed_table.to_dict("records")
    ]


def build_measurement_tables(speed_table: pd.DataFrame) -> list[Table]:
    """Return the table of speed measurements, or an empty list if there are none."""
    caption = (
        "Steps per second over all seeds and workers: the median and range of the repeats. The ceiling is "
        "the simulator alone, at the same shape."
    )
    return make_table("speed", caption, _format_speed_rows(speed_table))


def _generate_scaling_panels(speed_table: pd.DataFrame) -> Iterator[Panel]:
    """Yield a panel of steps per second against each varied axis, for each value of the fixed axes."""
    for (env, machine), rows in speed_table.groupby(["env", "hardware"], sort=False):
        title = f"{env}\n{machine}" if speed_table["hardware"].nunique() > 1 else str(env)
        # The worker count depends on the seed count, unless it was varied independently.
        for axis, fixed_axes in (
            ("seeds", ["num_envs"]),
            ("num_envs", ["seeds"]),
            ("workers", ["seeds", "num_envs"]),
        ):
            series_by_subtitle: dict[str, list[Series]] = {}
            for (name, *fixed_values), line in rows.groupby(["name", *fixed_axes], sort=False):
                line = line.sort_values([axis, "workers"]).drop_duplicates(axis, keep="last")
                if len(line) > 1:
                    columns = (
                        line[axis],
                        line["steps_per_second"],
                        *(line["repeats"].map(reduce) for reduce in (min, max)),
                    )
                    subtitle = ", ".join(
                        f"{_AXIS_LABELS[key]}: {value}"
                        for key, value in zip(fixed_axes, fixed_values, strict=True)
                    )
                    series_by_subtitle.setdefault(subtitle, []).append(
                        Series(str(name), *np.array(columns, dtype=float))
                    )
            for subtitle, lines in series_by_subtitle.items():
                ticks = {float(x): text.format_count(x) for line in lines for x in line.x}
                yield Panel(
                    f"{title}\n{subtitle}",
                    _AXIS_LABELS[axis],
                    "steps per second",
                    lines,
                    plot_type="points",
                    xticks=ticks,
                    log_scale=True,
                )


def plot_scaling(speed_table: pd.DataFrame) -> Chart:
    """Return the chart of speed against the numbers of seeds, environments and workers."""
    caption = "How speed scales. Points are medians, and bars span the repeats. Both axes are logarithmic."
    named_table = speed_table.assign(name=[format_speed_name(row) for row in speed_table.to_dict("records")])
    return Chart("scaling", caption, _generate_scaling_panels(named_table) if len(named_table) else ())


class _Timing(msgspec.Struct):
    median: float
    iqr: float
    rounds: int


class _Benchmark(msgspec.Struct):
    name: str
    stats: _Timing


class _BenchmarkFile(msgspec.Struct):
    benchmarks: list[_Benchmark]


def build_microbenchmark_tables(path: Path) -> list[Table]:
    """Return the table of timings in the pytest-benchmark JSON file at `path`."""
    try:
        benchmarks = msgspec.json.decode(path.read_bytes(), type=_BenchmarkFile).benchmarks
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        raise ResultError(f"cannot read {path} as pytest-benchmark's JSON: {error}") from error
    rows = (
        {
            "benchmark": benchmark.name,
            "median (ms)": text.format_number(1e3 * benchmark.stats.median),
            "interquartile range (ms)": text.format_number(1e3 * benchmark.stats.iqr),
            "rounds": str(benchmark.stats.rounds),
        }
        for benchmark in benchmarks
    )
    return make_table("benchmarks", "Timings from pytest-benchmark.", rows)


def build_terminal_table(speed_table: pd.DataFrame) -> pd.DataFrame:
    """Return the table of speed measurements, without the columns that would not fit in a terminal."""
    return build_measurement_tables(speed_table)[0].rows.drop(columns=["workers", "repeats"])
