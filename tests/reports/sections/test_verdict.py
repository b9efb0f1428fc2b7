import msgspec
import numpy as np
import pytest

from curiobench.bench.cli.commands import main
from curiobench.reports.data.records import Run, Span, Timings
from curiobench.reports.data.results import load
from curiobench.reports.sections import effects, pairwise_outcomes, verdict
from curiobench.reports.sections.contrasts import compute_all_contrasts

NOISE = np.arange(8.0)
HYBRID = {"reward": "hybrid", "bonus": "icm"}


def build_verdict_section(builder):
    """Return the verdict sentences, the rows of the first table, and the panels of the overview chart."""
    results = load(builder.path)
    comparisons = pairwise_outcomes.list_primary_outcomes(results, compute_all_contrasts(results))
    rows = [
        row
        for grid in verdict.build_verdict_tables("verdict", comparisons)[:1]
        for row in grid.rows.values.tolist()
    ]
    return (
        verdict.describe_verdicts(results, comparisons),
        rows,
        list(effects.plot_overview("effects", comparisons).panels),
    )


def add_six_arms(builder, focus=None):
    for arm, shift in (("Plain", 30), ("A", 50), ("B", 70), ("C", 60), ("Same", 31), ("Bad", 10)):
        builder.add_finished_cell(
            arm, NOISE + shift, focus=arm == focus, **({} if arm == "Plain" else HYBRID)
        )


def test_each_arm_is_compared_with_baseline(builder):
    add_six_arms(builder)
    sentences, rows, (panel,) = build_verdict_section(builder)
    assert sentences == ["On Task-v0, 3 of 5 arms, led by B, beat Plain; Bad lost to Plain."]
    assert rows == [
        ["A", "Plain", "better return +20", "1.0x"],
        ["B", "Plain", "better return +40", "1.0x"],
        ["C", "Plain", "better return +30", "1.0x"],
        ["Same", "Plain", "unclear", "1.0x"],
        ["Bad", "Plain", "worse return -20", "1.0x"],
    ]
    plotted = [(row.name, row.estimate[0], row.hollow) for row in panel.rows]
    assert plotted[2:] == [("C", 30, False), ("Same", 1, True), ("Bad", -20, False)]


def test_best_arm_is_not_named_when_intervals_overlap(builder):
    for arm, shift in (("Plain", 0), ("A", 20), ("B", 40), ("C", 41)):
        builder.add_finished_cell(arm, NOISE + shift)
    assert build_verdict_section(builder)[0] == ["On Task-v0, all 3 arms beat Plain."]


def test_focus_comparisons_are_primary(builder):
    add_six_arms(builder, focus="C")
    sentences, rows, (panel,) = build_verdict_section(builder)
    assert sentences == ["On Task-v0, C beat 4 of 5 arms, and lost to B."]
    assert rows[2] == ["C", "B", "worse return -10", "1.0x"]
    assert (panel.rows[2].name, panel.rows[2].label) == ("vs B", "B")


def test_contrast_is_swapped_when_focus_is_baseline(builder):
    add_six_arms(builder, focus="Plain")
    results = load(builder.path)
    comparison = pairwise_outcomes.list_secondary_outcomes(results, compute_all_contrasts(results))[0]
    assert (comparison.cell_result.label, comparison.baseline.label, comparison.outcome) == (
        "A",
        "Plain",
        "better",
    )
    assert (
        comparison.significant_contrasts[0].gain.low
        < comparison.significant_contrasts[0].gain.value
        == 20
        < comparison.significant_contrasts[0].gain.high
    )


def test_bonus_arm_baseline_has_same_algorithm(builder):
    builder.add_finished_cell("DQN", NOISE, algo="dqn")
    builder.add_finished_cell("A2C", NOISE + 60)
    builder.add_finished_cell("Curious", NOISE + 30, **HYBRID)
    sentences, _, (panel,) = build_verdict_section(builder)
    assert sentences == ["On Task-v0, A2C beat DQN; Curious lost to A2C."]
    assert [row.name for row in panel.rows] == ["A2C vs DQN", "Curious vs A2C"]


def test_arm_count_omits_baseline_name_when_baselines_differ(builder):
    for index, algo in enumerate(("random", "dqn", "ppo", "a2c")):
        builder.add_finished_cell(algo, NOISE + 20 * index, algo=algo)
    builder.add_finished_cell("Curious", NOISE + 60, **HYBRID)
    assert build_verdict_section(builder)[0] == ["On Task-v0, 3 of 4 arms beat their baselines."]


def test_report_without_comparisons_starts_with_learning_curves(builder):
    builder.add_finished_cell("Alone", NOISE)
    assert main(["report", str(builder.path)]) == 0
    first_section, other_sections = (builder.path / "report/report.md").read_text().split("<details", 1)
    assert "learning-curves.png" in first_section and "learning-curves.png" not in other_sections


def test_mixed_outcome_and_unequal_budgets_are_marked(builder):
    builder.add_finished_cell("Plain", NOISE + 20)
    builder.add_finished_cell("Curious", NOISE, first_success_steps=[200] * 8, steps=2000, **HYBRID)
    sentences, rows, _ = build_verdict_section(builder)
    assert sentences == ["On Task-v0, Curious had mixed results against Plain (unequal budgets)."]
    assert rows[0][2] == "mixed* return -20, success 800 sooner"


def test_overview_keeps_only_significant_measures_above_panel_limit(builder):
    plotted = []
    for env in ("A-v0", "B-v0", "C-v0"):
        builder.add_finished_cell("Plain", NOISE, env)
        builder.add_finished_cell("Curious", NOISE, env, first_success_steps=[200] * 8, **HYBRID)
        plotted.append(
            [(panel.xlabel, panel.rows[0].estimate[0]) for panel in build_verdict_section(builder)[2]]
        )
    assert plotted[0] == [("gain in final return", 0), ("steps saved to first success", 800)]
    assert plotted[2] == [("steps saved to first success", 800)] * 3


def test_focus_without_significant_difference_is_reported(builder):
    for arm in "ABCD":
        builder.add_finished_cell(arm, NOISE, focus=arm == "D")
    assert build_verdict_section(builder)[0] == ["On Task-v0, D did not clearly differ from any other arm."]


def test_swept_focus_cells_are_compared_with_other_arms(builder):
    builder.add_finished_cell("A", NOISE)
    builder.add_finished_cell("B", NOISE + 40)
    for beta in (20, 60):
        builder.add_finished_cell("Mine", NOISE + beta, swept={"beta": beta}, focus=True)
    assert build_verdict_section(builder)[0] == [
        "On Task-v0, Mine was better in 3 and worse in 1 of its 4 comparisons."
    ]


def test_verdicts_for_tasks_with_insufficient_data(builder):
    for env, seeds in (("Few-v0", 4), ("Even-v0", 8), ("Waiting-v0", 8), ("Alone-v0", 2)):
        builder.add_finished_cell("Plain", NOISE[:seeds], env)
    builder.add_finished_cell("B", NOISE[:4] + 50, "Few-v0")
    builder.add_finished_cell("B", NOISE, "Even-v0")
    builder.add_cell("B", "Waiting-v0", [0])
    sentences, rows, _ = build_verdict_section(builder)
    assert sentences == [
        "On Few-v0, there are too few seeds to tell.",
        "On Even-v0, B did not clearly differ from Plain.",
        "On Waiting-v0, there is nothing to compare yet.",
        "On Alone-v0, Plain ended at a return of 0.5 (2 seeds, 0 solved).",
    ]
    assert rows == [["B", "Plain", "too few seeds", "unclear", "no result", "1.0x"]]


@pytest.mark.parametrize("second_start", [100, 200])
def test_time_ratio_is_independent_of_stack_overlap(builder, second_start):
    builder.add_finished_cell("Plain", NOISE[:4])
    other = msgspec.structs.replace(builder.machine, cpu="Other")
    for arm, fields in (("Slow", {}), ("Crowded", {"concurrent_jobs": 8}), ("Elsewhere", {"machine": other})):
        cell = builder.add_cell(arm, seeds=range(8))
        for first, start in ((0, 100), (4, second_start)):
            runs = [Run(seed=first + i, status="finished", steps=1000, final_return=1) for i in range(4)]
            timings = Timings(total=9, spans=[Span(start, start + 5, 4000)])
            builder.write_stack(cell, runs, [], str(first), timings=timings, **fields)
    assert [row[-1] for row in build_verdict_section(builder)[1]] == ["2.5x", "~2.5x", "n/a"]


def test_html_and_terminal_show_same_verdict(builder, capsys):
    add_six_arms(builder, focus="C")
    assert main(["report", str(builder.path), "--figure-width", "column", "--math"]) == 0
    stdout = capsys.readouterr().out
    sentence = "On Task-v0, C beat 4 of 5 arms, and lost to B."
    assert stdout.endswith(f"\n{sentence}\n")
    assert ["C", "B", "worse", "1.0x"] in map(str.split, stdout.partition("Report:")[2].splitlines())
    first_section, other_sections = (builder.path / "report/index.html").read_text().split("<details", 1)
    assert (
        sentence in first_section
        and '<td class="worse"><span>worse</span> <small>return -10</small></td>' in first_section
    )
    assert first_section.count("<li>") == first_section.count("<table") == first_section.count("<img") == 1
    assert 'id="table-verdict-baseline"' in other_sections and "95% interval" in other_sections
    assert "| C | B | **worse** return -10 | 1.0x |" in (builder.path / "report/report.md").read_text()
