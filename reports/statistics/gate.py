"""The regression gate's decisions, as pure functions of scores and speeds."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.special

from curiobench.reports.statistics import estimates, sample_size, significance
from curiobench.reports.statistics.estimates import Estimate, Floats

# Learning and speed each get half, so that the gate's overall false positive rate is at most 5%.
SIGNIFICANCE_LEVEL = sample_size.ALPHA / 2
MIN_REPEATS = 3


class Sample(NamedTuple):
    """The values of a measure before and after a change. Higher is better."""

    base: Floats
    new: Floats
    margin: float  # the tolerated decrease: absolute for scores, relative for speeds


class Verdict(NamedTuple):
    status: Literal["passed", "regressed", "undecided"]
    adjusted_p: float  # NaN when undecided


def _make_verdicts(p_values: Sequence[float]) -> list[Verdict]:
    """Return a verdict for each of `p_values`, after Holm's correction. NaN gives "undecided"."""
    return [
        Verdict("undecided" if math.isnan(p) else "regressed" if p <= SIGNIFICANCE_LEVEL else "passed", p)
        for p in significance.adjust_holm(p_values).tolist()
    ]


def evaluate_score_gates(samples: Sequence[Sample]) -> list[Verdict]:
    """Test by permutation whether each sample's mean decreased by more than its margin.

    A test with too few seeds ever to be significant is undecided, not passed.
    """
    sizes = [(len(sample.new), len(sample.base)) for sample in samples]
    testable_indices = {i for i, size in enumerate(sizes) if min(size) >= sample_size.MIN_SEEDS}
    for i in sorted(testable_indices, key=lambda i: -sample_size.compute_min_p_value(*sizes[i])):
        if sample_size.compute_min_p_value(*sizes[i]) * len(testable_indices) > SIGNIFICANCE_LEVEL:
            testable_indices.remove(i)
    return _make_verdicts(
        [
            significance.compute_permutation_p_value(new + margin, base)
            if i in testable_indices
            else math.nan
            for i, (base, new, margin) in enumerate(samples)
        ]
    )


def _compute_welch_statistics(base: Floats, new: Floats) -> tuple[float, float, float]:
    """Return the change in mean log speed, its standard error, and Welch's degrees of freedom."""
    log_speeds = np.log(base), np.log(new)
    # The floor keeps identical repeats from dividing by zero.
    variances = [max(float(values.var(ddof=1)), 1e-18) / len(values) for values in log_speeds]
    denominator = sum(
        variance**2 / (len(values) - 1) for variance, values in zip(variances, log_speeds, strict=True)
    )
    degrees_of_freedom = sum(variances) ** 2 / denominator
    return float(log_speeds[1].mean() - log_speeds[0].mean()), math.sqrt(sum(variances)), degrees_of_freedom


def estimate_speed_change(base: Floats, new: Floats) -> Estimate:
    """Estimate the relative change in geometric mean from `base` to `new`: -0.5 is a halved speed."""
    if min(len(base), len(new)) < MIN_REPEATS:
        return Estimate(math.expm1(np.log(new).mean() - np.log(base).mean()))
    change, standard_error, degrees_of_freedom = _compute_welch_statistics(base, new)
    half_width = (
        float(scipy.special.stdtrit(degrees_of_freedom, estimates.INTERVAL_QUANTILES[1])) * standard_error
    )
    return Estimate(*map(math.expm1, (change, change - half_width, change + half_width)))


def evaluate_speed_gates(samples: Sequence[Sample]) -> list[Verdict]:
    """Test with Welch's t-test whether each sample's speed decreased by more than its margin.

    Five repeats per group have only 252 splits, too few for a permutation test to be significant after correction.
    """

    def compute_p_value(base: Floats, new: Floats, margin: float) -> float:
        if min(len(base), len(new)) < MIN_REPEATS:
            return math.nan
        change, standard_error, degrees_of_freedom = _compute_welch_statistics(base, new)
        return float(scipy.special.stdtr(degrees_of_freedom, (change - math.log1p(-margin)) / standard_error))

    return _make_verdicts([compute_p_value(*sample) for sample in samples])
