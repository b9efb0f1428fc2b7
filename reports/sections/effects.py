"""Interval plots of the differences between arms."""

from collections.abc import Sequence

from curiobench.reports.render.panels import Chart, Panel, Row
from curiobench.reports.sections.contrasts import MEASURES, Contrast
from curiobench.reports.sections.pairwise_outcomes import PairwiseOutcome, group_by_task

_AXIS_LABELS = {
    "final_return": "gain in final return",
    "steps_to_threshold": "steps saved to threshold",
    "steps_to_first_success": "steps saved to first success",
}
_MAX_OVERVIEW_PANELS = 4  # panels that fit side by side, even with long names
_LEGEND_CAPTION = (
    "Right is better. Bars are uncorrected 95% intervals; a filled dot is clear after correction."
)


def _build_effect_panel(
    task_comparisons: Sequence[PairwiseOutcome], measure: str, all_comparisons: Sequence[PairwiseOutcome]
) -> Panel:
    """Return one task's panel of gains in `measure`. Row names omit an arm that is common to `all_comparisons`."""
    has_one_baseline = len({comparison.baseline.label for comparison in all_comparisons}) == 1
    has_one_arm = (
        not has_one_baseline and len({comparison.cell_result.label for comparison in all_comparisons}) == 1
    )

    def build_row(contrast: Contrast) -> Row:
        """Return the row of `contrast`, with the name and colour of the arm that varies between rows."""
        label, baseline_label = contrast.cell_result.label, contrast.baseline.label
        if has_one_baseline:
            display_name = label
        else:
            display_name = f"vs {baseline_label}" if has_one_arm else f"{label} vs {baseline_label}"
        style_label = baseline_label if has_one_arm else label
        return Row(style_label, contrast.gain, hollow=not contrast.is_significant, display_name=display_name)

    rows = [
        build_row(contrast)
        for comparison in task_comparisons
        for contrast in comparison.contrasts
        if contrast.measure == measure
    ]
    return Panel(task_comparisons[0].cell_result.task, _AXIS_LABELS[measure], rows=rows, reference_value=0)


def _describe_compared_arms(comparisons: Sequence[PairwiseOutcome]) -> str:
    """Return a phrase such as "each arm over A" for a caption."""
    labels = {comparison.cell_result.label for comparison in comparisons}
    baseline_labels = {comparison.baseline.label for comparison in comparisons}
    arm = min(labels) if len(labels) == 1 else "each arm"
    baseline = min(baseline_labels) if len(baseline_labels) == 1 else "the other"
    return f"{arm} over {baseline}"


def plot_overview(name: str, comparisons: Sequence[PairwiseOutcome]) -> Chart:
    """Return the chart of gains in final return, and in each step measure with a significant difference.

    Above `_MAX_OVERVIEW_PANELS` panels, each task gets only its first measure with a significant difference.
    """
    tasks = list(group_by_task(comparisons).values())
    significant_measures = [
        {contrast.measure for comparison in task_comparisons for contrast in comparison.significant_contrasts}
        for task_comparisons in tasks
    ]
    plotted_measures = [
        [measure for measure in MEASURES if measure in significant or measure == "final_return"]
        for significant in significant_measures
    ]
    if sum(map(len, plotted_measures)) > _MAX_OVERVIEW_PANELS:
        plotted_measures = [
            [next((measure for measure in MEASURES if measure in significant), "final_return")]
            for significant in significant_measures
        ]
    panels = (
        _build_effect_panel(task_comparisons, measure, comparisons)
        for task_comparisons, measures in zip(tasks, plotted_measures, strict=True)
        for measure in measures
    )
    return Chart(name, f"The mean gain of {_describe_compared_arms(comparisons)}. {_LEGEND_CAPTION}", panels)


def plot_each_measure(comparisons: Sequence[PairwiseOutcome]) -> list[Chart]:
    """Return a chart of the gains in `comparisons` for each of `MEASURES`."""
    return [
        Chart(
            f"effects-{title.replace(' ', '-')}",
            f"The mean gain in {title} of {_describe_compared_arms(comparisons)}. {_LEGEND_CAPTION}",
            [
                _build_effect_panel(task_comparisons, measure, comparisons)
                for task_comparisons in group_by_task(comparisons).values()
            ],
        )
        for measure, title in MEASURES.items()
    ]
