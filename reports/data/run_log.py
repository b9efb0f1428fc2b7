"""The training episodes of one external run, independent of the file format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

STABLE_BASELINES, CLEANRL = "Stable-Baselines3", "CleanRL"


class Episode(NamedTuple):
    end_step: int  # summed over the run's environments
    end_time: float  # Unix time, without the downtime before each resume
    episode_return: float
    length: float


@dataclass(frozen=True)
class RunLog:
    """Steps and lengths are in the logged unit, which on Atari can be frames."""

    path: Path
    library: str
    start_time: float  # 0 if the log has no metadata
    episodes: list[Episode]  # sorted by end_step
    env_id: str | None
    hyperparameters: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
