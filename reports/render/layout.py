"""Positions panels, their labels and the legend in a figure of a given width.

Matplotlib's constrained layout is not used because it measures all text again for each saved file, which makes
a six-panel figure about 40% slower than these precomputed sizes in inches, and it does not wrap long labels.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D

from curiobench.reports.data.grouping import group_by
from curiobench.reports.render import axes_plotting
from curiobench.reports.render.panels import Panel
from curiobench.reports.render.styles import ArmStyles
from curiobench.reports.render.text_layout import FONT_SIZE, LINE_HEIGHT, TextLayout

_MIN_PANEL_WIDTH, _MIN_ROW_PANEL_WIDTH = 2.2, 1.0  # including margins
_LEFT_MARGIN = axes_plotting.Y_TICK_LABEL_WIDTH + LINE_HEIGHT + 0.08  # for the y axis's labels
_RIGHT_MARGIN = 0.16
_GAP = 0.06
_MAX_LEGEND_CELLS = 5  # of one arm
_LEGEND_HANDLE_WIDTH = 0.5  # including its padding


def _compute_text_height(label: str) -> float:
    """Return the height of `label` in inches."""
    return LINE_HEIGHT * (label.count("\n") + 1)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Lays out figures. Either all panels of a figure have `rows`, whose names share a left gutter, or none has."""

    width: float
    arm_styles: ArmStyles
    text_layout: TextLayout

    def draw(self, figure: Figure, panels: Sequence[Panel]) -> None:
        """Draw the legend and a grid of `panels` in `figure`, and set its height to fit them."""
        figure.set_size_inches(self.width, 1)
        row_names = [row.name for panel in panels for row in panel.rows]
        name_width = max(map(self.text_layout.measure_width, row_names), default=0)
        max_name_width = max(0.18 * self.width + 0.7, self.width - 2 * len(panels))
        gutter_width = min(name_width, max_name_width) + _GAP if name_width else 0
        min_panel_width = _MIN_ROW_PANEL_WIDTH if gutter_width else _MIN_PANEL_WIDTH
        max_columns = max(1, int((self.width - gutter_width) / min_panel_width))
        row_count = math.ceil(len(panels) / max_columns)
        column_count = math.ceil(len(panels) / row_count)  # balanced: four panels are 2 x 2
        has_images = panels[0].image is not None  # images are not stretched to fill a row
        column_width = (self.width - gutter_width) / (max_columns if has_images else column_count)
        # Inches from the top left corner, since the figure's height is known only at the end.
        top_left_transform = Affine2D()
        y_offset = self._draw_legend(figure, panels)
        for start in range(0, len(panels), column_count):
            row_panels = panels[start : start + column_count]
            y_offset = self._draw_panel_row(
                figure, row_panels, top_left_transform, gutter_width, column_width, y_offset
            )
        top_left_transform.scale(1, -1).translate(0, y_offset)
        figure.set_figheight(y_offset)
        for axes in figure.axes:
            left, bottom, width, height = axes.get_position().bounds
            axes.set_position((left, 1 + bottom / y_offset, width, height / y_offset))

    def _draw_panel_row(
        self,
        figure: Figure,
        panels: Sequence[Panel],
        top_left_transform: Affine2D,
        gutter_width: float,
        column_width: float,
        y_offset: float,
    ) -> float:
        """Draw `panels` side by side, `y_offset` inches below the top, and return the next row's offset."""
        fit_label = self.text_layout.fit_label
        left_margin = _GAP if gutter_width else _LEFT_MARGIN
        axes_width = column_width - left_margin - _RIGHT_MARGIN

        def draw_text(x: float, y: float, label: str, ha: str, va: str, rotation: float = 0) -> None:
            transform = top_left_transform + figure.dpi_scale_trans
            figure.text(x, y, label, ha=ha, va=va, rotation=rotation, transform=transform)

        row_labels = {
            row.name: fit_label(row.name, gutter_width - _GAP, 3) for panel in panels for row in panel.rows
        }
        row_indices = {name: index for index, name in enumerate(row_labels)}
        row_height = max(map(_compute_text_height, row_labels.values()), default=0) + 0.02
        axes_height = row_height * len(row_labels) if row_labels else min(0.55 * axes_width + 0.45, 2.3)
        title_width = axes_width + _RIGHT_MARGIN - _GAP
        titles = [
            "\n".join(fit_label(line, title_width, 3) for line in panel.title.split("\n")[:3])
            for panel in panels
        ]
        xlabels = [fit_label(panel.xlabel, axes_width + _GAP, 2) for panel in panels]
        top = y_offset + _GAP + max(map(_compute_text_height, titles)) + _GAP
        for name, index in row_indices.items():
            y = top + row_height * (index + 0.5)
            draw_text(gutter_width - _GAP / 3, y, row_labels[name], "right", "center_baseline")
        for column, (panel, title, xlabel) in enumerate(zip(panels, titles, xlabels, strict=True)):
            x = gutter_width + column * column_width + left_margin
            axes = figure.add_axes((x / self.width, -top - axes_height, axes_width / self.width, axes_height))
            draw_text(x, top - _GAP, title, "left", "bottom")
            draw_text(x + axes_width / 2, top + axes_height + LINE_HEIGHT + _GAP, xlabel, "center", "top")
            axes_plotting.draw_panel(axes, panel, row_indices, self.arm_styles, self.text_layout)
            tick_labels = [tick.get_text() for tick in axes.get_yticklabels()]
            tick_width = max(map(self.text_layout.measure_width, tick_labels), default=0)
            ylabel_offset = min(tick_width + LINE_HEIGHT + 0.08, _LEFT_MARGIN - 0.02)
            ylabel = fit_label(panel.ylabel, axes_height + 0.2)
            draw_text(x - ylabel_offset, top + axes_height / 2, ylabel, "left", "center", 90)
        return top + axes_height + LINE_HEIGHT + max(map(_compute_text_height, xlabels)) + 2 * _GAP

    def _build_legend_entries(self, labels: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Map each legend label to its line's keyword arguments.

        An arm with over `_MAX_LEGEND_CELLS` cells gets one entry, or their labels would fill half the figure.
        """
        labels_by_arm = group_by(labels, self.arm_styles.get_arm)
        entries: dict[str, dict[str, Any]] = {}
        for arm, cell_labels in labels_by_arm.items():
            if len(cell_labels) > _MAX_LEGEND_CELLS:
                entries[f"{arm} ({len(cell_labels)} settings)"] = {"color": self.arm_styles[arm].colour}
            else:
                entries |= {label: self.arm_styles[label].line_kwargs for label in cell_labels}
        return entries

    def _draw_legend(self, figure: Figure, panels: Sequence[Panel]) -> float:
        """Draw the legend of `panels` at the top of `figure`, and return its height in inches."""
        entries = self._build_legend_entries(
            dict.fromkeys(label for panel in panels for label in panel.labels)
        )
        if not entries:
            return 0
        labels = list(entries)
        # Long labels are wrapped to keep two columns, if each column is then wide enough for a few words.
        max_label_width = self.width / (2 if self.width > 5 else 1) - _LEGEND_HANDLE_WIDTH - _GAP
        label_width = min(max_label_width, max(map(self.text_layout.measure_width, labels)))
        max_columns = max(1, int((self.width - _GAP) / (label_width + _LEGEND_HANDLE_WIDTH)))
        row_count = math.ceil(len(labels) / max_columns)
        wrapped_labels = [self.text_layout.fit_label(label, max_label_width, 2) for label in labels]
        legend = figure.legend(
            [Line2D([], [], lw=1, **line_kwargs) for line_kwargs in entries.values()],
            ["-"] * len(labels),
            loc="upper center",
            ncols=math.ceil(len(labels) / row_count),
            frameon=False,
            borderaxespad=0.2,
            labelspacing=0.3,
            handlelength=3.2,
            handletextpad=0.5,
            columnspacing=1.2,
        )
        # Set afterwards, because older Matplotlib releases drop entries whose label starts with an underscore.
        for entry, label in zip(legend.get_texts(), wrapped_labels, strict=True):
            entry.set_text(label)
        text_height = sum(sorted(map(_compute_text_height, wrapped_labels))[-row_count:])
        return text_height + row_count * 0.2 * FONT_SIZE / 72 + _GAP
