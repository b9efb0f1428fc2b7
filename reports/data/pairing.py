"""Selects the pairs of cells to compare within a task."""

from collections.abc import Iterable, Sequence

from curiobench.reports.data.records import Cell, Entry

Pair = tuple[int, int]  # the indices of an entry and of its baseline


def list_comparison_pairs(entries: Sequence[Entry]) -> list[Pair]:
    """Return the focus pairs, and each entry paired with the first entry and with its controls."""
    cells = [entry.cell for entry in entries]
    default_pairs = [
        (index, baseline_index)
        for index, cell in enumerate(cells)
        for baseline_index in (0, *_find_control_indices(cell, cells))
    ]
    return _deduplicate_pairs([*list_focus_pairs(entries), *default_pairs], entries)


def list_focus_pairs(entries: Sequence[Entry]) -> list[Pair]:
    """Pair each focus entry with every other arm. Merged experiments may have one focus each."""
    keys = [get_focus_key(entry) for entry in entries]
    focus_indices = [index for index, entry in enumerate(entries) if entry.focus]
    pairs = (
        (index, baseline_index)
        for index in focus_indices
        for baseline_index, key in enumerate(keys)
        if key != keys[index]
    )
    return _deduplicate_pairs(pairs, entries)


def get_focus_key(entry: Entry) -> tuple[str, ...] | None:
    """Return a key that only the cells of one swept focus share, or None if `entry` is not a focus."""
    if not entry.focus:
        return None
    return (entry.arm,) if entry.swept and entry.role != "selected" else (entry.arm, entry.cell.id)


def list_baseline_pairs(entries: Sequence[Entry]) -> list[Pair]:
    """Pair each entry with its learner's extrinsic-reward control or, if there is none, with the first entry."""
    cells = [entry.cell for entry in entries]
    extrinsic_controls = (
        [index for index in _find_control_indices(cell, cells) if cells[index].reward == "extrinsic"]
        for cell in cells
    )
    pairs = ((index, controls[0] if controls else 0) for index, controls in enumerate(extrinsic_controls))
    return _deduplicate_pairs(pairs, entries)


def _deduplicate_pairs(pairs: Iterable[Pair], entries: Sequence[Entry]) -> list[Pair]:
    """Return `pairs` without duplicates in either order, and without pairs of the same cell."""
    unique_pairs: dict[frozenset[int], Pair] = {}
    for index, baseline_index in pairs:
        if entries[index].cell.id != entries[baseline_index].cell.id:
            unique_pairs.setdefault(frozenset((index, baseline_index)), (index, baseline_index))
    return list(unique_pairs.values())


def _find_control_indices(cell: Cell, cells: Sequence[Cell]) -> list[int]:
    """Return the indices in `cells` of `cell`'s controls: the same learner without a bonus, and with a shuffled one."""
    if cell.reward == "extrinsic":
        return []
    same_learner = [(index, other) for index, other in enumerate(cells) if other.algo == cell.algo]
    groups = [[index for index, other in same_learner if other.reward == "extrinsic"]]
    if not cell.shuffled:  # prefer the same bonus shuffled; fall back to shuffled ICM
        controls = [
            (index, other) for index, other in same_learner if other.shuffled and other.reward == "hybrid"
        ]
        groups.append(
            [index for index, other in controls if other.bonus == cell.bonus]
            or [index for index, other in controls if other.bonus == "shuffled"]
        )
    return [
        min(group, key=lambda index: _count_differing_settings(cell, cells[index]))
        for group in groups
        if group
    ]


def _count_differing_settings(cell: Cell, other_cell: Cell) -> int:
    """Count the shared settings that differ, so that a swept cell is paired with the control of equal values."""
    settings = {**cell.settings, "steps": cell.steps}
    other_settings = {**other_cell.settings, "steps": other_cell.steps}
    return sum(settings[key] != other_settings[key] for key in settings.keys() & other_settings.keys())
