import math
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from curiobench.reports.data import records, storage
from curiobench.reports.data.records import Axis, ResultError, Run, Scores, Span, Timings
from curiobench.reports.data.results import load
from curiobench.reports.sections import across_tasks, charts


def test_sample_efficiency_matches_manual_calculation(builder):
    builder.add_finished_cell("A", [120, 80], first_success_steps=[300, None])
    results = load(builder.path)
    solved, unsolved = results.runs.itertuples()
    # Seed 0 scores 30, 60, 90, 120 against a threshold of 90, on a scale from 10 to 110.
    actual = solved.steps_to_threshold, solved.seconds_to_threshold, solved.episodes_to_threshold
    assert actual == (750, 1.5, 9)
    assert (solved.mean_return, solved.auc, solved.normalised_return) == (75, 0.65, 1.1)
    assert math.isnan(unsolved.steps_to_threshold)
    (cell,) = results.summary.itertuples()
    assert (cell.share_solved, cell.steps_to_threshold, cell.steps_to_first_success) == (0.5, 875, 650)
    assert math.isnan(cell.median_seconds_to_threshold)
    assert results.curves[["arm", "seed", "steps", "eval_return"]].iloc[5].tolist() == ["A", 1, 500, 40]


def test_threshold_comes_from_the_manifest(builder):
    cell = builder.add_finished_cell("A", [120])
    builder.entries.clear()
    builder.add_cell("A", seeds=[0], id=cell.id, scores=Scores(threshold=60))
    assert load(builder.path).runs["steps_to_threshold"].tolist() == [500]


@pytest.mark.parametrize(("worst", "expected"), [(-7.0, -7), (None, 5)])
def test_diverged_run_is_unsolved_with_the_worst_return(builder, worst, expected):
    scores = Scores(threshold=90, worst=worst)
    builder.add_finished_cell("Other", [20], scores=scores)
    cell = builder.add_cell("A", seeds=[0, 1], scores=scores)
    runs = [
        Run(seed=0, status="finished", steps=1000, final_return=100),
        Run(seed=1, status="failed", steps=300, diverged=True),
    ]
    builder.write_stack(cell, runs, builder.make_curve_rows(0, [100] * 4) + builder.make_curve_rows(1, [95]))
    results = load(builder.path)
    run = results.runs.iloc[-1]
    assert (run.final_return, run.mean_return) == (expected, (95 + 3 * expected) / 4)
    assert math.isnan(run.steps_to_threshold)
    assert results.summary.iloc[-1][["share_solved", "final_return"]].tolist() == [0.5, (100 + expected) / 2]
    curve = charts.compute_curve(results.cell_results[1], "eval_return")
    assert curve.y.tolist() == [97.5] + [(100 + expected) / 2] * 3


def test_unfinished_runs_are_listed_but_not_scored(builder):
    cell = builder.add_cell("A", seeds=[0, 1, 2])
    runs = [
        Run(seed=0, status="finished", steps=1000, final_return=50),
        Run(seed=1, status="interrupted", steps=250),
    ]
    builder.write_stack(cell, runs, builder.make_curve_rows(0, [50] * 4) + builder.make_curve_rows(1, [99]))
    results = load(builder.path)
    assert results.runs[["status", "steps"]].values.tolist()[1:] == [["interrupted", 250], ["interrupted", 0]]
    assert results.summary.iloc[0][["final_return", "share_solved", "interrupted"]].tolist() == [50, 0, 2]


def test_curves_are_never_extrapolated(builder):
    cell = builder.add_cell("A", seeds=[0, 1])
    runs = [Run(seed=0, status="interrupted", steps=1250), Run(seed=1, status="interrupted", steps=1000)]
    rows = builder.make_curve_rows(0, [1, 2, None, 4, 5], column="train_return")
    builder.write_stack(
        cell, runs, rows + builder.make_curve_rows(1, [None, 10, 20, 30], column="train_return")
    )
    (panel,) = charts.plot_learning_curves(load(builder.path)).panels
    assert panel.ylabel == "training return"
    assert (panel.series[0].x.tolist(), panel.series[0].y.tolist()) == ([500, 750, 1000], [6, 11, 17])


def test_shards_merge_without_duplicate_runs(make_builder):
    first_builder, second_builder = make_builder("one"), make_builder("two")
    cell = first_builder.add_finished_cell("A", [10, 20])
    second_builder.add_cell("A", seeds=[1, 2])
    runs = [Run(seed=seed, status="finished", steps=1000, final_return=99) for seed in (1, 2)]
    second_builder.write_stack(
        cell,
        runs,
        second_builder.make_curve_rows(1, [99] * 4) + second_builder.make_curve_rows(2, [99] * 4),
        updated=500.0,
    )
    results = load(second_builder.path, str(first_builder.path), first_builder.path)
    assert results.runs["final_return"].tolist() == [10, 20, 99]
    assert results.curves.query("steps == 1000")["eval_return"].tolist() == [10, 20, 99]


@pytest.mark.parametrize(
    ("change", "labels"),
    [
        ({"steps": 2000}, ["A (steps=1000)", "A (steps=2000)"]),
        ({"source": "edited"}, ["A (old)", "A (new)"]),
    ],
)
def test_different_cells_of_one_arm_get_unique_labels(make_builder, change, labels):
    old_builder, new_builder = make_builder("old"), make_builder("new")
    old_builder.add_finished_cell("A", [10])
    new_builder.add_finished_cell("A", [20], **change)
    summary = load(old_builder.path, new_builder.path).summary
    assert (summary["label"].tolist(), summary["final_return"].tolist()) == (labels, [10, 20])


def test_one_cell_can_have_two_labels(builder):
    builder.add_cell("B", seeds=[0], id=builder.add_finished_cell("A", [10]).id)
    assert load(builder.path).runs[["arm", "final_return"]].values.tolist() == [["A", 10], ["B", 10]]


def test_protocol_and_backend_separate_tasks(builder):
    builder.add_finished_cell("A", [1], protocol={"noisy_tv": 0})
    builder.add_finished_cell("A", [1], protocol={"noisy_tv": 8}, swept={"noisy_tv": 8})
    builder.add_finished_cell("A", [1], "Other-v0")
    builder.add_finished_cell("A", [1], "Other-v0", backend="tensor")
    summary = load(builder.path).summary
    assert summary["task"].tolist() == [
        "Task-v0",
        "Task-v0 (noisy_tv=8)",
        "Other-v0 (backend=envpool)",
        "Other-v0 (backend=tensor)",
    ]
    assert set(summary["label"]) == {"A"}


def test_only_comparable_cells_are_aggregated_across_tasks(builder):
    for time_limit, env in enumerate(["One-v0", "Two-v0"]):
        for arm, steps in (("A", 1000), ("B", 1000), ("Longer", 2000)):
            builder.add_finished_cell(arm, [60], env, steps=steps, protocol={"time_limit": time_limit})
    for arm in "AB":
        builder.add_finished_cell(arm, [60], "Sticky-v0", protocol={"time_limit": 0, "sticky_actions": 0.25})
    (score_matrix,) = across_tasks.build_score_matrices(load(builder.path))
    assert (score_matrix.tasks, list(score_matrix.scores)) == (["One-v0", "Two-v0"], ["A", "B"])


def test_random_agent_is_excluded_from_aggregates(builder):
    for env in ("One-v0", "Two-v0"):
        builder.add_finished_cell("Chance", [10], env, algo="random")
        builder.add_finished_cell("Learner", [60], env, steps=2000)
    (score_matrix,) = across_tasks.build_score_matrices(load(builder.path))
    assert list(score_matrix.scores) == ["Learner"]


def test_centred_bonus_mean_is_not_plotted(builder):
    for arm, centred in (("Centred", True), ("Plain", False)):
        builder.add_realistic_cell(
            arm, "Task-v0", 1, reward="hybrid", bonus="icm", settings={"center_bonus": centred}
        )
    labels_by_axis = {
        panel.ylabel: [series.label for series in panel.series]
        for panel in charts.plot_curiosity(load(builder.path)).panels
    }
    assert (labels_by_axis["intrinsic reward"], labels_by_axis["raw bonus"]) == (
        ["Plain"],
        ["Centred", "Plain"],
    )


def test_only_varied_settings_get_a_column(builder):
    builder.add_finished_cell("A", [1], settings={"gamma": 0.9, "hidden": [8, 8], "status": 1})
    builder.add_finished_cell("B", [1], settings={"gamma": 0.9, "hidden": [4], "status": 2})
    runs = load(builder.path).runs
    assert (runs["hidden"].tolist(), runs["setting_status"].tolist()) == (["8,8", "4"], [1, 2])
    assert "gamma" not in runs


def test_concurrent_stack_time_counts_once(builder):
    cell = builder.add_cell("A", seeds=range(3))
    for seed, (start, end) in enumerate([(0, 4), (2, 6), (100, 102)]):
        timings = Timings(total=end - start + 1, spans=[Span(start, end, 800)], split={"learn": 3, "act": 1})
        run = Run(seed=seed, status="finished", steps=1000)
        builder.write_stack(cell, [run], [], name=str(seed), timings=timings, updated=end)
    (row,) = load(builder.path).summary.itertuples()
    assert (row.steps_per_second, row.end_to_end_steps_per_second, row.learn_share) == (300, 300, 0.75)


def test_wall_clock_panels_are_grouped_by_conditions(builder):
    builder.add_finished_cell("A", [1, 2])
    builder.add_finished_cell("B", [1, 2])
    builder.add_finished_cell("Alone", [1])
    cell = builder.add_finished_cell("Elsewhere", [1, 2])
    (path,) = storage.list_stack_paths(builder.path, cell)
    record = storage.read_record(path, records.StackRecord)
    record.machine = msgspec.structs.replace(record.machine, cpu="Other CPU")
    storage.write_record(path, record)
    panels = charts.plot_wall_clock_curves(load(builder.path)).panels
    assert [panel.labels for panel in panels] == [["A", "B"], ["Alone"], ["Elsewhere"]]


def test_efficiency_plot_omits_unsolved_arms(builder):
    builder.add_finished_cell("Quick", [200] * 2)
    builder.add_finished_cell("Slow", [100] * 2)
    builder.add_finished_cell("Never", [1] * 2, steps=100)
    (panel,) = charts.plot_speed_against_efficiency(load(builder.path)).panels
    assert [(point.label, *point.y) for point in panel.series] == [("Quick", 500), ("Slow", 1000)]


def test_coverage_map_is_row_major(builder):
    cell = builder.add_cell("A", seeds=[0, 1], coverage_axes=[Axis("x", 0, 1, 2), Axis("v", 0, 1, 3)])
    runs = [
        Run(seed=i, status="finished", steps=1, visited=visited)
        for i, visited in enumerate(["110000", "010001"])
    ]
    builder.write_stack(cell, runs, [])
    np.testing.assert_equal(
        charts.compute_visit_fractions(load(builder.path).cell_results[0]), [[0.5, 1, 0], [0, 0, 0.5]]
    )


@pytest.mark.parametrize("content", [None, b"", b"seed,steps,seconds\n1,25", b"seed,steps,seconds\n1,x,y\n"])
def test_corrupt_curves_error_names_the_file(builder, content):
    cell = builder.add_cell("A", seeds=[0, 1])
    for seed in (0, 1):
        path = builder.write_stack(
            cell, [Run(seed=seed, status="finished", steps=1)], builder.make_curve_rows(seed, [1]), f"s{seed}"
        )
    path.with_suffix(".csv").unlink()
    if content is not None:
        path.with_suffix(".csv").write_bytes(content)
    with pytest.raises(ResultError, match=r"s1\.csv is damaged"):
        load(builder.path)


def test_directory_without_results_is_rejected(builder):
    builder.add_finished_cell("A", [1])
    with pytest.raises(ResultError, match=r"contains no results; did you mean .*results\?"):
        load(builder.path.parent)
    shutil.rmtree(builder.path)
    with pytest.raises(ResultError, match="is not a directory"):
        load(builder.path)


def test_select_filters_arms_and_envs(builder):
    builder.add_finished_cell("Hybrid", [1], "CartPole-v1")
    builder.add_finished_cell("Extrinsic", [1], "CartPole-v1")
    builder.add_finished_cell("Extrinsic", [1], "Acrobot-v1")
    results = load(builder.path)
    assert results.select(["extrinsic"], ["cartpole"]).runs[["arm", "env"]].values.tolist() == [
        ["Extrinsic", "CartPole-v1"]
    ]
    with pytest.raises(ResultError, match="no arm 'hybird'; the nearest is 'Hybrid'"):
        results.select(["hybird"])
    with pytest.raises(ResultError, match="no results for Hybrid on Acrobot-v1"):
        results.select(["Hybrid"], ["Acrobot-v1"])


def test_heavy_modules_are_not_imported(builder):
    builder.add_finished_cell("A", [1] * 5)
    script = """
import sys
from curiobench.reports.data.results import load
results = load(sys.argv[1])
results.runs, results.curves, results.summary
print({"matplotlib", "seaborn", "scipy.stats"} & set(sys.modules))
import curiobench.reports.build, curiobench.reports.sections.compare
print({"torch", "envpool"} & set(sys.modules))
"""
    process = subprocess.run(
        [sys.executable, "-c", script, builder.path], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["set()", "set()"]
