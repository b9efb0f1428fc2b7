"""Settings that several bonuses have. A bonus's `Config` extends them."""

from dataclasses import dataclass
from typing import Annotated

from curiobench.algos.declarations import Only
from curiobench.algos.settings import Count, EpisodeSteps, NonNegative, PerSeed, Positive, Presets


@dataclass(frozen=True)
class NetworkSettings:
    """Settings of a bonus that trains networks."""

    feature_size: Annotated[Count, Only(pixels=False)] = 16
    """Features of a vector observation. Frames have 288."""
    width: Count = 32
    """Hidden units in each of the bonus's networks."""
    learning_rate: PerSeed[NonNegative] = 1e-3
    """Learning rate of Adam."""


NETWORK_PRESETS: Presets = {"atari": dict(width=256), "minigrid": dict(learning_rate=5e-3)}


@dataclass(frozen=True)
class CountSettings:
    """Settings of a bonus that counts visits."""

    resolution: Annotated[Positive, Only(pixels=False, binary_features=False)] = 0.5
    """Width, in standard deviations, of the bins within which vectors count as one state."""
    memory_size: EpisodeSteps = 30_000
    """The most steps of an episode that are remembered. The default is the task's time limit."""
