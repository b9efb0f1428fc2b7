"""The report's Atari section: human-normalised scores and episode lengths."""

import math
from collections.abc import Iterator

from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.records import Cell
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.render.document import Block, Table
from curiobench.reports.render.figure_export import FigureRenderer
from curiobench.reports.render.panels import Chart, Panel
from curiobench.reports.sections.charts import BANDS_CAPTION, compute_column_curves, make_final_row
from curiobench.reports.sections.tables import (
    format_final_return,
    get_estimate,
    get_name_columns,
    list_summaries,
    make_table,
)

ATARI_CREDIT = "Random and human scores are as tabulated in DeepMind's DQN Zoo."


def build_section(results: Results, renderer: FigureRenderer) -> list[Block]:
    """Return the figures and the table of the Atari cells in `results`."""
    atari_results = Results(
        [cell_result for cell_result in results.cell_results if is_atari(cell_result.cell)], [], []
    )
    pictures = renderer.render_charts(
        _plot_normalised_scores(atari_results), _plot_episode_lengths(atari_results)
    )
    return [*pictures, *_build_score_table(atari_results)]


def is_atari(cell: Cell) -> bool:
    return cell.family == "atari"


def _plot_normalised_scores(results: Results) -> Chart:
    """Return the chart of final human-normalised scores, with a panel for each task."""
    scored = [
        cell_result
        for cell_result in results.non_tuning_results
        if len(cell_result.get_scores("normalised_return"))
    ]
    panels = (
        Panel(
            task,
            "human-normalised score",
            rows=[make_final_row(cell_result, "normalised_return") for cell_result in cell_results],
        )
        for task, cell_results in group_by(scored, lambda cell_result: cell_result.task).items()
    )
    return Chart(
        "human-normalised",
        f"Final Atari scores, where 0 is random play and 1 is human. {ATARI_CREDIT}",
        panels,
    )


def _plot_episode_lengths(results: Results) -> Chart:
    """Return the chart of episode lengths, for tasks where some arm trains on intrinsic reward only."""

    def generate_panels() -> Iterator[Panel]:
        for task, cell_results in results.by_task.items():
            if any(cell_result.cell.reward == "intrinsic" for cell_result in cell_results):
                if series := compute_column_curves(cell_results, "episode_length"):
                    yield Panel(task, "steps", "episode length", series)
                measured = [
                    cell_result for cell_result in cell_results if len(cell_result.get_scores("final_length"))
                ]
                if rows := [make_final_row(cell_result, "final_length") for cell_result in measured]:
                    yield Panel(task, "final episode length", rows=rows)

    caption = (
        "Steps in a training episode. An agent that is not paid for the score may still learn to keep the game "
        f"going. The final length is the mean over the last tenth of the budget. {BANDS_CAPTION}"
    )
    return Chart("episode-length", caption, generate_panels())


def _build_score_table(results: Results) -> list[Table]:
    """Return the table of raw and human-normalised final scores."""
    rows = (
        get_name_columns(cell_result)
        | {
            "frames": text.format_count(4 * cell_result.cell.steps),
            "score": format_final_return(cell_result, row),
            "random": text.format_number(cell_result.cell.scores.random or 0),
            "human": text.format_number(cell_result.cell.scores.reference or 0),
            "human-normalised": text.format_interval(get_estimate(row, "normalised_return")),
        }
        for cell_result, row in list_summaries(results)
        if not math.isnan(row["normalised_return"])
    )
    return make_table("human-normalised", f"Interquartile means of final Atari scores. {ATARI_CREDIT}", rows)
