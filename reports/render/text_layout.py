"""Wraps and truncates labels to a width in inches, using the font's glyph widths.

Neither `textwrap`, which counts characters and splits formulas, nor Matplotlib's `wrap=True`, which breaks only
at spaces and at the figure's edge and never truncates, can fit "InvertedDoublePendulum-v4" to a panel's width.
"""

import dataclasses
import functools
from collections.abc import Sequence

from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from curiobench.reports.render import formulas, text

FONT_FAMILY = "DejaVu Sans"  # ships with Matplotlib, so figures do not depend on the machine
FONT_SIZE = 7.0  # points; figures are drawn at their printed size
LINE_HEIGHT = 1.25 * FONT_SIZE / 72  # inches


@functools.cache
def _measure_token_width(token: str) -> float:
    """Return the width in inches of `token`, which is a character or a formula."""
    if len(token) > 1:
        return (formulas.measure_formula_width(token) or 0) * FONT_SIZE / 72

    def measure_points(characters: str) -> float:
        font = FontProperties(family=[FONT_FAMILY], size=FONT_SIZE)
        return float(text_to_path.get_text_width_height_descent(characters, font, ismath=False)[0])

    # Measure between bars to include the side bearings. The factor allows for rounding up to whole pixels.
    return 1.03 * (measure_points(f"|{token}|") - measure_points("||")) / 72


def _count_fitting_tokens(tokens: Sequence[str], max_width: float) -> int:
    """Return how many leading `tokens` fit in `max_width` inches."""
    for count, token in enumerate(tokens):
        if (max_width := max_width - _measure_token_width(token)) < -1e-9:
            return count
    return len(tokens)


def _find_line_break(tokens: Sequence[str], max_length: int) -> int:
    """Return the index in `tokens` at which to end a line of at most `max_length` tokens.

    Prefer a space or hyphen, then a camel-case boundary, and avoid breaking before a task's version, such as "v0".
    """
    indices = range(max_length, max_length // 3, -1)
    breaks = [i for i in indices if tokens[i] == " " or tokens[i - 1] == "-"]
    breaks += [i for i in indices if tokens[i].isupper() and tokens[i - 1].islower()]
    return min(breaks, key=lambda i: len(tokens) - i <= 2, default=max(max_length, 1))


@dataclasses.dataclass(frozen=True)
class TextLayout:
    math: bool = False  # whether `$\lambda$` is a formula

    def measure_width(self, label: str) -> float:
        """Return the width of `label` in inches, on one line."""
        tokens = formulas.split_tokens(text.collapse_whitespace(label), self.math)
        return sum(map(_measure_token_width, tokens))

    def fit_label(self, label: str, max_width: float, max_lines: int = 1) -> str:
        """Wrap `label` to `max_lines` lines of `max_width` inches, and escape it for Matplotlib.

        If it is too long, the middle of its last line becomes an ellipsis. A formula is never split.
        """
        tail = formulas.split_tokens(text.collapse_whitespace(label), self.math)
        lines: list[list[str]] = []
        while (count := _count_fitting_tokens(tail, max_width)) < len(tail) and len(lines) < max_lines - 1:
            end = _find_line_break(tail, count)
            lines.append(tail[:end])
            tail = tail[end + (tail[end : end + 1] == [" "]) :]
        if count < len(tail):  # keep the end, where labels often differ
            half_width = (max_width - _measure_token_width("…")) / 2
            prefix_length = _count_fitting_tokens(tail, half_width)
            suffix_length = _count_fitting_tokens(tail[::-1], half_width)
            tail = [*tail[:prefix_length], "…", *tail[len(tail) - suffix_length :]]
        dollar = r"\$" if self.math else "$"
        lines.append(tail)
        return "\n".join("".join(dollar if token == "$" else token for token in line) for line in lines)
