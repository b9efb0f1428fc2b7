"""Compares the end-to-end time of a sweep of real-valued settings with that of as many seeds of one cell."""

import statistics
import time

import curiobench

SHARED_TOML = "envs = 'CartPole-v1'\nbackend = 'tensor'\nsteps = '100k'\n[[arm]]\nalgo = 'a2c'\n"
SWEEP_TOML = (
    "sweep = { learning_rate = [1e-3, 2e-3, 3e-3, 5e-3], gamma = [0.98, 0.99],"
    " entropy_weight = [0, 0.01, 0.02] }"
)


def test_24_cells_of_2_seeds_against_48_seeds_of_one(benchmark, tmp_path):
    """Alternates the two experiments, so that timing noise cancels in the ratio."""
    ratios = []

    def time_experiment(name, text):
        (path := tmp_path / f"{name}.toml").write_text(text)
        start_time = time.perf_counter()
        assert not curiobench.run(path, out=tmp_path / f"{name}-{len(ratios)}", report=False).failures
        return time.perf_counter() - start_time

    def measure_ratio():
        ratios.append(
            time_experiment("sweep", f"{SHARED_TOML}seeds = 2\n{SWEEP_TOML}")
            / time_experiment("cell", f"{SHARED_TOML}seeds = 48")
        )

    benchmark.pedantic(measure_ratio, rounds=3)
    benchmark.extra_info["over_one_cell"] = statistics.median(ratios)
    print(
        f"\nThe sweep takes {statistics.median(ratios):.2f} times as long: {[round(ratio, 2) for ratio in ratios]}"
    )
