"""Detects and measures formulas in user text, for reports with `math` enabled."""

import functools
import re

from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import MathTextParser

GREEK_LETTERS = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega""".split()  # noqa: SIM905
# Only commands that Matplotlib and plain LaTeX both support, so that a label cannot break a paper or run code in it.
_COMMANDS = """varepsilon vartheta varphi ell infty nabla partial times cdot pm approx sim propto to leq geq neq in
    log exp min max sum frac sqrt hat bar tilde mathrm mathbf mathcal""".split()  # noqa: SIM905
# Pandoc's rule, which excludes "$5 to $10".
_FORMULA_PATTERN = re.compile(r"(?<!\\)\$[^\s$](?:[^$]*[^\s$])?\$(?!\d)")
_ALLOWED_FORMULA_PATTERN = re.compile(
    rf"\$(?:\\(?:{'|'.join(GREEK_LETTERS + _COMMANDS)})(?![A-Za-z])"
    rf"|\\,|\^(?!\^)|[-+=<>*/|!:;,.()\[\]{{}}_ A-Za-z0-9])+\$"
)


@functools.cache
def measure_formula_width(formula: str) -> float | None:
    """Return the width of `formula` in multiples of the font size, or None if it is not allowed or does not parse."""
    if len(formula) > 100 or not _ALLOWED_FORMULA_PATTERN.fullmatch(formula):
        return None
    try:
        return float(MathTextParser("path").parse(formula, 72, FontProperties(size=100)).width) / 100
    except (ValueError, RecursionError):
        return None


def split_tokens(text: str, math: bool) -> list[str]:
    """Split `text` into characters. With `math`, each valid formula between dollar signs is a single token."""
    tokens: list[str] = []
    position = 0
    while position < len(text):
        match = _FORMULA_PATTERN.match(text, position) if math else None
        tokens.append(match[0] if match and measure_formula_width(match[0]) is not None else text[position])
        position += len(tokens[-1])
    return tokens
