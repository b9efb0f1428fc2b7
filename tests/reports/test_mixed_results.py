"""Results of different code, versions, simulators or experiments, in one report or comparison."""

import csv
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

from curiobench.reports.data import storage
from curiobench.reports.data.records import Manifest, ResultError, StackRecord
from curiobench.reports.data.results import load
from curiobench.reports.sections import across_tasks, findings, pairwise_outcomes, sweeps, tables, verdict
from curiobench.reports.sections.caveats import collect_caveats
from curiobench.reports.sections.compare import compare_results
from curiobench.reports.sections.contrasts import compute_all_contrasts

SCORES = np.arange(8.0)
REFERENCE_DIRECTORY = Path(__file__).parents[2] / "results/reference/hard-exploration"


def set_versions(builder, cell, stack_name="from-0", earlier_conditions=(), **versions):
    path = storage.get_cell_directory(builder.path, cell) / f"{stack_name}.json"
    record = storage.read_record(path, StackRecord)
    record.machine = msgspec.structs.replace(record.machine, versions=versions)
    record.earlier_conditions = list(earlier_conditions)
    storage.write_record(path, record)


def load_seeds_by_label(*paths):
    return {
        (cell_result.task, cell_result.label): cell_result.entry.seeds
        for cell_result in load(*paths).cell_results
    }


def write_manifest_version(builder, created):
    """Move `builder`'s entries to a manifest with `created` as its time and its version."""
    (builder.path / "experiments/test.json").unlink()
    manifest = Manifest(
        name="test", command="", created=created, entries=builder.entries, version=str(created)
    )
    storage.write_record(builder.path / f"experiments/{created}.json", manifest)
    builder.entries = []


def test_arms_of_different_code_or_versions_get_a_caveat(builder):
    builder.add_finished_cell("A", SCORES, code={"curiobench": "old", "algorithm a2c": "a"})
    builder.add_finished_cell("B", SCORES, code={"curiobench": "old", "algorithm ppo": "b"})
    assert collect_caveats(load(builder.path)) == []
    set_versions(
        builder,
        builder.add_finished_cell("C", SCORES, code={"curiobench": "new", "algorithm a2c": "c"}),
        torch="3",
    )
    (caveat,) = collect_caveats(load(builder.path))
    assert "curiobench code (old for A and B; new for C)" in caveat
    assert "algorithm a2c code (a for A; c for C)" in caveat
    assert "torch version (2 for A and B; 3 for C)" in caveat


@pytest.mark.parametrize(
    ("env", "backend", "task_count"),
    [
        ("Task-v0", "envpool", 2),
        ("MiniGrid-Task-v0", "tensor", 2),
        ("Task-v0", "tensor", 1),
        ("Task-v0", "gymnasium", 1),
    ],
)
def test_envpool_release_separates_only_tasks_that_it_defines(builder, env, backend, task_count):
    for arm, release in (("A", "1.2.5"), ("B", "1.4.0")):
        set_versions(builder, builder.add_finished_cell(arm, SCORES, env, backend=backend), envpool=release)
    results = load(builder.path)
    assert len(results.by_task) == task_count
    assert bool(compute_all_contrasts(results)) == (task_count == 1)
    mentions_releases = ["different EnvPool releases" in caveat for caveat in collect_caveats(results)]
    assert mentions_releases == [True] * (task_count - 1)


def test_seeds_of_one_cell_are_not_pooled_across_envpool_releases(make_builder):
    old_builder, new_builder = make_builder("old"), make_builder("new")
    set_versions(old_builder, old_builder.add_finished_cell("A", [1, 2]), envpool="1.2.5")
    set_versions(
        new_builder, new_builder.add_finished_cell("A", [3, 4], first_seed=1), "from-1", envpool="1.4.0"
    )
    assert load_seeds_by_label(old_builder.path, new_builder.path) == {
        ("Task-v0 (envpool=1.2.5)", "A"): [0, 1],
        ("Task-v0 (envpool=1.4.0)", "A"): [1, 2],
    }
    assert load(old_builder.path, new_builder.path).runs.final_return.tolist() == [1, 2, 3, 4]


def test_stack_resumed_on_another_release_is_compared_with_neither(builder):
    set_versions(builder, builder.add_finished_cell("A", SCORES), envpool="1.4.0")
    set_versions(
        builder,
        builder.add_finished_cell("B", SCORES),
        earlier_conditions=[{"envpool": "1.2.5"}],
        envpool="1.4.0",
    )
    assert list(load(builder.path).by_task) == [
        "Task-v0 (envpool=1.4.0)",
        "Task-v0 (envpool=1.2.5 then 1.4.0)",
    ]


def test_unstarted_arm_stays_on_its_task(builder):
    set_versions(builder, builder.add_finished_cell("A", [1]), envpool="1.2.5")
    builder.add_cell("B", seeds=[0, 1])
    assert load_seeds_by_label(builder.path) == {("Task-v0", "A"): [0], ("Task-v0", "B"): [0, 1]}


def test_two_releases_of_a_task_are_not_aggregated_as_two_tasks(make_builder):
    builders = [make_builder(release) for release in ("1.2.5", "1.4.0")]
    for builder in builders:
        set_versions(builder, builder.add_finished_cell("A", SCORES), envpool=builder.path.name)
    assert across_tasks.build_score_matrices(load(*(builder.path for builder in builders))) == []


@pytest.mark.parametrize(
    ("backend", "release", "message"),
    [("tensor", "1.2.5", "but on the tensor back end"), ("envpool", "1.4.0", r"1\.2\.5.* but on .*1\.4\.0")],
)
def test_compare_rejects_different_simulators(make_builder, tmp_path, backend, release, message):
    base_builder, new_builder = make_builder("base"), make_builder("new")
    set_versions(base_builder, base_builder.add_finished_cell("A", SCORES), envpool="1.2.5")
    set_versions(new_builder, new_builder.add_finished_cell("A", SCORES, backend=backend), envpool=release)
    with pytest.raises(ResultError, match=message):
        compare_results(base_builder.path, new_builder.path, tmp_path)


def test_compare_states_version_differences(make_builder, tmp_path):
    base_builder, new_builder = make_builder("base"), make_builder("new")
    base_builder.add_finished_cell("A", SCORES)
    set_versions(new_builder, new_builder.add_finished_cell("A", SCORES), torch="3")
    comparison = compare_results(base_builder.path, new_builder.path, tmp_path)
    assert not comparison.failed and "2 for BASE; 3 for NEW" in comparison.markdown


@pytest.mark.parametrize("first_has_both", [False, True])
def test_each_merged_focus_is_paired_with_every_arm_once(make_builder, first_has_both):
    first_builder, second_builder = make_builder("first"), make_builder("second")
    for builder, arm, shift in ((first_builder, "X", 20), (second_builder, "Y", 40)):
        builder.add_finished_cell("Plain", SCORES)
        builder.add_finished_cell(arm, SCORES + shift, focus=True)
    if first_has_both:
        first_builder.add_finished_cell("Y", SCORES + 40)
    results = load(first_builder.path, second_builder.path)
    primary_outcomes = pairwise_outcomes.list_primary_outcomes(results, compute_all_contrasts(results))
    assert [
        (outcome.cell_result.label, outcome.baseline.label, outcome.outcome) for outcome in primary_outcomes
    ] == [
        ("X", "Plain", "better"),
        ("X", "Y", "worse"),
        ("Y", "Plain", "better"),
    ]
    assert verdict.describe_verdicts(results, primary_outcomes) == [
        "On Task-v0, X beat Plain, and lost to Y; Y beat Plain and X."
    ]


def test_swept_focus_with_no_other_arm_counts_each_pair_once(builder):
    for beta in (0, 20):
        builder.add_finished_cell("Mine", SCORES + beta, swept={"beta": beta}, focus=True)
    results = load(builder.path)
    primary_outcomes = pairwise_outcomes.list_primary_outcomes(results, compute_all_contrasts(results))
    assert verdict.describe_verdicts(results, primary_outcomes) == [
        "On Task-v0, Mine (beta=20) beat Mine (beta=0)."
    ]


def test_lowering_steps_in_a_file_keeps_the_longer_finished_run(builder):
    builder.add_finished_cell("A", [10], steps=2000, focus=True)
    builder.add_finished_cell("Removed", [10], steps=2000)
    write_manifest_version(builder, 1)
    builder.add_cell("A", seeds=[0], steps=9000)
    write_manifest_version(builder, 2)
    builder.add_finished_cell("A", [5], steps=1000)
    write_manifest_version(builder, 3)
    cell_results = load(builder.path).cell_results
    assert [(cell_result.label, cell_result.entry.focus) for cell_result in cell_results] == [
        ("A (steps=2000)", False),
        ("A (steps=1000)", False),
    ]
    builder.add_finished_cell("A", [5], steps=1000, source="edited")
    write_manifest_version(builder, 4)
    assert [cell_result.cell.source for cell_result in load(builder.path).cell_results] == ["edited"]


@pytest.mark.parametrize(
    ("first_tuning_seed", "claim"), [(100, "Findings use only"), (0, "Seeds 0 were also")]
)
def test_tuning_budget_counts_trials_of_earlier_ranges(builder, first_tuning_seed, claim):
    for created, rates, seed in ((1, (1, 2, 3), first_tuning_seed), (2, (3, 4, 5), 100)):
        for rate in rates:
            builder.add_finished_cell("A", [rate], first_seed=seed, swept={"rate": rate}, role="tuning")
        builder.add_finished_cell(
            "A", [9], first_seed=200 if created == 1 else 0, swept={"rate": rates[1]}, role="selected"
        )
        write_manifest_version(builder, created)
    results = load(builder.path)
    (row,) = tables.build_tuning_table(results)[0].rows.to_dict("records")
    assert (row["settings tried"], row["selected"]) == ("5", "rate=4")
    assert any(
        sentence.startswith(claim) and "5 cells" in sentence
        for sentence in findings.describe_findings(results, [])
    )


def test_reference_tuning_record_is_rebuilt_without_its_runs():
    results = load(REFERENCE_DIRECTORY)
    for (table,) in (tables.build_tuning_table(results), tables.build_settings_table(results)):
        with (REFERENCE_DIRECTORY / f"report/tables/{table.name}.csv").open() as file:
            assert sorted(table.rows.values.tolist()) == sorted(list(csv.reader(file))[1:])
    budgets = next(
        sentence for sentence in findings.describe_findings(results, []) if "Tuning budgets" in sentence
    )
    assert "No bonus, 40 cells and 17M steps" in budgets
    assert {picture.name: picture.png for picture in sweeps.add_stored_pictures(results, [])} == {
        path.stem: path.read_bytes() for path in REFERENCE_DIRECTORY.glob("report/figures/sweeps*.png")
    }
    filtered = results.select(["ICM"])
    assert set(tables.build_tuning_table(filtered)[0].rows["arm"]) == {"ICM"}
    assert sweeps.add_stored_pictures(filtered, []) == []


def test_stored_figure_is_not_read_through_a_link(builder, tmp_path):
    builder.add_finished_cell("A", [1])
    shutil.copytree(REFERENCE_DIRECTORY / "tuning", builder.path / "tuning")
    (builder.path / "tuning/sweeps.png").rename(tmp_path / "private")
    (builder.path / "tuning/sweeps.png").symlink_to(tmp_path / "private")
    with pytest.raises(ResultError, match="is a link that leaves"):
        load(builder.path)
