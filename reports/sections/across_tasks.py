"""The report's section on scores across tasks."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.labels import to_canonical_json
from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.render.document import Block
from curiobench.reports.render.figure_export import FigureRenderer
from curiobench.reports.render.panels import Chart, Panel, Row, Series
from curiobench.reports.sections.atari import ATARI_CREDIT, is_atari
from curiobench.reports.sections.tables import make_table
from curiobench.reports.statistics import aggregate
from curiobench.reports.statistics.aggregate import Strata

_PROFILE_POINTS = 41


@dataclasses.dataclass(frozen=True)
class ScoreMatrix:
    """Arms that all ran the same tasks, with the same back end and protocol, and equal steps on each task."""

    human_normalised: bool
    tasks: list[str]
    scores: dict[str, Strata]  # by label; the first is the baseline


def build_score_matrices(results: Results) -> list[ScoreMatrix]:
    """Return, for each protocol, the largest complete block of arms by tasks, if it has at least two tasks."""
    groups: dict[tuple[str, ...], dict[tuple[str, int], dict[str, CellResult]]] = defaultdict(dict)
    for task, cell_results in results.by_task.items():
        for cell_result in cell_results:
            cell = cell_result.cell
            # The random agent is this scale's zero, and a block of it alone could displace a learner's.
            if len(cell_result.get_scores("normalised_return")) and not cell_result.is_random_agent:
                # The time limit comes with the environment; the user chooses the rest of the protocol.
                protocol = to_canonical_json(cell.protocol | {"time_limit": None})
                group = groups[cell.family, cell.backend, protocol, cell_result.envpool_release or ""]
                group.setdefault((task, cell.steps), {})[cell_result.label] = cell_result
    matrices = []
    for group in groups.values():
        label_sets = dict.fromkeys(tuple(results_by_label) for results_by_label in group.values())
        intersections = (
            tuple(label for label in first if label in second)
            for first, second in itertools.product(label_sets, repeat=2)
        )
        blocks = [
            (
                labels,
                {
                    task: results_by_label
                    for (task, _), results_by_label in group.items()
                    if results_by_label.keys() >= set(labels)
                },
            )
            for labels in dict.fromkeys(filter(None, intersections))
        ]
        labels, tasks = max(blocks, key=lambda block: (len(block[1]) > 1, len(block[0]) * len(block[1])))
        if len(tasks) > 1:
            scores = {
                label: [
                    results_by_label[label].get_scores("normalised_return")
                    for results_by_label in tasks.values()
                ]
                for label in labels
            }
            cell = next(iter(tasks.values()))[labels[0]].cell
            matrices.append(ScoreMatrix(is_atari(cell), list(tasks), dict(scores)))
    return matrices


def build_section(results: Results, renderer: FigureRenderer) -> list[Block]:
    """Return the figures and tables of each score matrix of `results`."""
    return [
        block
        for number, matrix in enumerate(build_score_matrices(results), 1)
        for block in _build_matrix_blocks(
            matrix, "across-tasks" + (f"-pool{number}" if number > 1 else ""), renderer
        )
    ]


def _build_matrix_blocks(matrix: ScoreMatrix, name: str, renderer: FigureRenderer) -> list[Block]:
    """Return the aggregate chart, its table and the performance profile of `matrix`, in files named after `name`."""
    baseline = next(iter(matrix.scores))
    measures = {
        "interquartile mean": {
            label: aggregate.estimate_interquartile_mean(scores) for label, scores in matrix.scores.items()
        },
        "optimality gap": {
            label: aggregate.estimate_optimality_gap(scores) for label, scores in matrix.scores.items()
        },
        "probability of improvement": {
            arm: aggregate.estimate_probability_of_improvement(scores, matrix.scores[baseline])
            for arm, scores in matrix.scores.items()
            if arm != baseline
        },
    }
    axis_options = {
        "interquartile mean": ("normalised score", None),
        "optimality gap": ("shortfall below 1 (lower is better)", None),
        "probability of improvement": (f"over {baseline}", 0.5),
    }
    panels = [
        Panel(
            title.capitalize(),
            xlabel,
            rows=[Row(*item) for item in measures[title].items()],
            reference_value=reference_value,
        )
        for title, (xlabel, reference_value) in axis_options.items()
    ]
    all_scores = np.concatenate([task for scores in matrix.scores.values() for task in scores])
    # A few Atari games score tens of times the human, which would compress all other scores against the axis.
    levels = np.linspace(
        min(0, np.quantile(all_scores, 0.02)), max(1, np.quantile(all_scores, 0.95)), _PROFILE_POINTS
    )
    profiles = [
        Series(label, levels, *aggregate.compute_performance_profile(scores, levels))
        for label, scores in matrix.scores.items()
    ]
    profile = Panel(
        "Performance profile", "normalised score", "share of runs above", profiles, is_fraction=True
    )

    upper_reference = f"human. {ATARI_CREDIT}" if matrix.human_normalised else "the task's reference score."
    scale_note = f"0 is the random agent and 1 is {upper_reference}"
    caption = (
        f"Normalised final return over {text.join_with_conjunction(matrix.tasks)}. Only arms that ran them all, "
        f"with equal steps on each, are shown. Intervals are 95%, from a stratified bootstrap. {scale_note}"
    )
    rows = (
        {"arm": arm}
        | {
            title: text.format_interval(estimates[arm])
            for title, estimates in measures.items()
            if arm in estimates
        }
        for arm in matrix.scores
    )
    tables = make_table(
        name, "The same in numbers." + f" Improvement is over {baseline}." * (len(matrix.scores) > 1), rows
    )
    profile_caption = (
        f"The share of the same runs above each normalised score, with 95% intervals. {scale_note}"
    )
    return [
        *renderer.render_charts(Chart(name, caption, panels)),
        *tables,
        *renderer.render_charts(Chart(f"{name}-profile", profile_caption, [profile])),
    ]
