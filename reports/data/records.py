"""The result format: the records that the harness writes and reports read."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

FORMAT = 3
LOG_POINTS = 100  # the maximum number of rows in a curve
EVALUATION_POINTS = 20  # the number of log points at which the threshold is checked
TRAINING_RETURNS = {"returns": "training"}  # in the protocol of a cell that was imported

Status = Literal["finished", "interrupted", "failed"]
InputKind = Literal["file", "listing", "variable"]


class ResultError(Exception):
    """Results that cannot be read, written or compared. The message names the file or the cause."""


class DiskFullError(ResultError):
    """A write failed for lack of space. The input is valid, so the command can be retried."""


class Scores(Struct, frozen=True, kw_only=True):
    """A task's reference returns. None means that the task does not define the value."""

    threshold: float | None = None  # the mean return that counts as solved
    worst: float | None = None  # the return assigned to a diverged run
    random: float | None = None  # 0 on the normalised scale
    reference: float | None = None  # 1 on the normalised scale: human on Atari, else the task's own threshold


class Axis(Struct, frozen=True):
    """One axis of the grid on which state coverage is counted."""

    name: str
    low: float
    high: float
    bins: int


class Cell(Struct, frozen=True, kw_only=True):
    """One fully resolved training configuration, to be run on any number of seeds."""

    id: str  # safe as a file name; equal ids mean equal settings, steps, protocol and source
    algo: str
    env: str
    family: str  # classic, atari, minigrid, deep_sea or gymnasium
    backend: str
    reward: str  # extrinsic, intrinsic or hybrid
    bonus: str | None  # None with the extrinsic reward; "shuffled" is ICM's control
    steps: int  # the budget of each seed; a run rounds it up to whole updates
    settings: dict[str, Any]  # the algorithm's, the reward's and the bonus's, by flag name
    protocol: dict[str, Any]  # the task's options and evaluation settings
    source: str  # hash of the code that trains it
    curve: Literal["eval_return", "train_return"]  # the column that sample efficiency is read from
    scores: Scores
    code: dict[str, str] = {}  # a hash for each part of that code, such as "bonus mine.py"
    coverage_axes: list[Axis] = []
    pretraining_steps: int = 0  # the steps that its initial weights were trained for
    notes: list[str] = []  # caveats that a report must show, as sentences

    @property
    def shuffled(self) -> bool:
        """Whether it is a control, whose bonuses are permuted across transitions."""
        return self.bonus == "shuffled" or bool(self.settings.get("shuffle_bonus"))

    @property
    def training_only(self) -> bool:
        """Whether it is measured by training returns only: it was imported, or is compared with an imported cell."""
        return TRAINING_RETURNS.items() <= self.protocol.items()


class Entry(Struct, frozen=True, kw_only=True):
    """A cell with its arm, seeds and role in an experiment."""

    arm: str
    cell: Cell
    seeds: list[int]
    swept: dict[str, Any] = {}
    # [select] tries settings on "tuning" entries and reruns the best on fresh seeds as "selected".
    role: Literal["main", "tuning", "selected"] = "main"
    focus: bool = False  # whether this arm is compared with every other


class Manifest(Struct, kw_only=True):
    """The entries that one command requested. The first entry's arm is the baseline."""

    format: int = FORMAT
    name: str
    command: str
    created: float  # Unix time
    entries: list[Entry]
    first_created: float | None = None  # of the earliest command with the same request
    kind: Literal["run", "train"] = "run"
    # The experiment file, relative to the working directory; None for a built-in suite.
    file: str | None = None
    version: str = ""  # hash of the content of that file or suite


class Machine(Struct, frozen=True, kw_only=True):
    cpu: str
    cores: int
    gpu: str | None  # None when the work ran on the CPU
    system: str
    versions: dict[str, str]
    commit: str | None


class Run(Struct, kw_only=True):
    """One seed of one cell."""

    seed: int
    status: Status
    steps: int
    error: str | None = None
    diverged: bool = False  # failed because its weights stopped being finite
    final_return: float | None = None  # mean over new evaluation episodes
    threshold: float | None = None  # the threshold that `solved_at` was confirmed against
    solved_at: int | None = None  # the step of the first policy that reached `threshold` on new episodes
    untrained: bool = False  # it has trainable weights, and they never changed
    episodes: int = 0  # finished in training
    steps_to_first_success: int | None = None
    episodes_to_first_success: int | None = None  # the successful one included
    # bsuite's measure for DeepSea: the episodes until over a tenth of all had succeeded, and if that was in time.
    episodes_to_learn: int | None = None
    learned: bool | None = None
    coverage: float | None = None  # fraction of the grid's bins that were visited
    visited: str = ""  # "0" or "1" for each bin of the grid, the last axis varying fastest
    max_position: float | None = None


class Span(Struct, frozen=True):
    """A continuous interval of training after warm-up, in Unix time, with the steps summed over seeds."""

    start: float
    end: float
    steps: int


class Timings(Struct, kw_only=True):
    """Durations in seconds, summed over a stack's first start and all its resumes."""

    startup: float = 0.0  # building environments and networks
    warmup: float = 0.0  # updates that ran a code path for the first time, including compilation
    evaluation: float = 0.0
    total: float = 0.0  # end to end
    spans: list[Span] = []
    # simulate, act and learn; simulate_and_act where a compiled rollout fuses the two
    split: dict[str, float] = {}


class Input(Struct, frozen=True, kw_only=True):
    """A file, a directory listing or an environment variable that a user's code read in a worker."""

    code: str  # the value in `Cell.code` of the part that read it
    kind: InputKind
    name: str  # a path, or a glob pattern of paths or of variable names
    base: int | None = None  # the index of the code's search path that `name` is relative to, if any
    digest: str  # never the value itself, which may be a secret


class StackRecord(Struct, kw_only=True):
    """The runs that trained together, and the conditions that they shared."""

    format: int = FORMAT
    cell: Cell
    runs: list[Run]
    command: str
    updated: float  # Unix time
    machine: Machine | None = None  # None if no worker ever reported back
    device: str = "cpu"
    compiled: bool = False
    precision: str = "float32"
    threads: int = 1
    concurrent_jobs: int = 1
    # If the stack had several cells: the seeds of each, in order. `timings` covers the whole stack.
    shared_with: dict[str, list[int]] = {}
    timings: Timings = msgspec.field(default_factory=Timings)
    peak_memory_bytes: int = 0
    resumed_at: list[int] = []  # the steps from which it was resumed
    # Device, compile mode and versions before each resume, in the form of `conditions`.
    earlier_conditions: list[dict[str, str]] = []
    episodes_restarted: bool = False  # whether resuming truncated the episodes in progress
    inputs: list[Input] = []
    truncated_at: int | None = None  # a time limit that the task does not declare, if an episode reached it

    @property
    def stack_size(self) -> int:
        return sum(map(len, self.shared_with.values())) or len(self.runs)

    @property
    def conditions(self) -> dict[str, str]:
        """The device, compile mode, precision and versions: they can change rounding, but not the cell's identity."""
        versions = self.machine.versions if self.machine else {}
        return {
            "device": self.device,
            "compile mode": str(self.compiled),
            "precision": self.precision,
            **versions,
        }


class SpeedRow(Struct, kw_only=True):
    """One line of `curiobench speed`. Speeds are steps per second over all seeds and workers."""

    work: Literal["simulator", "acting", "training"]
    algo: str | None  # None for the simulator alone
    reward: str
    env: str
    backend: str
    seeds: int
    num_envs: int
    compiled: bool
    precision: str
    workers: int
    settings: dict[str, Any] = {}  # those that differ from the presets
    repeats: list[float]
    startup_seconds: float
    warmup_seconds: float
    split: dict[str, float]  # fractions of the time, keyed like Timings.split
    peak_memory_bytes: int  # summed over workers
    share_of_ceiling: float | None = None  # median over the median of the simulator alone, same shape


class SpeedRecord(Struct, kw_only=True):
    format: int = FORMAT
    command: str
    created: float
    machine: Machine
    rows: list[SpeedRow]


def is_final(run: Run) -> bool:
    """Return whether `run` finished or diverged, so that training it again would give the same result."""
    return run.status == "finished" or run.diverged
