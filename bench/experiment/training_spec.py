"""`TrainingSpec`: a cell, with the task, plugins and code that a worker needs to train it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from curiobench.algos.declarations import Workload
from curiobench.bench.experiment.options import CELL_OPTIONS, Execution
from curiobench.bench.experiment.settings import get_field_types
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.import_graph import Source
from curiobench.bench.plugins.loader import Plugin
from curiobench.bench.plugins.metadata import PluginMetadata, read_metadata
from curiobench.bench.plugins.user_code import UserCode
from curiobench.envs.tasks.task import Task
from curiobench.reports.data.records import Cell

REWARDS_MODULE = "runtime.bonus_rewards"  # the module in `algos` whose settings every bonus has
RESERVED = {
    "algo",
    "env",
    "envs",
    "label",
    "out",
    "seeds",
    "sweep",
    *CELL_OPTIONS,
    *get_field_types(Execution),
}


@dataclass(frozen=True)
class TrainingSpec:
    cell: Cell
    task: Task
    algorithm: Plugin
    bonus: Plugin | None
    encoder: Plugin | None = None  # a user's, for the learner and the bonus
    builtin_sources: frozenset[Source] = frozenset()  # the modules that the cell's source hash covers
    user_code: tuple[UserCode, ...] = ()
    num_envs: int = 1
    coded_obs: bool = False  # whether the algorithm takes observations as the codes of a codebook
    workload: Workload = field(default_factory=Workload)
    bonus_workload: Workload | None = None
    accepted_settings: frozenset[str] | None = None  # None if a user's file failed to load
    per_seed_settings: frozenset[str] = (
        frozenset()
    )  # the settings that may differ between the rows of a stack
    inapplicable_settings: Mapping[str, str] = field(default_factory=dict)  # why each has no effect
    error: str | None = None  # the traceback of a user's file that failed to load, which fails the cell
    start_policies: Mapping[int, Path] = field(default_factory=dict)  # the initial policy file, by seed

    @property
    def built_in(self) -> bool:
        """Whether the algorithm, the bonus and the encoder are all built in."""
        return all(plugin.built_in for plugin in (self.algorithm, self.bonus, self.encoder) if plugin)

    @property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that must be equal in all rows of a stack."""
        return {
            name: value for name, value in self.cell.settings.items() if name not in self.per_seed_settings
        }


def get_reward_metadata() -> PluginMetadata:
    """Return the metadata of `REWARDS_MODULE`, which declares the settings common to all bonuses."""
    return read_metadata(loader.get_builtin_plugin(REWARDS_MODULE, REWARDS_MODULE))


def get_bonus_setting_names(bonus: PluginMetadata, algorithm: PluginMetadata) -> dict[str, str]:
    """Map each `Config` field of `bonus` to its setting name: the field name, or `bonus_NAME` on a collision."""
    used_names = {
        *RESERVED,
        *get_field_types(algorithm.config),
        *get_field_types(get_reward_metadata().config),
    }
    return {name: f"bonus_{name}" if name in used_names else name for name in get_field_types(bonus.config)}
