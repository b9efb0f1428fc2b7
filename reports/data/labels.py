"""Formats unique task names and cell labels, so that different cells never share a label."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.records import Cell, Entry, SpeedRow

_MAX_DIFFERENCES = 2  # more would not fit in a legend
_NOISY_TV_KEYS = ("noisy_tv", "tv_remote")


def to_canonical_json(value: Any) -> str:
    """Return `value` as JSON with sorted keys, for use as a hashable key."""
    return json.dumps(value, sort_keys=True)


def format_setting(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(format_setting, value))
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)


def format_pairs(values: Mapping[str, Any]) -> list[str]:
    return [f"{key}={format_setting(value)}" for key, value in values.items()]


def format_seeds(seeds: Iterable[int]) -> str:
    """Format `seeds` as comma-separated ranges, such as `0-2,7`."""
    ranges: list[list[int]] = []
    for seed in sorted(set(seeds)):
        if ranges and ranges[-1][1] == seed - 1:
            ranges[-1][1] = seed
        else:
            ranges.append([seed, seed])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)


def append_details(name: str, details: Sequence[str]) -> str:
    return f"{name} ({', '.join(details)})" if details else name


def find_differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys that are missing from some of `mappings`, or have more than one value."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({to_canonical_json(mapping.get(key)) for mapping in mappings}) > 1]


def _group_indices(keys: Iterable[Any]) -> list[list[int]]:
    """Return the indices of `keys`, grouped by equal key."""
    key_list = list(keys)
    return list(group_by(range(len(key_list)), key_list.__getitem__).values())


def make_task_names(cells: Sequence[Cell], envpool_releases: Sequence[str | None]) -> list[str]:
    """Return each cell's task name: its `env`, with the properties that differ among the cells of that `env`."""
    names = [""] * len(cells)
    for group in _group_indices((cell.env, cell.training_only) for cell in cells):
        cell_properties = [
            {"backend": cells[i].backend, **cells[i].protocol, "threshold": cells[i].scores.threshold}
            | {"code": cells[i].code.get(f"environment {cells[i].env}")}
            for i in group
        ]
        differing_keys = find_differing_keys(cell_properties)
        # Imported runs used an external simulator, so their task is not split by EnvPool release.
        releases = {envpool_releases[i] for i in group if not cells[i].training_only} - {None}
        for i, properties in zip(group, cell_properties, strict=True):
            details = {key: properties.get(key) for key in differing_keys if key not in _NOISY_TV_KEYS}
            if len(releases) > 1 and envpool_releases[i]:
                details["envpool"] = envpool_releases[i]
            # A noisy TV is always named, even if all cells have it.
            details |= {key: properties[key] for key in _NOISY_TV_KEYS if properties.get(key)}
            names[i] = append_details(
                cells[i].env, ["training returns"] * cells[i].training_only + format_pairs(details)
            )
    return names


def get_speed_fields(row: SpeedRow) -> dict[str, Any]:
    """Return the fields of `row` as a dict, with `algo` and `settings` as strings for `format_speed_name`."""
    return msgspec.structs.asdict(row) | {
        "algo": row.algo or "",
        "settings": ", ".join(sorted(format_pairs(row.settings))),
    }


def format_speed_name(row: Mapping[Any, Any]) -> str:
    """Return a label for the workload of a `curiobench speed` row, without its task and its size."""
    details = [
        row["backend"],
        row["reward"] if row["reward"] != "extrinsic" else "",
        "compiled" if row["compiled"] else "",
        row["precision"] if row["precision"] != "float32" else "",
        row["settings"],
    ]
    return append_details(f"{row['algo']} {row['work']}".strip(), [detail for detail in details if detail])


def make_labels(
    entries: Sequence[Entry],
    tasks: Sequence[str],
    directory_names: Sequence[str],
    envpool_releases: Sequence[str | None],
) -> list[str]:
    """Return a label for each of `entries` that is unique within its task."""
    details = [_list_entry_details(entry) for entry in entries]
    cell_keys = ((task, entry.arm, entry.cell.id) for task, entry in zip(tasks, entries, strict=True))
    for group in _group_indices(cell_keys):
        if len({envpool_releases[i] for i in group}) > 1:  # only on a task with imported runs
            for i in group:
                details[i] += format_pairs({"envpool": envpool_releases[i]})
    label_keys = (
        (task, append_details(entry.arm, detail))
        for task, entry, detail in zip(tasks, entries, details, strict=True)
    )
    for group in _group_indices(label_keys):
        if len(group) > 1:
            suffixes = _make_unique_suffixes([entries[i] for i in group], [directory_names[i] for i in group])
            for i, suffix in zip(group, suffixes, strict=True):
                details[i] += suffix
    return [append_details(entry.arm, detail) for entry, detail in zip(entries, details, strict=True)]


def _list_entry_details(entry: Entry) -> list[str]:
    """Return the label details that depend only on `entry`: its tuning role and its swept settings."""
    if entry.role == "selected":
        return []  # the selected values differ between tasks, but the arm needs one label
    swept = format_pairs({key: value for key, value in entry.swept.items() if key not in entry.cell.protocol})
    return ["tuning", *swept] if entry.role == "tuning" else swept


def _make_unique_suffixes(entries: Sequence[Entry], directory_names: Sequence[str]) -> list[list[str]]:
    """Return label details that distinguish `entries`: differing settings, else `directory_names`, else cell ids."""
    cell_properties = [
        {
            **entry.cell.settings,
            "algo": entry.cell.algo,
            "reward": entry.cell.reward,
            "bonus": entry.cell.bonus,
            "steps": entry.cell.steps,
        }
        for entry in entries
    ]
    differing_keys = find_differing_keys(cell_properties)[:_MAX_DIFFERENCES]
    setting_suffixes = [
        format_pairs({key: properties.get(key) for key in differing_keys}) for properties in cell_properties
    ]
    for suffixes in (setting_suffixes, [[directory_name] for directory_name in directory_names]):
        if len({tuple(suffix) for suffix in suffixes}) == len(entries):
            return suffixes
    return [[entry.cell.id, *([] if entry.role == "main" else [entry.role])] for entry in entries]
