"""Differences in code and library versions between cell results that are compared."""

from collections.abc import Iterator, Mapping, Sequence

from curiobench.reports.data.cell_results import CellResult
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.results import Results
from curiobench.reports.render import text

_MAX_NAMES = 3


def _get_provenance(cell_result: CellResult) -> dict[str, str]:
    """Return the hash of each part of the cell's code, and the versions that its runs recorded."""
    cell = cell_result.cell
    # Formats 1 and 2 have a single hash, of all the cell's code.
    code = cell.code or {"curiobench": "unrecorded", f"{cell.algo} ({cell.bonus or 'no bonus'})": cell.source}
    versions = group_by(
        (item for stack in cell_result.stacks if stack.machine for item in stack.machine.versions.items()),
        lambda item: item[0],
    )
    return {f"{part} code": code_hash for part, code_hash in code.items()} | {
        f"{package} version": " and ".join(sorted({version for _, version in items}))
        for package, items in versions.items()
        if package != "envpool"  # where it matters, it separates tasks
    }


def _abbreviate_names(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > _MAX_NAMES:
        names = [*names[: _MAX_NAMES - 1], f"{len(names) - _MAX_NAMES + 1} more"]
    return text.join_with_conjunction(names)


def describe_differences(cell_results_by_name: Mapping[str, CellResult]) -> Iterator[str]:
    """Yield a phrase such as `torch version (2.12 for A; 2.13 for B)` for each property that differs."""
    properties = [
        (key, value, name)
        for name, cell_result in cell_results_by_name.items()
        if cell_result.final_runs and not cell_result.cell.training_only
        for key, value in _get_provenance(cell_result).items()
    ]
    for key, rows in group_by(properties, lambda row: row[0]).items():
        if len(rows_by_value := group_by(rows, lambda row: row[1])) > 1:
            values = (
                f"{value} for {_abbreviate_names([name for _, _, name in group])}"
                for value, group in rows_by_value.items()
            )
            yield f"{key} ({'; '.join(values)})"


def list_caveats(results: Results) -> list[str]:
    """Return a sentence for each set of differences between a task's arms, and for each task split by release."""
    differences = {
        task: text.join_with_conjunction(phrases)
        for task, cell_results in results.by_task.items()
        if (
            phrases := list(
                describe_differences({cell_result.label: cell_result for cell_result in cell_results})
            )
        )
    }
    sentences = [
        f"On {_abbreviate_names(tasks)}, the arms differ in {difference}, which may explain a difference in results."
        for difference, tasks in group_by(differences, differences.__getitem__).items()
    ]
    simulated = group_by(
        (cell_result for cell_result in results.non_tuning_results if cell_result.envpool_release),
        lambda cell_result: cell_result.cell.env,
    )
    split_envs = [
        env
        for env, cell_results in simulated.items()
        if len({cell_result.envpool_release for cell_result in cell_results}) > 1
    ]
    if split_envs:
        sentences.append(
            f"Runs on {_abbreviate_names(split_envs)} used different EnvPool releases, which may define a task"
            " differently, so they are not pooled or compared. To compare them, train them again into a new directory."
        )
    return sentences
