import json

import msgspec
import numpy as np
import pytest
import scipy.stats

from curiobench.reports.data.records import ResultError, Run
from curiobench.reports.data.results import load
from curiobench.reports.sections.compare import SPEED_TOLERANCE, compare_results
from curiobench.reports.statistics import gate
from curiobench.reports.statistics.gate import Sample

SCORES = 100 + np.arange(10.0) / 10
REPEATS = np.array([950.0, 1000, 1050, 980, 1020])


@pytest.fixture
def base(make_builder):
    builder = make_builder("base")
    builder.add_finished_cell("A", SCORES)
    return builder


@pytest.fixture
def new(make_builder):
    return make_builder("new")


@pytest.fixture
def run_compare(base, new, tmp_path):
    return lambda **options: compare_results(base.path, new.path, tmp_path / "out", **options)


def get_statuses(comparison):
    return {check.measure: check.status for check in comparison.checks}


def test_changed_code_and_settings_are_compared(new, run_compare, tmp_path):
    new.add_finished_cell("A", SCORES - 3, source="edited", settings={"gamma": 0.5})
    comparison = run_compare()
    assert not comparison.failed
    assert (tmp_path / "out/compare.md").read_text() == comparison.markdown
    check = json.loads((tmp_path / "out/compare.json").read_text())["checks"][0]
    assert (check["measure"], check["status"], check["margin"]) == ("final return", "passed", 5)
    assert check["low"] < check["change"] == pytest.approx(-3)
    assert run_compare(tolerance=0.01).failed


def test_large_score_drop_fails(new, run_compare):
    new.add_finished_cell("A", SCORES / 10)
    comparison = run_compare()
    assert comparison.failed
    assert (
        get_statuses(comparison)["final return"]
        == get_statuses(comparison)["area under curve"]
        == "regressed"
    )


def test_slower_learning_fails_even_with_the_same_final_return(new, run_compare):
    runs = [Run(seed=seed, status="finished", steps=1000, final_return=101) for seed in range(10)]
    new.write_stack(
        new.add_cell("A", seeds=range(10)),
        runs,
        [r for s in range(10) for r in new.make_curve_rows(s, [0, 0, 0, 101])],
    )
    statuses_by_measure = get_statuses(run_compare())
    assert (statuses_by_measure["final return"], statuses_by_measure["area under curve"]) == (
        "passed",
        "regressed",
    )


@pytest.mark.parametrize(("status", "expected_status"), [("failed", "failed"), ("interrupted", "missing")])
def test_unfinished_run_fails(new, run_compare, status, expected_status):
    cell = new.add_finished_cell("A", SCORES)
    new.entries.clear()
    new.add_cell("A", seeds=range(11))
    new.write_stack(cell, [Run(seed=10, status=status, steps=5)], [])
    assert run_compare().failed
    assert get_statuses(run_compare())["runs"] == expected_status


def test_missing_cell_fails(base, new, run_compare):
    base.add_finished_cell("A", SCORES, swept={"beta": 1})
    new.add_finished_cell("A", SCORES)
    assert run_compare().failed
    assert "A (beta=1) | runs" in run_compare().markdown


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([("B", {})], "no arm and task"),
        ([("A", {"protocol": {"noisy_tv": 4}})], "no arm and task"),
        ([("A", {"steps": 2000})], "1,000 steps in .* but 2,000 in"),
        ([("A", {}), ("A", {"source": "other"})], "ambiguous"),
    ],
)
def test_invalid_matches_raise(new, run_compare, tmp_path, cells, message):
    for arm, fields in cells:
        new.add_finished_cell(arm, SCORES, **fields)
    with pytest.raises(ResultError, match=message):
        run_compare()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"tolerance": -1}, {"tolerance": np.nan}, {"speed_tolerance": 15}])
def test_invalid_tolerances_raise(run_compare, options):
    with pytest.raises(ResultError, match="tolerance must be"):
        run_compare(**options)


@pytest.mark.parametrize(("factor", "expected_status"), [(0.9, "passed"), (2, "passed"), (0.5, "regressed")])
def test_speed_gate(base, new, run_compare, factor, expected_status):
    new.add_finished_cell("A", SCORES)
    base.write_speed_record({"repeats": REPEATS.tolist()})
    new.write_speed_record({"repeats": (factor * REPEATS).tolist()})
    comparison = run_compare(strict=True)
    assert (get_statuses(comparison)["speed"], comparison.failed) == (
        expected_status,
        expected_status == "regressed",
    )
    assert comparison.checks[-1].change == pytest.approx(factor - 1)


def test_different_hardware_skips_speed_gate_and_fails_strict(base, new, run_compare):
    new.add_finished_cell("A", SCORES)
    base.write_speed_record({"repeats": REPEATS.tolist()})
    new.write_speed_record(
        {"repeats": (REPEATS / 9).tolist()}, machine=msgspec.structs.replace(new.machine, cpu="Slow")
    )
    assert not run_compare().failed
    assert "## Skipped gates" in run_compare().markdown
    assert "skipped: other hardware" in run_compare().markdown
    assert run_compare(strict=True).failed


def test_underpowered_gate_is_undecided():
    collapse = Sample(SCORES[:5], SCORES[:5] / 10, 0)
    assert [verdict.status for verdict in gate.evaluate_score_gates([collapse] * 6)] == ["regressed"] * 6
    assert (
        sorted(v.status for v in gate.evaluate_score_gates([collapse] * 8))
        == ["regressed"] * 6 + ["undecided"] * 2
    )
    assert gate.evaluate_score_gates([Sample(SCORES[:4], SCORES / 10, 0)])[0].status == "undecided"


def test_speed_gate_matches_scipy():
    slower = np.array([700.0, 900, 820, 760])
    welch = scipy.stats.ttest_ind(np.log(slower / 0.9), np.log(REPEATS), equal_var=False, alternative="less")
    assert gate.evaluate_speed_gates([Sample(REPEATS, slower, 0.1)])[0].adjusted_p == pytest.approx(
        welch.pvalue
    )
    interval = scipy.stats.ttest_ind(np.log(slower), np.log(REPEATS), equal_var=False).confidence_interval()
    assert gate.estimate_speed_change(REPEATS, slower)[1:] == pytest.approx(np.expm1(interval))


@pytest.mark.slow
def test_error_rates_on_capped_bimodal_scores_and_noisy_speeds():
    rng = np.random.default_rng(0)

    def sample_scores():
        return np.where(rng.random(10) < 0.7, 500, rng.uniform(100, 450, 10))

    def has_regression(margin, collapse=False, speed=1.0):
        score_samples = [Sample(sample_scores(), sample_scores(), margin) for _ in range(10)]
        speed_samples = [
            Sample(*rng.lognormal(0, 0.1, (2, 5)), SPEED_TOLERANCE if margin else 0) for _ in range(6)
        ]
        if collapse:
            score_samples[0] = score_samples[0]._replace(new=rng.normal(22, 2, 10))
        speed_samples[0] = speed_samples[0]._replace(new=speed_samples[0].new * speed)
        return any(
            v.status == "regressed"
            for v in [*gate.evaluate_score_gates(score_samples), *gate.evaluate_speed_gates(speed_samples)]
        )

    assert np.mean([has_regression(0) for _ in range(1000)]) <= 0.05
    assert np.mean([has_regression(23, collapse=True) for _ in range(100)]) >= 0.95
    assert np.mean([has_regression(23, write_speed_record=0.5) for _ in range(100)]) >= 0.95


@pytest.mark.parametrize("other_gate", ["nothing", "a speed gate", "an arm with enough seeds"])
def test_score_drop_with_too_few_seeds_is_undecided(make_builder, tmp_path, other_gate):
    builders = make_builder("before"), make_builder("after")
    for builder, score in zip(builders, (395, 11), strict=True):
        builder.add_finished_cell("Few", [score] * 3)
        if other_gate == "a speed gate":
            builder.write_speed_record({"repeats": REPEATS.tolist()})
        elif other_gate != "nothing":
            builder.add_finished_cell("Many", SCORES)
    comparison = compare_results(*(builder.path for builder in builders), tmp_path)
    assert comparison.failed and comparison.markdown.startswith("# curiobench compare: undecided")
    assert "too few seeds (3 and 3); 5 a side would do" in comparison.markdown


def test_only_skipped_speed_gates_do_not_pass(make_builder, tmp_path):
    before, after = make_builder("before"), make_builder("after")
    before.write_speed_record({"repeats": REPEATS.tolist()})
    after.write_speed_record(
        {"repeats": REPEATS.tolist()}, machine=msgspec.structs.replace(after.machine, cpu="Other")
    )
    assert compare_results(before.path, after.path, tmp_path).failed


def test_duplicate_arms_are_matched_by_steps(base, new, run_compare):
    new.add_finished_cell("A", SCORES / 10, steps=100)
    new.add_finished_cell("A", SCORES)
    assert not run_compare().failed


def test_old_multiroom_results_are_not_compared_with_new(make_builder, tmp_path):
    old, new, name = make_builder("old"), make_builder("new"), "MiniGrid-MultiRoom-N6-v0"
    for env in (name, "MiniGrid-DoorKey-5x5-v0"):
        old.add_finished_cell("A", SCORES, env)
        new.add_finished_cell("A", SCORES, env, protocol={"solvable_levels": True})
    for path in old.path.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    checks = compare_results(old.path, new.path, tmp_path).checks
    assert {check.task for check in checks if check.status == "passed"} == {"MiniGrid-DoorKey-5x5-v0"}
    merged = load(old.path, new.path)
    assert len(merged.by_task) == 3 and "cannot be solved" in merged.cell_results[0].cell.notes[0]
