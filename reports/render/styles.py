"""The colour, dashes and marker of each arm."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.colors import to_rgb

# Okabe and Ito's colours, then mostly Paul Tol's muted ones. The first are the most distinct.
_COLOURS = (
    *("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#1A1A1A", "#882255"),
    *("#999933", "#332288", "#8C8C8C", "#8C510A", "#EE3377", "#117733", "#9955DD", "#44CCBB"),
)
# In greyscale, a filled or hollow marker identifies an arm. Two arms with the same shape also differ in dashes.
_MARKERS = "os^Dv*PX"
_MARKER_SIZES = {"*": 5.5, "P": 4.6, "X": 4.6, "s": 3.3, "D": 3.1}  # so that all shapes appear equally large
_DASHES = ("-", "--", "-.", ":")
COLOUR_COUNT = len(_COLOURS)


class ArmStyle(NamedTuple):
    colour: tuple[float, ...]
    dashes: str
    marker: str
    hollow: bool

    @property
    def line_kwargs(self) -> dict[str, Any]:
        """The keyword arguments of a Matplotlib line in this style."""
        return {
            "color": self.colour,
            "ls": self.dashes,
            "marker": self.marker,
            "ms": _MARKER_SIZES.get(self.marker, 3.8),
            "mfc": "white" if self.hollow else self.colour,
            "mew": 0.7 if self.hollow else 0.2,
        }


class ArmStyles:
    """Maps labels to styles. An arm has one colour in all figures, and its cells in a sweep get shades of it."""

    def __init__(self, arms: Iterable[tuple[str, Sequence[str]]] = ()) -> None:
        """Assign styles in the order of `arms`, which has an (arm, cell labels) pair for each arm on each task."""
        self._colour_indices: dict[str, int] = {}
        self._marker_indices: dict[tuple[str, int], int] = {}
        self._cells_by_label: dict[str, tuple[str, int, int]] = {}  # arm, cell index and cell count
        for arm, labels in arms:
            for index, label in enumerate(labels):
                self._cells_by_label.setdefault(label, (arm, index, len(labels)))
                self._assign_style_indices(arm, index)

    def get_arm(self, label: str) -> str:
        """Return the arm of the cell `label`, or `label` itself if it is unknown."""
        return self._cells_by_label[label][0] if label in self._cells_by_label else label

    def __getitem__(self, label: str) -> ArmStyle:
        arm, cell_index, cell_count = self._cells_by_label.get(label, (label, 0, 1))
        colour_index, marker_index = self._assign_style_indices(arm, cell_index)
        colour = np.array(to_rgb(_COLOURS[colour_index % COLOUR_COUNT]))
        shade = 0.9 * ((cell_index + 0.5) / cell_count - 0.5)
        colour += shade * (1 - colour if shade > 0 else colour)
        cycle, shape_index = divmod(marker_index, len(_MARKERS))
        dashes = _DASHES[(shape_index + cycle + cycle // len(_DASHES)) % len(_DASHES)]
        return ArmStyle(tuple(colour.tolist()), dashes, _MARKERS[shape_index], cycle % 2 == 1)

    def _assign_style_indices(self, arm: str, cell_index: int) -> tuple[int, int]:
        """Return the colour index of `arm` and the marker index of its cell, assigned in order of first use."""
        colour_index = self._colour_indices.setdefault(arm, len(self._colour_indices))
        return colour_index, self._marker_indices.setdefault((arm, cell_index), len(self._marker_indices))
