"""The regression gate's false positive rate and power on the ci suite."""

import numpy as np
import pytest

import curiobench
from curiobench.reports.sections import compare
from curiobench.reports.statistics import gate

TRIAL_COUNT, SEED_COUNT = 1000, 10
SCALE = 475 - 22  # from the random agent's return on CartPole to the threshold


def load_scores(results_directory):
    """Return the scores of all seeds, as an array for each arm and gated measure."""
    runs = curiobench.load(results_directory).runs
    return [cell[measure].to_numpy() for _, cell in runs.groupby("arm") for measure in compare.GATED]


def estimate_alarm_rate(pools, tolerance, loss=lambda is_degraded: 0):
    """Return how often the gate fails on disjoint samples of `SEED_COUNT` seeds from `pools`.

    `loss` is subtracted from the new scores, and is told whether the arm is this trial's degraded one.
    """
    rng, alarm_count = np.random.default_rng(0), 0
    for trial in range(TRIAL_COUNT):
        base, new = rng.permutation(len(pools[0]))[: 2 * SEED_COUNT].reshape(2, SEED_COUNT)
        samples = [
            gate.Sample(
                pool[base], pool[new] - loss(index // 2 == trial % (len(pools) // 2)), tolerance * SCALE
            )
            for index, pool in enumerate(pools)
        ]
        alarm_count += any(verdict.status == "regressed" for verdict in gate.evaluate_score_gates(samples))
    return alarm_count / TRIAL_COUNT


@pytest.mark.slow
def test_gate_false_positive_rate_and_power(tmp_path):
    pools = load_scores(curiobench.run("ci", out=tmp_path / "pool", seeds=100, report=False).folder)
    for tolerance in (compare.TOLERANCE, 0):
        rate = estimate_alarm_rate(pools, tolerance)
        print(f"tolerance {tolerance}: false alarms {rate:.1%}")
        assert rate <= 0.05
    for points in (50, 100, 150, 200):
        rate = estimate_alarm_rate(
            pools, compare.TOLERANCE, lambda is_degraded, points=points: points * is_degraded
        )
        print(f"one arm loses {points} points: caught {rate:.1%}")
    assert rate >= 0.95

    base = curiobench.run("ci", out=tmp_path / "base", report=False).folder
    frozen = curiobench.run("ci", out=tmp_path / "frozen", learning_rate=0, report=False).folder
    checks = compare.compare_results(base, frozen, tmp_path).checks
    assert {check.status for check in checks if check.measure == "final return"} == {"regressed"}
