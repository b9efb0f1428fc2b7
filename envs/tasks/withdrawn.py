"""Refuses EnvPool's tasks that fail the conformance test, which re-derives withdrawn_tasks.csv."""

import csv
import functools
from fnmatch import fnmatchcase
from pathlib import Path

from curiobench.envs.tasks.envpool import EnvPoolTask, get_aliases
from curiobench.envs.tasks.task import EnvError, Task

_REASONS = {
    "start": "cannot start, since it does not find its level files",
    "seed": "ignores its seed, so evaluation would replay the training episodes",
    "reward": "gives different rewards from the reference package",
}


@functools.cache
def read_faults() -> dict[str, str]:
    """Map each glob pattern of canonical ids to the first check that those tasks fail."""
    with Path(__file__).with_name("withdrawn_tasks.csv").open(encoding="utf-8") as file:
        return {row["task"]: row["fault"] for row in csv.DictReader(file)}


def get_fault(canonical_id: str) -> str | None:
    """Return the first conformance check that the task `canonical_id` fails, or None."""
    return next(
        (fault for pattern, fault in read_faults().items() if fnmatchcase(canonical_id, pattern)), None
    )


def describe_withdrawal(name: str) -> str | None:
    """Return the reason that the EnvPool task `name` is withdrawn, or None if it is not."""
    fault = get_fault(get_aliases(name)[0])
    return fault and f"{name} is withdrawn: EnvPool's implementation {_REASONS[fault]}"


def check_offered(task: Task) -> None:
    """Raise EnvError if `task` is withdrawn.

    Only training calls this, so that a stored policy for a withdrawn task can still be evaluated.
    """
    if isinstance(task, EnvPoolTask) and (reason := describe_withdrawal(task.name)):
        raise EnvError(reason)
