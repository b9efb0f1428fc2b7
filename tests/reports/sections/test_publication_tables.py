import numpy as np
import pytest

from curiobench.reports.data.results import load
from curiobench.reports.render import document, text
from curiobench.reports.sections import publication_tables

NOISE = np.arange(8.0)


def build_tables(builder):
    return {grid.name: grid for grid in publication_tables.build_section(load(builder.path))}


def list_bold_arms(grid):
    return [row[0].text for row in grid.entries if row[1].style_class == "best"]


def test_best_arm_and_ties_are_bold(builder):
    for arm, shift in (("Low", -20), ("Near", 48), ("Best", 50)):
        builder.add_finished_cell(arm, NOISE + shift)
    builder.add_finished_cell("Low", NOISE / 100, "Other-v0")
    grid = build_tables(builder)["paper-final-return"]
    assert grid.rows.values.tolist() == [
        ["Low", "-16.50 ± 0.87", "0.0350 ± 0.0087"],
        ["Near", "51.50 ± 0.87", ""],
        ["Best", "53.50 ± 0.87", ""],
    ]
    assert list_bold_arms(grid) == ["Near", "Best"]
    assert "could not be tested on Other-v0" in grid.caption
    source = document.render_template("grid.tex", block=grid, math=False)
    assert r"\begin{tabular}{lr@{\,}lr@{\,}l}" in source
    assert r"Low & $-$16.50 & {\scriptsize $\pm$ 0.87}" in source
    assert r"Best & {\fontseries{b}\selectfont 53.50} & {\scriptsize $\pm$ 0.87}" in source
    assert "Low,-16.50 ± 0.87," in text.format_csv(grid.rows)


def test_steps_are_capped_at_smallest_budget_and_fewest_is_bold(builder):
    builder.add_finished_cell("Never", NOISE)
    builder.add_finished_cell("Late", NOISE, steps=4000, first_success_steps=[3000] * 8)
    builder.add_finished_cell("Soon", NOISE, steps=4000, first_success_steps=[200] * 8)
    grid = build_tables(builder)["paper-steps-to-first-success"]
    assert [row[1].text for row in grid.entries] == ["1.00", "1.00", "0.20"]
    assert list_bold_arms(grid) == ["Soon"]
    assert "unequal budgets on Task-v0" in grid.caption


def test_cap_ignores_random_agent_and_fully_capped_columns_are_omitted(builder):
    builder.add_finished_cell("Chance", NOISE, algo="random")
    builder.add_finished_cell("Late", NOISE, steps=8000, first_success_steps=[5000] * 8)
    builder.add_finished_cell("Soon", NOISE, steps=4000, first_success_steps=[2000] * 8)
    builder.add_finished_cell("Late", NOISE, "Hard-v0", steps=8000, first_success_steps=[5000] * 8)
    builder.add_finished_cell("Soon", NOISE, "Hard-v0", steps=4000)
    builder.add_finished_cell("Soon", NOISE, "Easy-v0", first_success_steps=[500] * 8)
    grid = build_tables(builder)["paper-steps-to-first-success"]
    assert grid.rows.values.tolist() == [
        ["Late", "4.000 ± 0.000", ""],
        ["Soon", "2.000 ± 0.000", "0.500 ± 0.000"],
    ]
    assert "the smallest budget: 4k on Task-v0; 1k on Easy-v0." in grid.caption


@pytest.mark.parametrize(("seeds", "arms", "expected"), [(4, 2, []), (5, 4, ["3"]), (5, 5, [])])
def test_underpowered_column_has_no_bold_entry(builder, seeds, arms, expected):
    for arm in range(arms):
        builder.add_finished_cell(str(arm), 10 * arm + NOISE[:seeds])
    grid = build_tables(builder)["paper-final-return"]
    assert list_bold_arms(grid) == expected
    assert ("Bold" in grid.caption) == bool(expected)


def test_columns_of_similar_scale_share_decimals():
    assert [formatter(5) for formatter in text.make_column_formatters([[105], [94.5]])] == ["5.0", "5.0"]
    assert [
        formatter(-0.0004) for formatter in text.make_column_formatters([[12_000], [-200], [0.95], [99.96]])
    ] == [
        "0",
        "0.0",
        "0.000",
        "0.0",
    ]


def test_time_is_seconds_per_million_steps(builder):
    builder.add_finished_cell("A", NOISE)
    builder.add_finished_cell("B", NOISE[:4])
    assert build_tables(builder)["paper-time"].rows.values.tolist() == [["A", "250"], ["B", "500 *"]]
