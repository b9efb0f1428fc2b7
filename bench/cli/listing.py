"""Formats the output of `curiobench list`."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.experiment.toml_files import list_suites
from curiobench.bench.input_errors import InputError, normalize_name
from curiobench.bench.plugins import loader
from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.registry import TASKS
from curiobench.envs.tasks.withdrawn import describe_withdrawal

_SUMMARIES = {
    ("algorithm", "icm"): "a2c with the hybrid reward and the ICM bonus.",
    ("bonus", "shuffled"): "The control: ICM's bonuses, paid for the wrong transitions.",
}


def format_listing(text: str) -> list[str]:
    """Return the usable tasks whose id or family contains `text`, as a block of text for each family.

    If `text` is empty, return an overview, which does not import EnvPool.
    """
    if not text:
        titles = [*(family.title for family in envpool.FAMILIES.values()), "Gymnasium"]
        other_families = _format_block(
            "Other families, whose tasks `curiobench list FAMILY` shows", ", ".join(titles)
        )
        return [*_format_plugins_and_suites(), *_format_builtin_tasks(), other_families]
    lines: list[str] = []
    rejection_reasons: list[str] = []
    for title, names in _group_tasks_by_family().items():
        matches = [
            name
            for name in names
            if normalize_name(text) in f"{normalize_name(title)} {normalize_name(name)}"
        ]
        reasons = dict(zip(matches, _find_rejection_reasons(matches), strict=True))
        rejection_reasons += filter(None, reasons.values())
        if usable_names := [name for name, reason in reasons.items() if reason is None]:
            lines.append(_format_block(title, " ".join(usable_names)))
    if not lines:
        raise InputError(
            rejection_reasons[0] if rejection_reasons else f"no task or family has {text!r} in its name"
        )
    return lines


def _find_rejection_reasons(names: list[str]) -> list[str | None]:
    """Return, for each of the task `names` of one family, why `train` rejects it, or None."""
    if not names or names[0] in TASKS:
        return [None] * len(names)
    if names[0] not in envpool.list_registered_tasks():
        return list(map(_find_load_error, names))
    # EnvPool loads a family as one library, which may lack a system dependency, as Procgen may lack Qt.
    load_error = _find_load_error(names[0])
    return [describe_withdrawal(name) or load_error for name in names]


def _find_load_error(name: str) -> str | None:
    """Return why the task `name` cannot be loaded, or None."""
    try:
        traceback = find_task(name, None).error
    except InputError as error:
        return str(error)
    return traceback and f"cannot use {name!r}: {traceback.splitlines()[-1]}"


def _format_plugins_and_suites() -> Iterator[str]:
    """Yield lines that list the algorithms, bonuses and suites with their summaries."""
    for title, kind, names in (
        ("Algorithms", "algorithm", loader.ALGORITHMS),
        ("Bonuses", "bonus", loader.BONUSES),
    ):
        yield title
        for name in names:
            summary = _SUMMARIES.get((kind, name)) or loader.get_summary(loader.find_plugin(kind, name))
            yield f"  {name:26}{summary}"
    yield "Suites"
    for name, path in list_suites().items():
        yield f"  {name:26}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}"


def _format_builtin_tasks() -> Iterator[str]:
    """Yield a block for each family of built-in tasks, abbreviating numbered tasks to a range."""
    for title, family in itertools.groupby(TASKS.values(), lambda task: task.title):
        names = [task.name for task in family]
        is_numbered = len({name.rstrip("0123456789") for name in names}) == 1
        yield _format_block(title, f"{names[0]} to {names[-1]}" if is_numbered else " ".join(names))


def _format_block(title: str, text: str) -> str:
    return f"{title}\n{textwrap.indent(textwrap.fill(text, 100, break_on_hyphens=False), '  ')}"


def _group_tasks_by_family() -> dict[str, list[str]]:
    """Return the names of all single-player tasks by family title."""
    import gymnasium

    families, envpool_tasks = defaultdict(list), envpool.list_registered_tasks()
    for task in TASKS.values():
        families[task.title].append(task.name)
    for name, (package, player_count) in envpool_tasks.items():
        if player_count == 1:
            families[envpool.FAMILIES[package].title].append(name)
    families["Gymnasium"] = [name for name in gymnasium.registry if name not in TASKS | envpool_tasks]
    return families
