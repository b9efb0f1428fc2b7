"""Selects the entries and runs to report where commands or results directories overlap."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from curiobench.reports.data import storage
from curiobench.reports.data.grouping import group_by
from curiobench.reports.data.labels import to_canonical_json
from curiobench.reports.data.records import Cell, Entry, Manifest, Run, StackRecord, is_final
from curiobench.reports.data.storage import StackFiles

StoredRun = tuple[Path, StackRecord, Run]
Request = tuple[Manifest, Entry]  # an entry, with the manifest that lists it


def list_current_entries(results_directory: Path, include_all: bool = False) -> list[Entry]:
    """Return the entries to report from `results_directory`, in request order. docs/reports.md gives the rules."""
    manifests = read_manifests(results_directory)
    requests = (
        [request for manifest in manifests for request in _list_requests(manifest)]
        if include_all
        else _list_current_requests(manifests, results_directory)
    )
    entries: dict[object, Entry] = {}
    focus_by_experiment: defaultdict[object, dict[str, bool]] = defaultdict(dict)
    for manifest, entry in requests:  # a later command's threshold overrides an earlier one
        key = entry.arm, entry.cell.id, entry.role
        should_merge_seeds = key in entries and (include_all or entry.role == "tuning")
        seeds = {*entry.seeds, *entries[key].seeds} if should_merge_seeds else entry.seeds
        focus_by_experiment[key][manifest.name] = entry.focus
        focus = any(focus_by_experiment[key].values())
        entries[key] = msgspec.structs.replace(entry, seeds=sorted(seeds), focus=focus)
    return _add_earlier_seeds(list(entries.values()), manifests, results_directory)


def read_manifests(results_directory: Path) -> list[Manifest]:
    """Return the manifests in `results_directory`, oldest first."""
    paths = storage.list_manifest_paths(results_directory)
    manifests = (storage.read_record(path, Manifest) for path in paths)
    return sorted(manifests, key=lambda manifest: manifest.created)


def _list_requests(manifest: Manifest) -> list[Request]:
    return [(manifest, entry) for entry in manifest.entries]


def _list_current_requests(manifests: Sequence[Manifest], results_directory: Path) -> list[Request]:
    """Return the requests of each experiment's latest version, and those of `train` whose code is unchanged."""
    latest_versions = {manifest.name: manifest.version for manifest in manifests if manifest.kind == "run"}
    trained_cells = [
        entry.cell for manifest in manifests for entry in manifest.entries if not entry.cell.training_only
    ]
    latest_hashes = {part: value for cell in trained_cells for part, value in _get_code_hashes(cell).items()}

    def has_latest_code(cell: Cell) -> bool:
        return _get_code_hashes(cell).items() <= latest_hashes.items()

    active_manifests = [
        manifest
        for manifest in manifests
        if manifest.kind == "train" or manifest.version == latest_versions[manifest.name]
    ]
    ordered_manifests = sorted(
        active_manifests, key=lambda manifest: manifest.first_created or manifest.created
    )
    requests_by_key: dict[object, list[Request]] = {
        _get_replacement_key(*request): []
        for manifest in ordered_manifests
        for request in _list_requests(manifest)
    }
    active_requests = group_by(
        (request for manifest in active_manifests for request in _list_requests(manifest)),
        lambda request: _get_replacement_key(*request),
    )
    smallest_budgets = {
        key: min(entry.cell.steps for _, entry in requests) for key, requests in active_requests.items()
    }

    def should_retain_outdated(manifest: Manifest, entry: Entry) -> bool:
        """Return whether `entry` is a finished tuning trial or longer run of an arm in the latest version."""
        budget = smallest_budgets.get(_get_replacement_key(manifest, entry))
        is_relevant = budget is not None and (entry.role == "tuning" or entry.cell.steps > budget)
        return is_relevant and bool(find_final_seeds(results_directory, entry.cell))

    outdated_requests = [
        [request for request in _list_requests(manifest) if should_retain_outdated(*request)]
        for manifest in manifests
        if manifest.kind == "run" and manifest.version != latest_versions[manifest.name]
    ]
    current_requests = [
        [
            request
            for request in _list_requests(manifest)
            if manifest.kind == "run" or has_latest_code(request[1].cell)
        ]
        for manifest in active_manifests
    ]
    tuning_history: defaultdict[object, list[Request]] = defaultdict(list)
    for manifest_requests in (*outdated_requests, *current_requests):
        request_groups = group_by(manifest_requests, lambda request: _get_replacement_key(*request))
        for key, requests in request_groups.items():
            # A short test run of an experiment must not replace a run with a larger budget.
            budget = max(entry.cell.steps for _, entry in requests)
            longer_requests = [
                (manifest, msgspec.structs.replace(entry, focus=requests[0][1].focus))
                for manifest, entry in requests_by_key[key]
                if entry.cell.steps > budget and has_latest_code(entry.cell)
            ]
            requests_by_key[key] = longer_requests + requests
            tuning_history[key] += [
                request
                for request in requests
                if request[1].role == "tuning" and has_latest_code(request[1].cell)
            ]
    return [
        request
        for key, requests in requests_by_key.items()
        for request in (*_find_earlier_tuning(requests, tuning_history[key], results_directory), *requests)
    ]


def _find_earlier_tuning(
    requests: Sequence[Request], history: Sequence[Request], results_directory: Path
) -> list[Request]:
    """Return the finished trials of `history` that `requests` lacks: they count in the arm's tuning budget too."""
    tuning_entries = [entry for _, entry in requests if entry.role == "tuning"]
    current_seeds = {entry.cell.id: entry.seeds for entry in tuning_entries}
    scores_by_protocol = {
        to_canonical_json(entry.cell.protocol): entry.cell.scores for entry in tuning_entries
    }
    earlier_requests = []
    for manifest, entry in history:
        scores = scores_by_protocol.get(to_canonical_json(entry.cell.protocol))
        seeds = set(entry.seeds).difference(current_seeds.get(entry.cell.id, ()))
        if scores is None or not seeds:
            continue
        if seeds := seeds & find_final_seeds(results_directory, entry.cell):
            # With its old threshold, the cell would belong to another task.
            cell = msgspec.structs.replace(entry.cell, scores=scores)
            earlier_entry = msgspec.structs.replace(entry, cell=cell, seeds=sorted(seeds))
            earlier_requests.append((manifest, earlier_entry))
    return earlier_requests


def _get_replacement_key(manifest: Manifest, entry: Entry) -> object:
    """Return a key such that a later request with an equal key replaces `entry`."""
    cell = entry.cell
    return cell.id if manifest.kind == "train" else (manifest.name, entry.arm, cell.env, cell.backend)


def _get_code_hashes(cell: Cell) -> dict[object, str]:
    """Return the hash of each part of `cell`'s code, and `cell.source` under a key made of the parts' names."""
    source_key = cell.algo, cell.bonus, cell.env, cell.backend, *sorted(cell.code)
    hashes: dict[object, str] = {"curiobench": "", source_key: cell.source}
    for part, digest in cell.code.items():
        # Simulator code differs between tasks and backends, so one's hash must not supersede another's.
        hashes[(part, cell.env, cell.backend) if part == "simulator" else part] = digest
    return hashes


def _add_earlier_seeds(
    entries: list[Entry], manifests: Sequence[Manifest], results_directory: Path
) -> list[Entry]:
    """Add to each main entry the seeds of its cell that other commands started, except tuning seeds."""
    seeds_by_role: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for entry in (entry for manifest in manifests for entry in manifest.entries):
        seeds_by_role[entry.cell.id, entry.role].update(entry.seeds)
    for entry in entries:  # two arms with the same cell may deliberately have different seeds
        seeds_by_role[entry.cell.id, "reported"].update(entry.seeds)

    def extend_seeds(entry: Entry) -> Entry:
        cell_id = entry.cell.id
        excluded_seeds = seeds_by_role[cell_id, "tuning"] | seeds_by_role[cell_id, "reported"]
        extra_seeds = seeds_by_role[cell_id, "main"] - excluded_seeds
        if entry.role != "main" or not extra_seeds:
            return entry
        started_seeds = read_cell_runs(results_directory, entry.cell).keys()
        return msgspec.structs.replace(entry, seeds=sorted({*entry.seeds, *extra_seeds & started_seeds}))

    return list(map(extend_seeds, entries))


def read_runs(paths: Sequence[Path]) -> list[StoredRun]:
    return [
        (path, record, run)
        for path in paths
        for record in [storage.read_record(path, StackRecord)]
        for run in record.runs
    ]


def read_best_runs(paths: Sequence[Path]) -> dict[int, StoredRun]:
    return select_best_runs(read_runs(paths))


def select_best_runs(stored_runs: Iterable[StoredRun]) -> dict[int, StoredRun]:
    """Select one run per seed from a cell's `stored_runs`, which may come from several directories.

    Finished or diverged runs rank first, then the others by descending steps; ties go to the earlier record.
    Returns are ignored, so rerunning a seed cannot improve a result.
    """

    def get_sort_key(stored_run: StoredRun) -> tuple[bool, int, float]:
        _, record, run = stored_run
        return not is_final(run), 0 if is_final(run) else -run.steps, record.updated

    best_runs: dict[int, StoredRun] = {}
    for stored_run in sorted(stored_runs, key=get_sort_key):
        best_runs.setdefault(stored_run[2].seed, stored_run)
    return best_runs


def read_cell_runs(results_directory: Path, cell: Cell) -> dict[int, StoredRun]:
    return read_best_runs(storage.list_stack_paths(results_directory, cell))


def find_final_seeds(results_directory: Path, cell: Cell) -> set[int]:
    """Return the seeds of `cell` that finished or diverged."""
    return {seed for seed, (_, _, run) in read_cell_runs(results_directory, cell).items() if is_final(run)}


def find_policy_files(results_directory: Path, cell: Cell) -> dict[int, Path]:
    """Map each seed to its final policy file. Diverged seeds are included: runs initialised from them diverge too."""
    runs = read_cell_runs(results_directory, cell)
    return {
        seed: StackFiles(path).policy
        for seed, (path, _, run) in sorted(runs.items())
        if run.status == "finished" or (run.diverged and StackFiles(path).policy.exists())
    }
