"""Formats numbers, and escapes user text for Markdown and CSV."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence

import pandas as pd

from curiobench.reports.statistics.estimates import Estimate

MISSING_VALUE = "n/a"
NumberFormatter = Callable[[float], str]


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or with all its integer digits if it has more."""
    if not math.isfinite(value):
        return MISSING_VALUE
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value + 0.0:.3g}"


def make_column_formatters(columns: Sequence[Iterable[float]]) -> list[NumberFormatter]:
    """Return a formatter with a fixed number of decimals for each of `columns`.

    A column's largest value gets three significant digits, or four if that is nearer to the other columns' decimals.
    """
    largest = [float(f"{max(map(abs, values)):.3g}") for values in columns]
    column_decimals = [2 - math.floor(math.log10(value)) if value else 1 for value in largest]
    return [
        functools.partial(_format_fixed_point, max(0, min(decimals + 1, max(column_decimals))))
        for decimals in column_decimals
    ]


def _format_fixed_point(decimals: int, value: float) -> str:
    return f"{value:z,.{decimals}f}" if math.isfinite(value) else MISSING_VALUE


def format_count(value: float) -> str:
    """Format `value` with a magnitude suffix: 950, 12.5k, 1.2M."""
    for magnitude, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= magnitude * 0.9995:
            return format_number(value / magnitude) + suffix
    return format_number(value)


def format_percent(fraction: float) -> str:
    return f"{fraction:.0%}" if math.isfinite(fraction) else MISSING_VALUE


def format_p_value(value: float) -> str:
    return f"{value:.2g}" if math.isfinite(value) else MISSING_VALUE


def format_interval(estimate: Estimate, formatter: NumberFormatter = format_number) -> str:
    """Format `estimate` as "value [low, high]", or as its value alone if it has no interval."""
    bounds = (
        f" [{formatter(estimate.low)}, {formatter(estimate.high)}]" if math.isfinite(estimate.low) else ""
    )
    return formatter(estimate.value) + bounds


def format_plural(count: int, noun: str) -> str:
    """Format `count` and `noun`, which gets an "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_with_conjunction(items: Sequence[str], conjunction: str = "and") -> str:
    """Join `items` as "a, b and c"."""
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)


def collapse_whitespace(text: str) -> str:
    """Replace each run of whitespace or control characters in `text` with one space, and strip the ends."""
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def truncate_middle(text: str, width: int) -> str:
    """Shorten `text` to `width` characters by removing its middle, since labels often differ only at the end."""
    text = collapse_whitespace(text)
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width - width // 2) :]}"


def escape_markdown(text: object) -> str:
    """Escape `text` so that Markdown renders it literally, on one line."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&$#])", r"\\\1", collapse_whitespace(str(text)))
    # At the start of a line these would open a list.
    return re.sub(r"^(\d*)([-+.)])(?= )", r"\1\\\2", escaped)


def format_markdown_code(text: str) -> str:
    """Wrap `text` in a code fence that is longer than any run of backticks in it."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def _escape_spreadsheet_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it, unless it is a negative number."""
    if not isinstance(value, str) or re.fullmatch(r"-\d[-\d.,%kMG±\[\] ]*", value):
        return value
    return f"'{value}" if re.match(r"[\t\r]|\s*[-=+@]", value) else value


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with spreadsheet formulas escaped."""
    escaped = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        escaped[name] = table[name].map(_escape_spreadsheet_formula)
    header = [str(_escape_spreadsheet_formula(name)) for name in table.columns]
    return escaped.to_csv(index=False, header=header, lineterminator="\n", float_format="%.12g")
