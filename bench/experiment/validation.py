"""Validates the items that an experiment expands to: their settings, step budgets and labels."""

import unicodedata
from collections.abc import Set

from curiobench.bench.experiment.experiment_spec import ExperimentItem
from curiobench.bench.experiment.options import CELL_OPTIONS, Execution
from curiobench.bench.experiment.setting_aliases import make_unknown_setting_error
from curiobench.bench.experiment.settings import get_field_types
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError

ARM_KEYS = {"algo", "envs", "label", "seeds", "sweep", "ranges"}  # define an arm, and are not cell settings
_TOP_LEVEL_KEYS = {"arm", "extends", "focus", "select", "search"}


def check_keys_are_known(keys: Set[str], items: list[ExperimentItem], is_reward_set: bool) -> None:
    """Raise InputError if one of `keys` is misplaced, or is a setting of none of `items`.

    If `is_reward_set`, bonus settings are allowed even where that reward is extrinsic.
    """
    flag_only_keys = {"out", *get_field_types(Execution)}
    if misplaced_keys := keys & flag_only_keys:
        key = min(misplaced_keys)
        raise InputError(f"{key} is not for files: give it as --{key.replace('_', '-')}")
    if "extends" in keys:
        raise InputError("extends belongs at the top of the file, before any [[arm]]")
    known_keys, used_keys = set(ARM_KEYS), {*ARM_KEYS, *CELL_OPTIONS}
    for item in items:
        if item.training_spec.accepted_settings is None:
            return
        known_keys |= item.training_spec.accepted_settings
        used_keys |= item.training_spec.cell.settings.keys()
    if "focus" in keys - known_keys:
        raise InputError('focus belongs at the top of the file, before any [[arm]], as in focus = "My label"')
    if unknown_keys := keys - known_keys:
        candidates = sorted(known_keys | flag_only_keys | _TOP_LEVEL_KEYS)
        raise make_unknown_setting_error("setting", min(unknown_keys), candidates)
    if not is_reward_set and (unused_keys := keys - used_keys):
        raise InputError(f"{min(unused_keys)} belongs to a bonus: set the reward to hybrid or intrinsic")


def check_settings_have_effect(keys: Set[str], training_specs: list[TrainingSpec]) -> None:
    """Raise InputError if one of `keys` affects none of `training_specs`, since it would only mislabel them."""
    for key in sorted(keys):
        matching_specs = [spec for spec in training_specs if key in spec.cell.settings]
        if not all(key in spec.inapplicable_settings for spec in matching_specs):
            continue
        for spec in matching_specs:
            if reason := spec.inapplicable_settings[key]:
                cell = spec.cell
                raise InputError(f"{key} has no effect {reason} ({cell.algo} on {cell.env}): leave it out")


def check_step_budget(training_spec: TrainingSpec) -> None:
    """Raise InputError if the cell's `steps` end before the learner's first update."""
    cell, first_update = training_spec.cell, training_spec.workload.first_update
    if cell.steps < first_update:
        raise InputError(
            f"{cell.algo} on {cell.env} would learn nothing in {cell.steps:,} steps, as its first update comes after"
            f" {first_update:,}: raise steps, or let it start sooner, as with --learning-starts"
        )


def deduplicate_items(items: list[ExperimentItem]) -> list[ExperimentItem]:
    """Return `items` without duplicates. Raises InputError for an invalid label, or one that two arms share."""
    unique_items: dict[object, ExperimentItem] = {}
    for item in items:
        entry = item.entry
        if not entry.arm or any(unicodedata.category(character) == "Cc" for character in entry.arm):
            raise InputError(f"a label must be one line of text, not {entry.arm!r}")
        key = entry.arm, entry.cell.env, entry.cell.backend, repr(entry.swept)
        first_item = unique_items.setdefault(key, item)
        if (first_item.entry, first_item.init_from) != (entry, item.init_from):
            raise InputError(
                f"two arms on {entry.cell.env} are both called {entry.arm!r}: give each its own label"
            )
    return list(unique_items.values())
