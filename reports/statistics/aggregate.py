"""Aggregates scores across tasks, with the stratified bootstrap of Agarwal et al. (2021)."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

from curiobench.reports.statistics import estimates, sample_size
from curiobench.reports.statistics.estimates import Estimate, Floats

Strata = Sequence[Floats]  # an array of normalised scores for each task, with seeds on the last axis

_RESAMPLE_COUNT = 1_000
_MAX_BATCH_VALUES = 4_000_000  # bounds the memory of one batch of resamples


def _bootstrap_statistic(
    statistic: Callable[[Strata], Floats], strata: Strata
) -> tuple[Floats, Floats, Floats]:
    """Return `statistic(strata)` and its interval's bounds. Seeds are resampled within each task; tasks are fixed."""
    value = statistic(strata)
    if min(map(len, strata)) < sample_size.MIN_SEEDS:
        return value, value * np.nan, value * np.nan
    interval = scipy.stats.bootstrap(
        strata,
        lambda *samples, axis: statistic(samples),
        vectorized=True,
        n_resamples=_RESAMPLE_COUNT,
        batch=max(1, _MAX_BATCH_VALUES // (value.size * sum(map(len, strata)))),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return value, np.asarray(interval.low), np.asarray(interval.high)


def _estimate_statistic(statistic: Callable[[Strata], Floats], strata: Strata) -> Estimate:
    return Estimate(*map(float, _bootstrap_statistic(statistic, strata)))


def _average_over_tasks(task_values: Sequence[Floats]) -> Floats:
    return np.asarray(np.mean(task_values, axis=0))


def estimate_interquartile_mean(strata: Strata) -> Estimate:
    return _estimate_statistic(
        lambda tasks: estimates.compute_iqm(np.concatenate(tasks, axis=-1), axis=-1), strata
    )


def estimate_optimality_gap(strata: Strata) -> Estimate:
    """Estimate the mean shortfall of the normalised scores below 1, the reference score."""
    return _estimate_statistic(
        lambda tasks: _average_over_tasks([np.maximum(1 - scores, 0).mean(axis=-1) for scores in tasks]),
        strata,
    )


def compute_performance_profile(strata: Strata, levels: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the fraction of runs that score above each of `levels`, and its interval's bounds."""
    return _bootstrap_statistic(
        lambda tasks: _average_over_tasks([np.less.outer(levels, scores).mean(axis=-1) for scores in tasks]),
        strata,
    )


def estimate_probability_of_improvement(strata: Strata, baseline: Strata) -> Estimate:
    """Estimate the probability that a run outscores a run of `baseline` on the same task. Ties count half."""

    def compute_win_probability(scores: Floats, baseline_scores: Floats) -> Floats:
        # Mann and Whitney's U from ranks, since comparing all pairs is quadratic in the seeds.
        n, m = scores.shape[-1], baseline_scores.shape[-1]
        ranks = scipy.stats.rankdata(np.concatenate([scores, baseline_scores], axis=-1), axis=-1)
        return np.asarray((ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m))

    task_count = len(strata)
    return _estimate_statistic(
        lambda samples: _average_over_tasks(
            list(map(compute_win_probability, samples[:task_count], samples[task_count:]))
        ),
        [*strata, *baseline],
    )
