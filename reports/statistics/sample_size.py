"""The seed counts that significance tests need. It is imported before training too, so it avoids NumPy."""

import math

ALPHA = 0.05
MIN_SEEDS = 5  # with fewer, no intervals or tests are reported
PERMUTATIONS = 20_000


def compute_min_p_value(first_size: int, second_size: int) -> float:
    """Return the lowest one-sided permutation p-value for groups of `first_size` and `second_size`."""
    return 1 / min(math.comb(first_size + second_size, first_size), PERMUTATIONS)


def compute_required_seeds(test_count: int) -> int | None:
    """Return the fewest seeds per arm for which a two-sided test can pass Holm's correction for `test_count` tests."""
    sufficient_counts = (
        seed_count
        for seed_count in range(MIN_SEEDS, 20)
        if 2 * compute_min_p_value(seed_count, seed_count) * test_count <= ALPHA
    )
    return next(sufficient_counts, None)


def format_required_seeds(test_count: int) -> str:
    """Return the clause of a warning that states how many seeds `test_count` tests need."""
    seed_count = compute_required_seeds(test_count)
    return (
        f"{seed_count} seeds an arm could"
        if seed_count
        else "no number of seeds could, so compare fewer arms"
    )
