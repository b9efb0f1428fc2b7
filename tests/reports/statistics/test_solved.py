"""Tests of how often the curve of a constant policy is counted as solved."""

import numpy as np
import pytest

from curiobench.reports.statistics import solved

CURVE_COUNT = 4000
# Standardised returns of one episode. Rare, large failures are the hardest case.
DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "long tail below": lambda rng, size: 1 - rng.exponential(size=size),
    "long tail above": lambda rng, size: rng.exponential(size=size) - 1,
    "one in two fails": lambda rng, size: rng.choice([-1.0, 1], size),
    "one in ten fails": lambda rng, size: (0.1 - (rng.random(size) < 0.1)) / 0.3,
}


def simulate_solved_rates(distribution, threshold):
    """Return the fraction of curves that reach `threshold`, without and with confirmation.

    Returns have mean 0 and standard deviation 1, so `threshold` is in standard deviations above the true mean.
    """
    rng = np.random.default_rng(0)
    means = [
        DISTRIBUTIONS[distribution](rng, (CURVE_COUNT, episode_count)).mean(1)
        for episode_count in [5] * 19 + [20]
    ]
    unconfirmed = confirmed = np.stack(means, 1) >= threshold
    new_returns = DISTRIBUTIONS[distribution](rng, (CURVE_COUNT, 20, sum(solved.EPISODES_PER_ROUND)))
    for episode_count in np.cumsum(solved.EPISODES_PER_ROUND):
        confirmed = confirmed & solved.check_threshold(new_returns[..., :episode_count], threshold)
    return unconfirmed.any(1).mean(), confirmed.any(1).mean()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_false_positive_rate_is_at_most_5_percent(distribution):
    unconfirmed, confirmed = simulate_solved_rates(distribution, 0.2)
    print(f"\n{distribution}: {unconfirmed:.1%} unconfirmed, {confirmed:.1%} confirmed")
    assert unconfirmed > 0.95 and confirmed <= 0.05


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_true_positive_rate_exceeds_95_percent(distribution):
    assert simulate_solved_rates(distribution, -0.2)[1] > 0.95


def test_constant_return_at_the_threshold_is_solved():
    assert solved.check_threshold(np.full((1, 100), np.float32(0.9), float), 0.9).all()
    assert not solved.check_threshold(np.full((1, 100), 0.8999), 0.9).any()
