import itertools

import numpy as np

from curiobench.reports.data.results import load
from curiobench.reports.sections import sweeps


def build_panels(builder):
    return [list(chart.panels) for chart in sweeps.plot_sweeps(load(builder.path))]


def test_two_settings_make_a_heat_map(builder):
    for beta, rate in itertools.product((2, 1), (30, 10, 20)):
        builder.add_finished_cell("Mine", [rate + beta], swept={"beta": beta, "rate": rate})
    setting_panels, (panel,) = build_panels(builder)
    assert setting_panels == []
    assert (panel.xlabel, list(panel.xticks.values())) == ("rate", ["10", "20", "30"])
    assert (panel.ylabel, list(panel.yticks.values())) == ("beta", ["1", "2"])
    np.testing.assert_equal(panel.heatmap.values, [[11, 12], [21, 22], [31, 32]])


def test_third_setting_makes_heat_maps_with_shared_scale(builder):
    for a, b, c in itertools.product((1, 2), repeat=3):
        builder.add_finished_cell(
            "Mine", [a + b + 10 * c], swept={"a": a, "b": b, "c": c}, first_success_steps=[100 * c]
        )
    _, heatmap_panels = build_panels(builder)
    assert [panel.title.split("\n")[1] for panel in heatmap_panels[:2]] == ["Mine (c=1)", "Mine (c=2)"]
    assert [panel.heatmap.colour_limits for panel in heatmap_panels] == [(12, 24)] * 2 + [(200, 100)] * 2


def test_one_setting_makes_a_line_and_a_search_a_scatter(builder):
    for value in (3, 1, 2):
        builder.add_finished_cell("Swept", [value], swept={"a": value})
        builder.add_finished_cell("Searched", [value], swept={"b": value, "c": -value}, role="tuning")
    setting_panels, heatmap_panels = build_panels(builder)
    assert heatmap_panels == []
    assert [
        (panel.xlabel, panel.plot_type, panel.labels, panel.series[0].y.tolist()) for panel in setting_panels
    ] == [
        ("a", "points", ["Swept"], [1, 2, 3]),
        ("b", "scatter", ["Searched"], [1, 2, 3]),
        ("c", "scatter", ["Searched"], [3, 2, 1]),
    ]
