"""Parses and validates the `[select]` and `[search]` tables of an experiment file."""

import math
from collections.abc import Mapping
from typing import Any

from curiobench.algos.settings import Count, Natural
from curiobench.bench.experiment.experiment_spec import ExperimentItem, Range, Search, Select
from curiobench.bench.experiment.parsing import MAX_CELLS, MAX_RUNS, SEED_LIMIT, parse_seeds_setting
from curiobench.bench.experiment.settings import build_config, convert_setting, get_field_types
from curiobench.bench.input_errors import InputError, make_unknown_name_error

# Runs per arm and task in one round. It is independent of the hardware, so a search is the same on every machine.
BATCH_RUNS = 64
SEARCH_ONLY_KEYS = {
    "trials",
    "batch",
    "seed",
    "ranges",
}  # the other keys of `[search]` are those of `[select]`


def read_ranges(table: object) -> dict[str, Range | list[Any]]:
    """Parse a `ranges` table into a `Range` or a list of choices for each setting."""
    example = "as in learning_rate = { low = 1e-4, high = 1e-2, log = true } or hidden = [[32], [64, 64]]"
    if not isinstance(table, dict):
        raise InputError(f"ranges must be a table, {example}")
    ranges: dict[str, Range | list[Any]] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if isinstance(value, list) and value:
            ranges[name] = value
        elif isinstance(value, dict) and {"low", "high"} <= value.keys() <= get_field_types(Range).keys():
            value_range = ranges[name] = build_config(Range, value)
            if not value_range.low < value_range.high or (value_range.log and value_range.low <= 0):
                raise InputError(f"the range of {name} needs low under high and, with log, above 0")
        else:
            raise InputError(f"{name} needs a range or a list of values, {example}")
    return ranges


def read_search(table: Mapping[str, Any], spaces: list[Any], seed_count: int) -> Search:
    """Parse the `[search]` table, for one search space per arm and task and `seed_count` seeds per trial."""
    if "trials" not in table:
        raise InputError("[search] needs a budget for each arm and task, such as trials = 32")
    trials = convert_setting("trials", table["trials"], Count)
    if trials * len(spaces) > MAX_CELLS or trials * len(spaces) * seed_count > MAX_RUNS:
        raise InputError(
            f"[search] exceeds the limit of {MAX_CELLS:,} cells or {MAX_RUNS:,} runs: lower trials"
        )
    # At least three rounds, so that the later ones can learn from the earlier.
    default_batch = max(min(BATCH_RUNS // seed_count, math.ceil(trials / 3)), 1)
    batch = convert_setting("batch", table.get("batch", default_batch), Count)
    return Search(trials, batch, convert_setting("seed", table.get("seed", 0), Natural) % SEED_LIMIT, spaces)


def read_select(table: object, items: list[ExperimentItem], table_name: str = "select") -> Select:
    """Parse the selection keys of the table `table_name`, and choose seeds that no item of `items` is tuned on."""
    if not isinstance(table, dict):
        raise InputError(f"{table_name} must be a table, written [{table_name}]")
    if unknown_keys := table.keys() - get_field_types(Select).keys():
        raise make_unknown_name_error(f"key in [{table_name}]", min(unknown_keys), get_field_types(Select))
    select = build_config(Select, table)
    tuning_seeds = {seed for item in items for seed in item.entry.seeds}
    fresh_seeds = parse_seeds_setting(
        len(tuning_seeds) if select.seeds is None else select.seeds, first_seed=max(tuning_seeds) + 1
    )
    if tuning_seeds & set(fresh_seeds):
        raise InputError(
            f"[{table_name}] seeds must be fresh, but seed {min(tuning_seeds & set(fresh_seeds))} is also tuned on"
        )
    for item in items:
        if item.init_from:
            raise InputError(f"[{table_name}] cannot be combined with init_from")
        if select.metric == "steps_to_threshold" and item.entry.cell.scores.threshold is None:
            raise InputError(
                f"[{table_name}] by steps_to_threshold needs a threshold for {item.entry.cell.env}"
            )
    return Select(select.metric, fresh_seeds)
