"""Looks up a ViZDoom task by the name that a user typed."""

from collections.abc import Mapping
from typing import Any

from curiobench.bench.input_errors import InputError, normalize_name
from curiobench.envs.tasks.task import EnvError
from curiobench.envs.tasks.vizdoom import VIZDOOM_REFUSALS, VIZDOOM_TASKS, VizdoomTask


def find_vizdoom_task(name: str, kwargs: Mapping[str, Any]) -> VizdoomTask | None:
    """Return the ViZDoom task `name` with `kwargs` applied, or None if `name` is not a ViZDoom id.

    Raises InputError for an unsupported id or invalid `kwargs`.
    """
    for task_id, reason in VIZDOOM_REFUSALS.items():
        if _matches_id(name, task_id):
            raise InputError(f"{task_id} cannot be used: {reason}")
    try:
        return next(
            (task.apply_kwargs(kwargs) for task in VIZDOOM_TASKS if _matches_id(name, task.name)), None
        )
    except EnvError as error:
        raise InputError(str(error)) from None


def _matches_id(name: str, task_id: str) -> bool:
    return normalize_name(name) in (normalize_name(task_id), normalize_name(task_id.removesuffix("-v1")))
