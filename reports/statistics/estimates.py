"""Point estimates and confidence intervals over the seeds of one or two cells.

A mean or trimmed mean of a resample is a weighted sum of the sorted scores, and the weights depend only on
the number of seeds. They are sampled once and cached, so each bootstrap is one matrix product, which is
fast enough for an interval at every point of every curve. The tests compare the results with SciPy's.
"""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from curiobench.reports.statistics.sample_size import ALPHA, MIN_SEEDS

Floats = NDArray[np.float64]
Bounds = tuple[Floats, Floats]  # the lower and upper bound of each score

INTERVAL_QUANTILES = (ALPHA / 2, 1 - ALPHA / 2)
_RESAMPLE_COUNT = 2_000
_IQM_TRIM_FRACTION = 0.25


class Estimate(NamedTuple):
    """A value and its 95% interval. Missing values are NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def negated(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low)


def compute_iqm(scores: ArrayLike, axis: int = 0) -> Floats:
    """Return the interquartile mean along `axis`: the mean without the lowest and highest `n // 4` scores."""
    sorted_scores = np.moveaxis(np.sort(np.asarray(scores, dtype=float), axis=axis), axis, 0)
    trim_count = int(len(sorted_scores) * _IQM_TRIM_FRACTION)
    return np.asarray(sorted_scores[trim_count : len(sorted_scores) - trim_count].mean(axis=0))


@functools.lru_cache(maxsize=32)
def _compute_bootstrap_weights(seed_count: int, trim_fraction: float) -> Floats:
    """Return the weight of each sorted score in each resample's trimmed mean, with shape [resamples, seed_count]."""
    counts = np.random.default_rng(seed_count).multinomial(
        seed_count, np.full(seed_count, 1 / seed_count), size=_RESAMPLE_COUNT
    )
    trim_count = int(seed_count * trim_fraction)
    retained_counts = np.diff(
        counts.cumsum(axis=1).clip(trim_count, seed_count - trim_count), axis=1, prepend=trim_count
    )
    return np.asarray(retained_counts / (seed_count - 2 * trim_count))


def _compute_bootstrap_means(scores: Floats, trim_fraction: float) -> Floats:
    """Return the trimmed mean of each bootstrap resample of `scores` along axis 0."""
    return np.asarray(_compute_bootstrap_weights(len(scores), trim_fraction) @ np.sort(scores, axis=0))


def _compute_percentile_interval(bootstrap_means: Floats, seed_count: int) -> Floats:
    """Return the 95% interval of `bootstrap_means`, or NaN if `seed_count` is so low that it would be too narrow."""
    if seed_count < MIN_SEEDS:
        return np.full((2, *bootstrap_means.shape[1:]), np.nan)
    return np.asarray(np.quantile(bootstrap_means, INTERVAL_QUANTILES, axis=0))


def compute_iqm_band(scores: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the interquartile mean of `scores` along axis 0, and its percentile-bootstrap bounds."""
    low, high = _compute_percentile_interval(
        _compute_bootstrap_means(scores, _IQM_TRIM_FRACTION), len(scores)
    )
    return compute_iqm(scores), low, high


def estimate_iqm(scores: Floats) -> Estimate:
    return Estimate(*map(float, compute_iqm_band(scores))) if len(scores) else Estimate()


def estimate_mean(scores: Floats) -> Estimate:
    if not len(scores):
        return Estimate()
    return Estimate(
        float(scores.mean()),
        *_compute_percentile_interval(_compute_bootstrap_means(scores, 0.0), len(scores)).tolist(),
    )


def compute_standard_error(scores: Floats) -> float:
    return float(scores.std(ddof=1) / math.sqrt(len(scores)))


def estimate_mean_difference(first: Floats, second: Floats) -> Estimate:
    """Estimate mean(first) - mean(second), resampling the two samples independently."""
    # Equal sizes share their weights: reversing one side pairs it with other resamples.
    bootstrap_means = _compute_bootstrap_means(first, 0.0) - _compute_bootstrap_means(second, 0.0)[::-1]
    interval = _compute_percentile_interval(bootstrap_means, min(len(first), len(second)))
    return Estimate(float(first.mean() - second.mean()), *interval.tolist())


def estimate_bounded_difference(first: Bounds, second: Bounds) -> Estimate:
    """Estimate the difference in means of the upper bounds, with an interval valid for any scores within bounds."""
    low = estimate_mean_difference(first[0], second[1]).low
    high = estimate_mean_difference(first[1], second[0]).high
    return Estimate(float(first[1].mean() - second[1].mean()), low, high)


def compute_wilson_interval(successes: ArrayLike, sample_count: int) -> tuple[Floats, Floats, Floats]:
    """Return `successes / sample_count` and the bounds of its Wilson score interval."""
    proportion = np.asarray(successes, dtype=float) / sample_count
    weight = NormalDist().inv_cdf(INTERVAL_QUANTILES[1]) ** 2 / sample_count
    centre = (proportion + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4) / (1 + weight)
    return (
        proportion,
        np.clip(centre - half_width, 0, proportion),
        np.clip(centre + half_width, proportion, 1),
    )
