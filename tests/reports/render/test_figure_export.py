import itertools
import re

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from curiobench.reports.render import figure_export, formulas
from curiobench.reports.render.figure_export import FigureRenderer
from curiobench.reports.render.panels import Chart, Heatmap, Panel, Row, Series
from curiobench.reports.render.publication_options import PublicationOptions, parse_figure_width
from curiobench.reports.render.styles import ArmStyles
from curiobench.reports.render.text_layout import TextLayout

NAMES = ["=1+1", "_hidden $\\frac{$", "<img src=x> | *a* [b](c) `d` &lt;", "../../up 100% #1"]
LONG_LABEL = "Hybrid with a long name (learning_rate=0.0003, bonus_weight=0.01, beta=0.2)"
TITLE = "MiniGrid-KeyCorridorS3R3-v0 (backend=envpool, noisy_tv=16)\nstacks of 8; 2 at once"


def make_series(labels):
    return [Series(label, np.array([0, 2.5e6]), np.array([-0.00125, 0.002])) for label in labels]


def make_panel(kind, labels):
    if kind == "rows":
        rows = [Row(label, (-12500, -25000, 12500)) for label in labels]
        return Panel(TITLE, "steps saved to first success", rows=rows)
    if kind == "heatmap":
        ticks = {float(i): f"{0.0003 * 3**i:g}" for i in range(7)}
        heatmap = Heatmap(np.arange(49.0).reshape(7, 7), [["12.5k"] * 7] * 7, (0, 48))
        return Panel(TITLE, "learning_rate", "bonus_weight", heatmap=heatmap, xticks=ticks, yticks=ticks)
    return Panel(TITLE, "steps", "evaluation return", make_series(labels))


@pytest.fixture
def render_and_check(monkeypatch):
    """A function that renders panels, asserts that no text is clipped or overlaps, and returns the legend's labels."""

    def render_panels(panels, options, arm_styles=None):
        legend_labels = []

        def check_text_bounds(figure, file_type, **_):
            FigureCanvasAgg(figure).draw()
            texts = [item for item in figure.findobj(Text) if item.get_visible() and item.get_text()]
            boxes = {item: item.get_window_extent() for item in texts}
            is_inside = figure.bbox.contains
            assert [t for t, box in boxes.items() if not (is_inside(*box.min) and is_inside(*box.max))] == []
            assert [(a, b) for a, b in itertools.combinations(texts, 2) if boxes[a].overlaps(boxes[b])] == []
            legend_labels[:] = [item.get_text() for legend in figure.legends for item in legend.get_texts()]

        monkeypatch.setattr(figure_export, "_encode_figure", check_text_bounds)
        FigureRenderer(arm_styles or ArmStyles(), options).render_charts(Chart("chart", "", panels))
        return legend_labels

    return render_panels


@pytest.mark.parametrize("kind", ["series", "rows", "heatmap"])
@pytest.mark.parametrize(("width", "panel_count"), [(2.5, 1), (3.25, 2), (6.75, 1), (6.75, 5)])
def test_no_text_is_clipped_or_overlaps(render_and_check, kind, width, panel_count):
    legend = render_and_check(
        [make_panel(kind, [*NAMES, LONG_LABEL])] * panel_count, PublicationOptions(width)
    )
    assert kind != "series" or [name.replace("\n", " ") for name in legend[:4]] == NAMES


@pytest.mark.parametrize(
    ("width", "expected_points"), [("column", 234), ("page", 486), ("5.5in", 396), (4, 288)]
)
def test_pdf_has_requested_width_and_truetype_fonts(width, expected_points):
    renderer = FigureRenderer(ArmStyles(), PublicationOptions(parse_figure_width(width), math=True))
    (picture,) = renderer.render_charts(Chart("chart", "", [make_panel("series", [r"$\lambda_1$"])]))
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", picture.pdf)[1]) == expected_points
    assert b"/Type3" not in picture.pdf and b"DejaVuSans-Oblique" in picture.pdf


def test_formulas_are_parsed_only_with_math(render_and_check):
    labels = [r"GAE $\lambda=0.9$", "$5 to $10", r"$\nosuch$ and $\beta^2$", NAMES[1]]
    assert render_and_check([make_panel("series", labels)], PublicationOptions()) == labels
    assert render_and_check([make_panel("series", labels)], PublicationOptions(math=True)) == [
        r"GAE $\lambda=0.9$",
        r"\$5 to \$10",
        r"\$\nosuch\$ and $\beta^2$",
        r"_hidden \$\frac{\$",
    ]


def test_dollar_signs_are_literal_by_default():
    (picture,) = FigureRenderer(ArmStyles(), PublicationOptions()).render_charts(
        Chart("chart", "", [make_panel("series", [r"$\lambda$"])])
    )
    assert b"DejaVuSans" in picture.pdf and b"Oblique" not in picture.pdf


@pytest.mark.parametrize(
    "label", [r"$\input{x}$", "$^^5cinput$", "$a%$", "$a_b_c$", "$a}$", r"$\text{\x}$", "$$"]
)
def test_unsafe_or_invalid_latex_is_not_a_formula(label):
    assert formulas.split_tokens(label, math=True) == list(label)


def test_fit_label_never_splits_a_formula():
    formula = r"$\lambda = 0.95 - \beta$"
    for max_width in np.linspace(0.1, 2, 20):
        for line in (
            TextLayout(math=True).fit_label(f"Mine with {formula} and more", max_width, 2).split("\n")
        ):
            assert formula in line or not {"$", "\\"} & set(line)


def test_single_image_panel_is_not_stretched():
    panel = Panel("Grid", "x", "y", image=np.ones((4, 4)), extent=(0, 4, 0, 4))
    (picture,) = FigureRenderer(ArmStyles(), PublicationOptions(parse_figure_width("page"))).render_charts(
        Chart("map", "", [panel])
    )
    (axes,) = picture.figure.axes
    assert axes.bbox.width == pytest.approx(axes.bbox.height, rel=0.2)


def test_fit_label_wraps_at_camel_case_boundary():
    max_width = TextLayout().measure_width("InvertedDoublePen")
    assert TextLayout().fit_label("InvertedDoublePendulum-v4", max_width, 2) == "InvertedDouble\nPendulum-v4"


def test_sixteen_arms_have_distinct_colours_and_markers():
    arm_styles = [ArmStyles((str(i), [str(i)]) for i in range(16))[str(i)] for i in range(16)]
    assert len({arm_style.colour for arm_style in arm_styles}) == 16
    assert len({(arm_style.marker, arm_style.hollow) for arm_style in arm_styles}) == 16
    assert len({(arm_style.marker, arm_style.dashes) for arm_style in arm_styles}) == 16


def test_arm_colour_is_stable_and_cells_get_shades():
    arm_styles = ArmStyles(
        [("A", ["A"]), ("B", ["B (x=1)", "B (x=2)"]), ("C", ["C"]), ("A", ["A [mixes torch]"])]
    )
    assert arm_styles["A [mixes torch]"] == arm_styles["A"]
    assert sum(arm_styles["B (x=1)"].colour) < sum(arm_styles["B"].colour) < sum(arm_styles["B (x=2)"].colour)
    assert len({arm_styles[label].marker for label in ("A", "B (x=1)", "B (x=2)", "C")}) == 4


def test_large_sweep_has_one_legend_entry(render_and_check):
    cells = [f"B (x={i})" for i in range(6)]
    arm_styles = ArmStyles([("A", ["A"]), ("B", cells)])
    assert render_and_check([make_panel("series", ["A", *cells])], PublicationOptions(), arm_styles) == [
        "A",
        "B (6 settings)",
    ]
    assert render_and_check([make_panel("series", cells[:5])], PublicationOptions(), arm_styles) == cells[:5]


def test_large_chart_is_split_and_caption_states_truncation():
    arm_styles = ArmStyles()
    labels = [f"arm {i}" for i in range(35)]
    chart = Chart("chart", "Returns.", [Panel("Task", "x", "y", make_series(labels))], max_panels=2)
    pictures = FigureRenderer(arm_styles, PublicationOptions()).render_charts(chart)
    assert [picture.name for picture in pictures] == ["chart", "chart-2"]
    assert "Only 2 panels" in pictures[0].caption
    assert len({arm_styles[label][:2] for label in labels}) == 35
