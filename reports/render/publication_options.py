"""Options that adapt a report's figures and LaTeX tables to a publication."""

import contextlib
from typing import NamedTuple

from curiobench.reports.data.records import ResultError

NAMED_WIDTHS = {"column": 3.25, "page": 6.75}  # inches, in a paper of two columns
_MIN_WIDTH, _MAX_WIDTH = 2.5, 12


class PublicationOptions(NamedTuple):
    width: float = NAMED_WIDTHS["page"]  # of every figure, in inches
    math: bool = False  # whether `$\lambda$` in a label is a formula


def parse_figure_width(width: str | float) -> float:
    """Convert `width`, a key of `NAMED_WIDTHS` or a number with an optional "in" suffix, to inches."""
    with contextlib.suppress(ValueError):
        inches = NAMED_WIDTHS.get(str(width)) or float(str(width).removesuffix("in"))
        if _MIN_WIDTH <= inches <= _MAX_WIDTH:
            return inches
    raise ResultError(
        f"a figure's width cannot be {width!r}: give column, page, or {_MIN_WIDTH} to {_MAX_WIDTH} inches"
    )
