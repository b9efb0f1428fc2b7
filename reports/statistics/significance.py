"""Permutation tests between the seeds of two cells, and Holm's correction.

The splits depend only on the numbers of seeds, so they are cached. The tests compare the results with SciPy's.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from curiobench.reports.statistics.estimates import Bounds, Floats
from curiobench.reports.statistics.sample_size import ALPHA, MIN_SEEDS, PERMUTATIONS, compute_min_p_value


@functools.lru_cache(maxsize=8)
def _generate_splits(first_size: int, second_size: int) -> NDArray[np.bool_]:
    """Return a [splits, seeds] mask of the pooled scores in the first group. Row 0 is the observed split."""
    total_size = first_size + second_size
    if math.comb(total_size, first_size) <= PERMUTATIONS:
        first_indices = np.array(list(itertools.combinations(range(total_size), first_size)))
        splits = np.zeros((len(first_indices), total_size), dtype=bool)
        np.put_along_axis(splits, first_indices, True, axis=1)
        return splits
    splits = np.tile(np.arange(total_size) < first_size, (PERMUTATIONS, 1))
    np.random.default_rng(total_size).permuted(splits[1:], axis=1, out=splits[1:])
    return splits


def compute_permutation_p_value(first: Floats, second: Floats) -> float:
    """Return the one-sided p-value for mean(first) < mean(second): exact up to `PERMUTATIONS` splits, else sampled."""
    pooled = np.concatenate([first, second])
    # The first group's sum orders the splits just as the difference in means does.
    sums = np.einsum("sn,n->s", _generate_splits(len(first), len(second)), pooled)
    tolerance = 1e-12 * np.abs(pooled).sum()
    return float(np.mean(sums <= sums[0] + tolerance))


def compute_bounded_p_value(first: Bounds, second: Bounds) -> float:
    """Return the two-sided permutation p-value, with each score at the bound that least favours a difference."""
    below, above = (first[1], second[0]), (second[1], first[0])
    lower, higher = min(below, above, key=lambda pair: pair[0].mean() - pair[1].mean())
    return min(1.0, 2 * compute_permutation_p_value(lower, higher))


def find_ties_with_best(samples: Sequence[Bounds], best_index: int) -> list[bool]:
    """Return for each sample whether it does not differ significantly from `samples[best_index]`.

    All are False if there are too few seeds for a significant result. The best sample is chosen from the data,
    so Bonferroni's correction counts all pairs.
    """
    level = ALPHA / math.comb(len(samples), 2)
    sizes = [len(low) for low, _ in samples]
    min_other_size = min(sizes[:best_index] + sizes[best_index + 1 :])
    if min(sizes) < MIN_SEEDS or 2 * compute_min_p_value(min_other_size, sizes[best_index]) > level:
        return [False] * len(samples)
    return [compute_bounded_p_value(sample, samples[best_index]) > level for sample in samples]


def adjust_holm(p_values: ArrayLike) -> Floats:
    """Return `p_values` with Holm's step-down adjustment. NaN marks a skipped test, which is not counted."""
    raw_p_values = np.asarray(p_values, dtype=float)
    order = np.argsort(raw_p_values)[: np.count_nonzero(~np.isnan(raw_p_values))]
    adjusted = np.full_like(raw_p_values, np.nan)
    adjusted[order] = np.maximum.accumulate(raw_p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
