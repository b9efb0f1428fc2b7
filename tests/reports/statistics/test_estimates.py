import numpy as np
import pytest
import scipy.stats

from curiobench.reports.statistics import estimates


def test_interquartile_mean_drops_a_quarter_at_each_end():
    assert estimates.compute_iqm([100, 1, 2, 3, 4, 5, 7, -50]) == 3.5
    assert estimates.compute_iqm([1, 2, 6]) == 3
    table = np.random.default_rng(0).lognormal(size=(10, 3))
    assert estimates.compute_iqm(table) == pytest.approx(scipy.stats.trim_mean(table, 0.25))


@pytest.mark.parametrize("trim", [0, 0.25])
def test_bootstrap_agrees_with_scipy(trim):
    scores = np.random.default_rng(1).lognormal(size=14)
    actual = (estimates.estimate_iqm if trim else estimates.estimate_mean)(scores)
    expected = scipy.stats.bootstrap(
        [scores], lambda x, axis: scipy.stats.trim_mean(x, trim, axis), method="percentile", rng=0
    ).confidence_interval
    assert actual[1:] == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))


def test_mean_difference_resamples_independently():
    scores = np.random.default_rng(2).normal(size=40)
    half_width = 1.96 * np.sqrt(2 * scores.var() / 40)
    assert estimates.estimate_mean_difference(scores + 3, scores) == pytest.approx(
        (3, 3 - half_width, 3 + half_width), abs=0.1 * half_width
    )


def test_four_seeds_get_no_interval():
    assert estimates.estimate_iqm(np.arange(4.0)) == pytest.approx((1.5, np.nan, np.nan), nan_ok=True)


@pytest.mark.parametrize(
    "distribution", [scipy.stats.norm(), scipy.stats.lognorm(1)], ids=["normal", "log-normal"]
)
def test_iqm_interval_covers_the_true_value(distribution):
    true_iqm = distribution.expect(lb=distribution.ppf(0.25), ub=distribution.ppf(0.75), conditional=True)
    _, low, high = estimates.compute_iqm_band(distribution.rvs((10, 4000), random_state=0))
    assert 0.90 <= np.mean((low <= true_iqm) & (true_iqm <= high)) <= 0.97


@pytest.mark.parametrize("successes", [0, 3, 8])
def test_wilson_agrees_with_scipy(successes):
    expected = scipy.stats.binomtest(successes, 8).proportion_ci(method="wilson")
    assert estimates.compute_wilson_interval(successes, 8) == pytest.approx((successes / 8, *expected))
