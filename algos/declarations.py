"""Types with which an algorithm or bonus file declares its resource use, and when its settings apply."""

from dataclasses import dataclass

from curiobench.algos.settings import FrameEncoder


@dataclass(frozen=True)
class Workload:
    """The size of one seed's work, from which stacks, memory and compiling are planned.

    A file's `workload(config)` returns one. A file without that function gets these small defaults.
    """

    rollout_steps: int = 16
    updates: float = 1.0  # gradient steps for each rollout
    batch_size: int = 0  # samples in one gradient step, if not the whole rollout
    hidden: tuple[int, ...] = (64, 64)
    encoder: FrameEncoder = "nature"
    lstm_size: int = 0
    buffer_size: int = 0  # transitions in a replay
    replayed: int = 0  # observations that one gradient step reads from it
    first_update: int = 0  # the steps before the first gradient step, if more than one rollout
    value_heads: int = 1
    remembered: int = 0  # items that a bonus stores for each environment
    item_size: int = 0  # features in each item, if it is an embedding and not one number
    compared: int = 0  # stored items that a bonus compares each step with
    population: bool = False  # whether each environment has weights of its own


class Only:
    """Marks a setting, as in `Annotated[Count, Only(recurrent=True)]`, that matters only in some cells.

    Each keyword names another setting, `reward`, or an attribute of the task. It gives the value that this must
    have, a tuple of such values, or whether it must be true.
    """

    def __init__(self, **conditions: object) -> None:
        self.conditions = conditions
