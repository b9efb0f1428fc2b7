import numpy as np
import pytest

from curiobench.reports.data.pairing import list_comparison_pairs
from curiobench.reports.data.records import Run
from curiobench.reports.data.results import load
from curiobench.reports.sections import findings
from curiobench.reports.sections.contrasts import compute_all_contrasts

NOISE = np.arange(8.0)
HYBRID = {"reward": "hybrid", "bonus": "icm"}


def load_findings(builder):
    results = load(builder.path)
    return findings.describe_findings(results, compute_all_contrasts(results))


def test_finding_states_size_interval_and_seeds(builder):
    builder.add_finished_cell("Plain", NOISE)
    builder.add_finished_cell("Curious", NOISE, first_success_steps=[200] * 8, **HYBRID)
    assert load_findings(builder) == [
        "On Task-v0, against Plain (8 seeds each), Curious first succeeded 800 steps sooner (95% interval "
        "800 to 800; by 1k steps, 8 seeds against 0), with no clear difference in final return."
    ]


def test_lower_return_is_reported(builder):
    builder.add_finished_cell("Plain", [100] * 8)
    builder.add_finished_cell("Curious", [40] * 8, **HYBRID)
    assert "Curious ended 60 lower in mean return (95% interval 60 to 60)" in load_findings(builder)[0]


def test_holm_correction_removes_marginal_significance(builder):
    builder.add_finished_cell("Plain", NOISE)
    builder.add_finished_cell("B", NOISE + 3.5)
    assert "B ended 3.5 higher" in load_findings(builder)[0]
    for arm in "CDE":
        builder.add_finished_cell(arm, NOISE)
    assert load_findings(builder) == [
        "On Task-v0, B, C, D and E showed no clear difference from Plain (8 seeds each)."
    ]


def test_four_seeds_are_not_tested(builder):
    builder.add_finished_cell("Plain", [1] * 4)
    builder.add_finished_cell("Curious", [100] * 4, **HYBRID)
    assert load_findings(builder) == [
        "On Task-v0, Plain ended at a return of 1 (4 seeds, 0 solved) and Curious ended at a return of 100 "
        "(4 seeds, 4 solved). With fewer than 5 seeds, this only describes the runs;"
        " 5 seeds an arm could show a difference."
    ]


def test_bonus_arm_is_paired_with_controls_of_same_algorithm(builder):
    builder.add_finished_cell("DQN", [1], algo="dqn")
    builder.add_finished_cell("Slow A2C", [1], settings={"learning_rate": 1})
    builder.add_finished_cell("A2C", [1], settings={"learning_rate": 2})
    builder.add_finished_cell("Shuffled DQN", [1], algo="dqn", reward="hybrid", bonus="shuffled")
    builder.add_finished_cell("Shuffled", [1], reward="hybrid", bonus="shuffled")
    builder.add_finished_cell("Curious", [1], settings={"learning_rate": 2}, **HYBRID)
    cell_results = load(builder.path).cell_results
    pairs = list_comparison_pairs([cell_result.entry for cell_result in cell_results])
    assert [cell_results[other].label for index, other in pairs if index == 5] == ["DQN", "A2C", "Shuffled"]


def test_unequal_budgets_are_stated_and_capped_at_the_smaller(builder):
    builder.add_finished_cell("Short", NOISE)
    builder.add_finished_cell("Long", NOISE, steps=4000, first_success_steps=[3000] * 8)
    assert compute_all_contrasts(load(builder.path))[-1].difference.value == 0
    assert "unequal budgets, 1k to 4k steps" in load_findings(builder)[0]


def test_tuning_runs_count_only_towards_budget(builder):
    builder.add_finished_cell("Plain", NOISE, first_seed=100)
    for beta in (0.1, 0.2):
        builder.add_finished_cell("Curious", NOISE + 80, swept={"beta": beta}, role="tuning", **HYBRID)
    builder.add_finished_cell(
        "Curious", NOISE, first_seed=100, swept={"beta": 0.2}, role="selected", **HYBRID
    )
    verdict, budget = load_findings(builder)
    assert "Curious showed no clear difference from Plain" in verdict
    assert "Curious, 2 cells and 16k steps; Plain, none" in budget


@pytest.mark.slow
def test_false_positive_rate_is_bounded(make_builder):
    rng = np.random.default_rng(0)
    builder = make_builder("null")
    for task in range(100):
        for arm in "ABC":
            builder.add_finished_cell(arm, 60 * rng.lognormal(0, 0.5, 8), f"Task{task}-v0")
    false_positive_tasks = {
        contrast.cell_result.task
        for contrast in compute_all_contrasts(load(builder.path))
        if contrast.is_significant
    }
    assert len(false_positive_tasks) <= 9  # the 97th percentile of 100 tasks at 5%


def add_solved_cell(builder, arm, evaluation_steps, solved_index, seed_count=16):
    """Add a cell that is evaluated at `evaluation_steps`, and solved at index `solved_index` on every seed."""
    cell = builder.add_cell(arm, seeds=range(seed_count), steps=100_000)
    runs = [
        Run(
            seed=seed,
            status="finished",
            steps=evaluation_steps[-1],
            final_return=95,
            threshold=90,
            solved_at=evaluation_steps[solved_index],
        )
        for seed in range(seed_count)
    ]
    rows = [
        {"seed": seed, "steps": step, "seconds": 1, "eval_return": 95}
        for step in evaluation_steps
        for seed in range(seed_count)
    ]
    builder.write_stack(cell, runs, rows)


@pytest.mark.parametrize(
    ("interval", "solved_index", "is_significant"),
    [(5040, 0, False), (1250, 0, False), (1250, 3, False), (5040, 2, True), (5120, 1, True)],
)
def test_difference_below_evaluation_interval_is_not_significant(
    builder, interval, solved_index, is_significant
):
    add_solved_cell(builder, "A", range(5120, 102_401, 5120), 0)
    add_solved_cell(builder, "B", range(interval, 100_000 + interval, interval), solved_index)
    contrast = compute_all_contrasts(load(builder.path))[-1]
    assert (contrast.measure, contrast.is_significant) == ("steps_to_threshold", is_significant)
    assert (contrast.difference.low > 0) == is_significant


def test_first_success_resolution_is_num_envs(builder):
    builder.add_finished_cell("Wide", NOISE, first_success_steps=[16] * 8, settings={"num_envs": 16})
    builder.add_finished_cell("Narrow", NOISE, first_success_steps=[7] * 8, settings={"num_envs": 7})
    assert "no clear difference" in load_findings(builder)[0]


@pytest.mark.parametrize(("num_envs", "episode", "is_reported"), [(4, 1, False), (4, 2, True), (16, 1, True)])
def test_first_success_is_not_confounded_by_num_envs(builder, num_envs, episode, is_reported):
    for arm, count, steps in (("Late", 16, 960), ("Soon", num_envs, 240)):
        success = {"steps_to_first_success": steps, "episodes_to_first_success": episode}
        runs = [
            Run(seed=seed, status="finished", steps=1000, final_return=seed, **success) for seed in range(8)
        ]
        builder.write_stack(builder.add_cell(arm, seeds=range(8), settings={"num_envs": count}), runs, [])
    assert ("first succeeded 720 steps sooner" in load_findings(builder)[0]) == is_reported


def test_fully_capped_measure_is_excluded_from_correction(builder):
    builder.add_finished_cell("Brief", NOISE)
    builder.add_finished_cell("Late", NOISE, steps=4000, first_success_steps=[3000] * 8)
    assert [contrast.measure for contrast in compute_all_contrasts(load(builder.path))] == ["final_return"]


def test_underpowered_design_reports_required_seeds(make_builder):
    def get_first_finding(seeds):
        builder = make_builder(str(seeds))
        for index, arm in enumerate("ABCDE"):
            builder.add_finished_cell(arm, 100 * (index + 1) + NOISE[:seeds])
        return load_findings(builder)[0]

    assert get_first_finding(5) == (
        "On Task-v0, this design cannot show a difference for B, C, D and E, whatever the results: with 5 seeds,"
        " none of 8 tests can pass Holm's correction; 6 seeds an arm could."
    )
    assert "B ended 100 higher" in get_first_finding(6)


def test_unconfirmed_crossings_are_labelled_and_not_compared_with_confirmed(builder):
    builder.add_finished_cell("Stored", NOISE + 400, confirmed=False)
    builder.add_finished_cell("Also stored", NOISE + 95, confirmed=False)
    builder.add_finished_cell("Confirmed", NOISE + 95)
    results = load(builder.path)
    assert results.summary.threshold_confirmed.tolist() == [False, False, True]
    assert [
        contrast.cell_result.label
        for contrast in compute_all_contrasts(results)
        if contrast.measure == "steps_to_threshold"
    ] == ["Also stored"]
    assert "crossings unconfirmed" in load_findings(builder)[0]


def test_rollout_overshoot_is_reported_as_unequal_budget(builder):
    builder.add_finished_cell("Exact", NOISE)
    runs = [Run(seed=seed, status="finished", steps=8192, final_return=seed) for seed in range(8)]
    builder.write_stack(builder.add_cell("Rounded", seeds=range(8)), runs, [])
    assert "unequal budgets, 1k to 8.19k steps" in load_findings(builder)[0]


def test_focus_is_compared_with_each_arm_once_in_one_family(make_builder):
    def compute_contrasts(focus):
        builder = make_builder(str(focus))
        for index, arm in enumerate("ABCD"):
            builder.add_finished_cell(arm, 10 * index + NOISE, focus=arm == focus)
        return {
            contrast.cell_result.label + contrast.baseline.label: contrast
            for contrast in compute_all_contrasts(load(builder.path))
        }

    assert list(compute_contrasts(None)) == ["BA", "CA", "DA"]
    assert list(compute_contrasts("A")) == ["AB", "AC", "AD"]
    contrasts_by_pair = compute_contrasts("C")
    assert list(contrasts_by_pair) == ["CA", "CB", "CD", "BA", "DA"]
    assert contrasts_by_pair["CD"].difference.value == -10
    assert [contrast.adjusted_p for contrast in contrasts_by_pair.values()] == pytest.approx(
        [5 * 2 / 12870] * 5
    )


def test_arms_tied_with_focus_share_a_sentence(builder):
    for arm in "ABC":
        builder.add_finished_cell(arm, NOISE, focus=arm == "C")
    assert (
        load_findings(builder)[0] == "On Task-v0, A and B showed no clear difference from C (8 seeds each)."
    )
