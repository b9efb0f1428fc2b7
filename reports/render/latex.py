"""Escapes user text so that pdfLaTeX typesets it literally."""

import re
import textwrap
import unicodedata

from curiobench.reports.render import formulas
from curiobench.reports.render.text import collapse_whitespace

_HEADING_WIDTH = 14  # characters per line of a column heading


def _lookup_greek_letter(name: str) -> str:
    """Return the Unicode character for the LaTeX command `name`, such as "beta" or "Omega"."""
    case = "CAPITAL" if name[0].isupper() else "SMALL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{_lookup_greek_letter(name): f"$\\{name}$" for name in formulas.GREEK_LETTERS},
    **{
        char: f"$\\{name}$"
        for char, name in zip("±≤≥≈∞", ("pm", "leq", "geq", "approx", "infty"), strict=True)
    },
    "\N{MINUS SIGN}": "$-$",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # A row that began with one of these would be read as an argument of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


def escape_text(text: object, math: bool = False) -> str:
    """Escape `text` for LaTeX. With `math`, formulas are left unescaped."""
    tokens = formulas.split_tokens(unicodedata.normalize("NFC", collapse_whitespace(str(text))), math)
    escaped = "".join(_ESCAPES.get(token, token) for token in tokens)
    return re.sub("-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def format_numbers(text: str) -> str:
    """Escape the formatted numbers in `text`, replacing their leading hyphens with minus signs."""
    return escape_text(re.sub(r"(?<![\w.])-(?=\d)", "\N{MINUS SIGN}", text))


def format_heading(text: str) -> str:
    """Escape and wrap the column heading `text`, so that a long task name does not widen its column."""
    lines = textwrap.wrap(collapse_whitespace(text), _HEADING_WIDTH, break_long_words=False)
    return r"\shortstack[l]{" + r"\\".join(rf"\strut {escape_text(line)}" for line in lines) + "}"
