"""Migrates records of earlier formats in memory. The files are not modified."""

from curiobench.reports.data.records import Cell, Manifest, StackRecord

# The settings that each format added: those of the harness, and those of each learner.
_NEW_IN_FORMAT_2 = (
    {"encoder", "frame_size", "preprocessing", "action_subset"},
    {
        "a2c": {"optimizer", "recurrent", "lstm_size", "standardize_frames"},
        "reinforce": {"optimizer", "optimizer_epsilon"},
    },
)
_NEW_IN_FORMAT_3 = (
    {
        "tv_remote",
        "shuffle_bonus",
        "center_bonus",
        "bonus_scale",
        "final_bonus_weight",
        "normalize_reward",
        "env_kwargs",
    },
    {
        "a2c": {"shared", "value_heads", "intrinsic_gamma"},
        "ppo": {
            "shared",
            "value_heads",
            "intrinsic_gamma",
            "recurrent",
            "lstm_size",
            "sequence_length",
            "standardize_frames",
        },
    },
)


def migrate_record(record: Manifest | StackRecord) -> None:
    """Update `record` in place from `record.format` to the current format."""
    for cell in [entry.cell for entry in record.entries] if isinstance(record, Manifest) else [record.cell]:
        if record.format < 2:
            _prefix_bonus_settings(cell, *_NEW_IN_FORMAT_2)
        if record.format < 3:
            _prefix_bonus_settings(cell, *_NEW_IN_FORMAT_3)
            _mark_unsolvable_levels(cell)
    if record.format < 3 and isinstance(record, Manifest) and record.command.startswith("curiobench train "):
        record.kind = "train"


def _mark_unsolvable_levels(cell: Cell) -> None:
    """Set `solvable_levels` in `cell.protocol`. Up to format 2, MultiRoom used EnvPool's levels unfiltered."""
    if cell.env.startswith("MiniGrid-") and cell.backend == "envpool":
        cell.protocol["solvable_levels"] = "MultiRoom" not in cell.env
        if not cell.protocol["solvable_levels"]:
            cell.notes.append(
                f"These runs of {cell.env} include levels that cannot be solved, which caps their scores."
            )


def _prefix_bonus_settings(
    cell: Cell, harness_settings: set[str], settings_by_learner: dict[str, set[str]]
) -> None:
    """Prefix `bonus_` to the settings of a user's bonus whose names the harness or the learner now uses."""
    if str(cell.bonus).endswith(".py") and not cell.algo.endswith(".py"):
        for name in sorted(
            (harness_settings | settings_by_learner.get(cell.algo, set())) & cell.settings.keys()
        ):
            cell.settings[f"bonus_{name}"] = cell.settings.pop(name)
