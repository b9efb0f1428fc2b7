import numpy as np
import pytest
import scipy.stats

from curiobench.reports.statistics import significance


def compute_two_sided_p_value(first, second):
    return significance.compute_bounded_p_value((first, first), (second, second))


def test_permutation_p_counts_splits():
    low, high = np.arange(5.0), np.arange(5.0) + 10
    assert significance.compute_permutation_p_value(low, high) == 1 / 252
    assert significance.compute_permutation_p_value(high, low) == 1
    assert compute_two_sided_p_value(high, low) == 2 / 252
    assert compute_two_sided_p_value(np.full(5, 0.1), np.full(6, 0.1)) == 1


@pytest.mark.parametrize(("sizes", "tolerance"), [((5, 7), 1e-12), ((12, 15), 0.02)])
def test_permutation_p_agrees_with_scipy(sizes, tolerance):
    rng = np.random.default_rng(3)
    first, second = (rng.integers(5, size=size) / 10 for size in sizes)
    expected = scipy.stats.permutation_test(
        (first, second), lambda a, b, axis: a.mean(axis) - b.mean(axis), rng=0
    ).pvalue
    assert compute_two_sided_p_value(first, second) == pytest.approx(expected, abs=tolerance)


def test_holm_adjustment():
    adjusted = significance.adjust_holm([0.04, 0.01, np.nan, 0.03, 0.6])
    assert adjusted == pytest.approx([0.09, 0.04, np.nan, 0.09, 0.6], nan_ok=True)
    assert significance.adjust_holm([0.7, 0.8]).tolist() == [1, 1]


def test_equal_arms_usually_tie_with_the_best():
    rng = np.random.default_rng(4)
    false_positive_count = 0
    for scores in rng.normal(size=(200, 12, 8)):
        best_index = int(scores.mean(axis=1).argmax())
        false_positive_count += not all(
            significance.find_ties_with_best([(arm, arm) for arm in scores], best_index)
        )
    assert false_positive_count <= 16  # the 97th percentile of Binomial(200, 0.05)
