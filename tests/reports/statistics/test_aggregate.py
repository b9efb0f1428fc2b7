import numpy as np
import pytest

from curiobench.reports.statistics import aggregate


def test_aggregates_match_manual_calculation():
    strata = [np.array([0.0, 0.5, 1.0, 2.0]), np.array([0.2, 0.4, 0.6, 0.8])]
    assert aggregate.estimate_interquartile_mean(strata).value == pytest.approx((0.4 + 0.5 + 0.6 + 0.8) / 4)
    assert aggregate.estimate_optimality_gap(strata).value == pytest.approx((1.5 / 4 + 2 / 4) / 2)
    assert aggregate.compute_performance_profile(strata, np.array([0.0, 0.5]))[0].tolist() == [7 / 8, 4 / 8]
    baseline = [np.array([0.5, 0.5]), np.array([0.0, 0.7])]
    assert aggregate.estimate_probability_of_improvement(strata, baseline).value == pytest.approx(
        (5 / 8 + 5 / 8) / 2
    )


def test_stratified_bootstrap_resamples_within_tasks():
    # Seeds agree within each task, so only resampling across tasks could widen the interval.
    strata = [np.linspace(0, 1e-3, 6), np.linspace(0.5, 0.501, 6)]
    _, low, high = aggregate.estimate_optimality_gap(strata)
    assert 0.749 < low < high < 0.75
