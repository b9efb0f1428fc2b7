"""Tests whether a policy reaches its task's threshold, on episodes that were not used to select it."""

import math

import numpy as np
from numpy.typing import NDArray

from curiobench.reports.statistics.estimates import Floats

EPISODES_PER_ROUND = (
    20,
    80,
)  # most false crossings fail the first round, which saves the second round's episodes
_Z_SCORE = 1.645  # one-sided, at 95%


def check_threshold(returns: Floats, threshold: float) -> NDArray[np.bool_]:
    """Return whether each policy passes the current round, given `returns` of shape [policies, episodes so far].

    In the last round, the mean must be significantly at or above `threshold`. In earlier rounds, it must not be
    significantly below it.
    """
    episode_count = returns.shape[-1]
    margin = (
        returns.std(-1, ddof=1)
        / math.sqrt(episode_count)
        * (_Z_SCORE if episode_count == sum(EPISODES_PER_ROUND) else -1)
    )
    # Returns are summed in float32, so ten rewards of 0.1 may fall short of 1 by a rounding error.
    return np.asarray(returns.mean(-1) - margin >= threshold - 1e-6 * abs(threshold))
