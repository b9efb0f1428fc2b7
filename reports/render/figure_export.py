"""Renders `Chart` descriptions to PNG and PDF."""

import contextlib
import dataclasses
import io
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib.style
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.text import Text

from curiobench.reports.render.document import Picture
from curiobench.reports.render.layout import Layout
from curiobench.reports.render.panels import Chart, Panel
from curiobench.reports.render.publication_options import PublicationOptions
from curiobench.reports.render.styles import COLOUR_COUNT, ArmStyles
from curiobench.reports.render.text_layout import FONT_FAMILY, FONT_SIZE, TextLayout

MAX_PANELS = 12  # in one figure
MAX_ROWS = 24  # in one panel

_DPI = 160
_THEME: dict[str, Any] = {
    **sns.axes_style("whitegrid"),
    "font.sans-serif": [FONT_FAMILY],
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titley": 1,  # otherwise Matplotlib measures the ticks to position a title
    "grid.color": "0.92",
    "grid.linewidth": 0.5,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 3,
    "ytick.major.pad": 3,
    "pdf.fonttype": 42,  # TrueType: conferences reject the default, Type 3
}


class ThemedFigure(Figure):
    """A figure that applies the theme whenever it is saved or displayed, since fonts and ticks are resolved then."""

    def __init__(self, math: bool) -> None:
        super().__init__()
        self.math = math

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with _use_theme(self.math):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        return _encode_figure(self, "png", dpi=_DPI)


class FigureRenderer:
    """Renders charts, with the same style for an arm in all of them."""

    def __init__(self, arm_styles: ArmStyles, options: PublicationOptions) -> None:
        self._layout = Layout(options.width, arm_styles, TextLayout(options.math))

    def render_charts(self, *charts: Chart) -> list[Picture]:
        """Render each chart to pictures: none if it has no data, several if its panels do not fit in one."""
        pictures = []
        with _use_theme(self._layout.text_layout.math):
            for chart in charts:
                chart_panels = list(itertools.islice(_split_large_panels(chart.panels), chart.max_panels + 1))
                for page_number, panels in enumerate(_group_into_pages(chart_panels[: chart.max_panels]), 1):
                    caption = (
                        chart.caption if page_number == 1 else f"{chart.caption.split('. ')[0]} (continued)."
                    )
                    if len(chart_panels) > chart.max_panels:
                        caption += f" Only {chart.max_panels} panels are drawn: filter by arm or task to see the rest."
                    figure = ThemedFigure(self._layout.text_layout.math)
                    self._layout.draw(figure, panels)
                    _disable_ligatures(figure)
                    png = _encode_figure(figure, "png", dpi=_DPI)
                    pdf = _encode_figure(figure, "pdf", metadata={"CreationDate": None})
                    name = chart.name if page_number == 1 else f"{chart.name}-{page_number}"
                    pictures.append(Picture(name, caption, png, pdf, self._layout.width, figure))
        return pictures


@contextlib.contextmanager
def _use_theme(math: bool) -> Iterator[None]:
    """Apply `_THEME` within the context. `math` enables Matplotlib's parsing of formulas."""
    with matplotlib.style.context(["default", _THEME | {"text.parse_math": math}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables show such names in full
        yield


def _split_large_panels(panels: Iterable[Panel]) -> Iterator[Panel]:
    """Yield `panels`, splitting those with too many arms into equal parts and dropping empty ones."""
    for panel in panels:
        if panel.image is not None or panel.heatmap:
            yield panel
        arm_count = max(len(panel.series), len(panel.rows))
        part_count = math.ceil(arm_count / (MAX_ROWS if panel.rows else COLOUR_COUNT))
        for index in range(part_count):
            part = slice(index * arm_count // part_count, (index + 1) * arm_count // part_count)
            group = f"{panel.group}\n{index or ''}"  # each part beside the same part of other tasks
            yield dataclasses.replace(panel, series=panel.series[part], rows=panel.rows[part], group=group)


def _group_into_pages(panels: Iterable[Panel]) -> list[list[Panel]]:
    """Partition `panels` into one list per figure, each of one group and within the panel and colour limits."""
    groups: dict[tuple[str, bool], list[list[Panel]]] = {}
    for panel in panels:
        pages = groups.setdefault((panel.group, bool(panel.rows)), [[]])
        page = [*pages[-1], panel]
        if len(page) <= MAX_PANELS and len({label for p in page for label in p.labels}) <= COLOUR_COUNT:
            pages[-1] = page
        else:
            pages.append([panel])
    return [page for pages in groups.values() for page in pages]


def _disable_ligatures(figure: Figure) -> None:
    """Disable ligatures in all text of `figure`.

    From Matplotlib 3.11, the "fi" of "final" embeds the font a second time, which is a third of a PDF's cost.
    """
    if hasattr(Text, "set_fontfeatures"):
        for label in figure.findobj(Text):
            label.set_fontfeatures(["-liga"])


def _encode_figure(figure: Figure, file_type: str, **options: Any) -> bytes:
    """Return `figure` as the bytes of a `file_type` file. `options` are passed to `savefig`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_type, **options)
    return buffer.getvalue()
