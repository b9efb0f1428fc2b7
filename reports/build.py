"""Builds a report from results directories: the verdict, then the detailed results, then the protocol."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.results import Results, load
from curiobench.reports.render import document, text
from curiobench.reports.render.document import Block, Bullets, Code, Picture
from curiobench.reports.render.figure_export import FigureRenderer
from curiobench.reports.render.publication_options import PublicationOptions, parse_figure_width
from curiobench.reports.render.styles import ArmStyles
from curiobench.reports.sections import (
    across_tasks,
    atari,
    charts,
    effects,
    findings,
    pairwise_outcomes,
    publication_tables,
    speed,
    sweeps,
    tables,
    verdict,
)
from curiobench.reports.sections.caveats import collect_caveats
from curiobench.reports.sections.contrasts import compute_all_contrasts


@dataclass(frozen=True)
class Report:
    index: Path
    findings: list[str]
    table: pd.DataFrame  # formatted as strings, for the terminal
    caveats: list[str]  # must be displayed wherever `table` is
    verdict: list[str]  # a sentence for each task
    grids: list[tuple[pd.DataFrame, str]]  # tables of verdicts by arm and task, each with its legend
    figures: dict[str, Figure] = field(repr=False)  # by file name, without the suffix

    @property
    def html(self) -> str:
        """The index page in an iframe, which isolates its CSS from the enclosing page."""
        page = html.escape(self.index.read_text(encoding="utf-8"))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 48em; border: 0"></iframe>'

    def _repr_html_(self) -> str:
        return self.html


def build_report(
    results_directories: Sequence[Path],
    output_directory: Path,
    *,
    arms: Sequence[str] = (),
    envs: Sequence[str] = (),
    benchmarks: Path | None = None,
    all: bool = False,
    figure_width: str | float = "page",
    math: bool = False,
) -> Report:
    """Write a report of `results_directories` to `output_directory`.

    `arms` and `envs` filter the results. `benchmarks` is a JSON file of pytest-benchmark.
    """
    publication_options = PublicationOptions(parse_figure_width(figure_width), math)
    document.check_output_directory(output_directory)
    unfiltered_results = load(*results_directories, all=all)
    results = unfiltered_results.select(arms, envs) if arms or envs else unfiltered_results
    benchmark_tables = speed.build_microbenchmark_tables(benchmarks) if benchmarks else []
    contrasts = compute_all_contrasts(results)
    finding_sentences = findings.describe_findings(results, contrasts)
    caveats = collect_caveats(results) + findings.describe_excluded_runs(results)
    renderer = FigureRenderer(_make_arm_styles(unfiltered_results), publication_options)
    primary_outcomes = pairwise_outcomes.list_primary_outcomes(results, contrasts)
    secondary_outcomes = pairwise_outcomes.list_secondary_outcomes(results, contrasts)
    verdict_sentences = verdict.describe_verdicts(results, primary_outcomes)
    verdict_tables = verdict.build_verdict_tables("verdict", primary_outcomes)
    warnings = findings.describe_missing_runs(results) + caveats
    draw = renderer.render_charts
    # A report without comparisons starts with the learning curves.
    learning_curves = draw(charts.plot_learning_curves(results))
    overview = (
        draw(effects.plot_overview("effects", primary_outcomes)) if primary_outcomes else learning_curves
    )
    sections: dict[str, Sequence[Block]] = {
        "Verdict": [
            *([Bullets("", verdict_sentences)] if verdict_sentences else []),
            *verdict_tables,
            *overview,
            *([Bullets("", warnings)] if warnings else []),
        ],
        "Against the baseline": [
            *verdict.build_verdict_tables("verdict-baseline", secondary_outcomes),
            *draw(effects.plot_overview("effects-baseline", secondary_outcomes)),
        ],
        "Findings": [Bullets(tables.METHOD if contrasts else "", finding_sentences)],
        "Comparisons": [
            *draw(*effects.plot_each_measure(primary_outcomes)),
            *tables.build_comparison_table(contrasts),
        ],
        "Results": tables.build_main_table(results),
        "Tables for a paper": publication_tables.build_section(results),
        "Learning": [
            *(learning_curves if primary_outcomes else []),
            *draw(charts.plot_wall_clock_curves(results), charts.plot_solved_fraction(results)),
            *tables.build_efficiency_table(results),
        ],
        "Rewards side by side": draw(charts.plot_rewards(results)),
        "Across tasks": across_tasks.build_section(results, renderer),
        "Atari scores": atari.build_section(results, renderer),
        "Exploration": draw(charts.plot_exploration(results), charts.plot_coverage_maps(results)),
        "Sweeps": [
            *sweeps.add_stored_pictures(results, draw(*sweeps.plot_sweeps(results))),
            *tables.build_tuning_table(results),
        ],
        "Diagnostics": draw(charts.plot_losses(results), charts.plot_curiosity(results)),
        "Throughput": [
            *draw(charts.plot_speed_against_efficiency(results)),
            *tables.build_throughput_table(results),
        ],
        "Speed": [
            *FigureRenderer(ArmStyles(), publication_options).render_charts(
                speed.plot_scaling(results.speed)
            ),
            *speed.build_measurement_tables(results.speed),
        ],
        "Micro-benchmarks": benchmark_tables,
        "Settings": tables.build_settings_table(results),
        "Protocol": [
            *tables.build_protocol_table(results),
            *tables.build_machine_table(results),
            *tables.build_incident_table(results),
            Code("The commands that produced these results:", _list_commands(results)),
        ],
    }
    root = output_directory.parent
    document.save_file(output_directory / "summary.csv", text.format_csv(results.summary), root)
    document.save_file(output_directory / "runs.csv", text.format_csv(results.runs), root)
    index_path = document.write_report(output_directory, _format_title(results), sections, math)
    terminal_table = (
        tables.build_terminal_table(results)
        if results.cell_results
        else speed.build_terminal_table(results.speed)
    )
    terminal_grids = [(grid.terminal_rows, grid.caption) for grid in verdict_tables]
    figures = {
        block.name: block.figure
        for blocks in sections.values()
        for block in blocks
        if isinstance(block, Picture) and block.figure
    }
    verdicts = list(map(text.collapse_whitespace, verdict_sentences))
    return Report(index_path, finding_sentences, terminal_table, caveats, verdicts, terminal_grids, figures)


def _make_arm_styles(unfiltered_results: Results) -> ArmStyles:
    """Assign styles from `unfiltered_results`, so that an arm has one style in every report of a directory."""
    # The palette's first colours are the most distinct: they go to the task that compares most rewards.
    task_groups = sorted(
        unfiltered_results.by_task.values(),
        key=lambda task_group: -sum(cell_result.cell.reward != "extrinsic" for cell_result in task_group),
    )
    return ArmStyles(
        (arm, [cell_result.label for cell_result in arm_group])
        for task_group in task_groups
        for arm, arm_group in group_by(task_group, lambda cell_result: cell_result.entry.arm).items()
    )


def _format_title(results: Results) -> str:
    experiment_names = list(dict.fromkeys(manifest.name for manifest in results.manifests)) or ["speed"]
    return f"curiobench: {text.truncate_middle(', '.join(experiment_names), 80)}"


def _list_commands(results: Results) -> list[str]:
    """Return the distinct command lines that produced the cells and speed records in `results`."""
    cell_ids = {cell_result.cell.id for cell_result in results.cell_results}
    commands = [
        manifest.command
        for manifest in results.manifests
        if any(entry.cell.id in cell_ids for entry in manifest.entries)
    ]
    commands += [record.command for record in results.speed_records]
    return list(dict.fromkeys(commands))
