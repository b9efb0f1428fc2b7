"""Caveats that must accompany the results wherever they are displayed."""

from curiobench.reports.data.results import Results
from curiobench.reports.render import text
from curiobench.reports.sections import provenance


def collect_caveats(results: Results) -> list[str]:
    """Return a sentence for each caveat of `results`, which names the arms that it applies to."""
    arms_by_note: dict[str, list[str]] = {}
    for cell_results in results.by_task.values():
        for cell_result in cell_results:
            notes = list(cell_result.cell.notes)
            if cell_result.unconfirmed and not cell_result.cell.training_only:
                notes.append(
                    "Crossings of the threshold are unconfirmed, so a few lucky episodes may count as solved. These"
                    " runs are from an earlier release, or were trained with another threshold."
                )
            if any(run.untrained for run in cell_result.runs):
                notes.append(
                    f"On {cell_result.task}, no update changed the weights: the budget or the step size is too small."
                )
            first = next(other for other in cell_results if other.cell.id == cell_result.cell.id)
            if first is not cell_result:
                notes.append(
                    f"On {cell_result.task}, this is the same as {first.label} in every setting that has an effect."
                )
            for note in notes:
                arms_by_note.setdefault(note, []).append(cell_result.entry.arm)
    all_arms = {cell_result.entry.arm for cell_result in results.non_tuning_results}

    def format_arm_names(names: list[str]) -> str:
        is_every_arm = len(all_arms) > 2 and set(names) == all_arms
        return "All arms" if is_every_arm else text.join_with_conjunction(list(dict.fromkeys(names)))

    arm_caveats = [f"{format_arm_names(names)}: {note}" for note, names in arms_by_note.items()]
    return arm_caveats + provenance.list_caveats(results)
