"""Runs `[search]`: Optuna proposes each arm's settings in batches, so that the trials fill a stack."""

import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from curiobench.bench.experiment.experiment_spec import ExperimentItem, Range, Search, Select
from curiobench.bench.input_errors import InputError
from curiobench.bench.tuning.selection import compute_tuning_scores

if TYPE_CHECKING:
    import optuna


def propose_batches(
    search: Search, initial_items: Sequence[ExperimentItem], select: Select, results_directory: Path
) -> Iterator[list[ExperimentItem]]:
    """Yield each round's items, which the caller must train, and may replace in the list, before the next round.

    The first round starts with `initial_items`. No Optuna state is stored: the same seed and results give the same
    proposals, so a repeated command finds its earlier trials finished.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    spaces = [
        (item, ranges, make_item)
        for item, (ranges, make_item) in zip(initial_items, search.spaces, strict=True)
        if ranges
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # `constant_liar` keeps the trials of one batch from sampling similar values.
        sampler_options: dict[str, Any] = {
            "seed": search.seed,
            "n_startup_trials": search.batch,
            "constant_liar": True,
        }
        studies = [
            optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(**sampler_options))
            for _ in spaces
        ]
    for trial_offset in range(0, search.trials, search.batch):
        pending_trials, items = [], [] if trial_offset else list(initial_items)
        for study, (initial_item, ranges, make_item) in zip(studies, spaces, strict=True):
            for _ in range(max(trial_offset, 1), min(trial_offset + search.batch, search.trials)):
                trial = study.ask()
                values = {
                    name: _suggest_value(trial, name, value_range, initial_item)
                    for name, value_range in ranges.items()
                }
                try:
                    items.append(make_item(values))
                    pending_trials.append((study, trial))
                except InputError:  # an invalid combination of values
                    study.tell(trial, -math.inf)
        if items:
            yield items
            scores = compute_tuning_scores(items, select, results_directory)
            for (study, trial), item in zip(
                pending_trials, items[len(items) - len(pending_trials) :], strict=True
            ):
                study.tell(trial, scores[item.entry.cell.id])


def _suggest_value(
    trial: "optuna.Trial", name: str, value_range: Range | list[Any], initial_item: ExperimentItem
) -> object:
    """Sample the setting `name` from `value_range`, as an integer if it is one in `initial_item`."""
    if isinstance(value_range, list):
        # Sample an index, since Optuna's categorical choices cannot be lists.
        return value_range[trial.suggest_categorical(name, range(len(value_range)))]
    if isinstance(initial_item.entry.cell.settings[name], int):
        return trial.suggest_int(name, int(value_range.low), int(value_range.high), log=value_range.log)
    sample = trial.suggest_float(name, value_range.low, value_range.high, log=value_range.log)
    rounded = float(f"{sample:.3g}")  # short enough to read and type
    return min(max(rounded, value_range.low), value_range.high)
