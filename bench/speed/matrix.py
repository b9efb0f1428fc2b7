"""Expands the options of `curiobench speed` into the cases to measure."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from curiobench.algos.settings import Count, Positive
from curiobench.bench.experiment.expansion import expand_experiment
from curiobench.bench.experiment.options import Hardware
from curiobench.bench.experiment.training_spec import TrainingSpec
from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins.metadata import read_metadata

Work = Literal["simulator", "acting", "training"]
MAX_ROWS = 1000


@dataclass(frozen=True)
class Matrix(Hardware):
    """Giving any of the lists measures their product in place of the default matrix."""

    algo: tuple[str, ...] = ()
    """Algorithms (a2c if none is given)."""
    env: tuple[str, ...] = ()
    """Tasks (CartPole-v1)."""
    backend: tuple[str, ...] = ()
    """Back ends (the task's default)."""
    reward: tuple[str, ...] = ()
    """Rewards (the algorithm's own)."""
    seeds: tuple[Count, ...] = ()
    """Numbers of seeds (16; on Atari, 2)."""
    num_envs: tuple[Count, ...] = ()
    """Environments for each seed (the preset's)."""
    work: tuple[Work, ...] = ()
    """What to time: simulator, acting, training (all three)."""
    repeats: Count = 5
    """Measurements for each row."""
    seconds: Positive = 0.4
    """The least length of one measurement."""


@dataclass(frozen=True)
class Case:
    work: Work
    training_spec: TrainingSpec
    seeds: int
    hardware: Hardware
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def simulator_key(self) -> tuple[object, ...]:
        """The values that determine the speed of the simulator alone."""
        cell = self.training_spec.cell
        is_compiled = self.hardware.compile == "on" and cell.backend == "tensor"
        return (
            cell.env,
            self.training_spec.task.obs_shape,
            cell.backend,
            self.seeds,
            self.training_spec.num_envs,
            is_compiled,
        )


def list_cases(matrix: Matrix, settings: Mapping[str, Any], precision: str) -> list[Case]:
    """Return the cases of `matrix`, or of matrix.toml by default, without duplicate simulator cases."""
    axes = ("algo", "env", "backend", "reward", "seeds", "num_envs")
    blocks = [{axis: values for axis in axes if (values := getattr(matrix, axis))}]
    if not blocks[0] and not settings:
        blocks = tomllib.loads(Path(__file__).with_name("matrix.toml").read_text())["block"]
    cases: dict[object, Case] = {}
    for block in blocks:
        for case in _expand_block(block, matrix, settings, precision):
            cases.setdefault(case.simulator_key if case.work == "simulator" else len(cases), case)
    if not cases:
        raise InputError("no row is left to measure")
    return list(cases.values())


def _expand_block(
    block: dict[str, Any], matrix: Matrix, settings: Mapping[str, Any], precision: str
) -> Iterator[Case]:
    """Yield a case for each combination of the lists in `block` and each kind of work."""
    block = {"algo": ["a2c"], "env": ["CartPole-v1"], **block}
    work_kinds = [
        work
        for work in block.pop("work", ("simulator", "acting", "training"))
        if work in (matrix.work or [work])
    ]
    block_compile_mode = block.pop("compile", "off")
    hardware = replace(matrix, compile=block_compile_mode if matrix.compile == "auto" else matrix.compile)
    if math.prod(map(len, block.values())) > MAX_ROWS:
        raise InputError(f"the lists give more than the limit of {MAX_ROWS:,} combinations: shorten them")
    for values in itertools.product(*block.values()):
        arm = dict(zip(block, values, strict=True))
        # Use a step budget that no measurement reaches, to measure the steady-state speed.
        base_settings = {"steps": 10**9, "envs": arm.pop("env")}
        (item,) = expand_experiment("speed", {"arm": [base_settings | arm | dict(settings)]}, {}).items
        if preset := dict(read_metadata(item.training_spec.algorithm).speed_preset):
            (item,) = expand_experiment(
                "speed", {"arm": [base_settings | preset | arm | dict(settings)]}, {}
            ).items
        seed_count = arm.get("seeds", 2 if item.training_spec.task.pixels else 16)
        resolved_settings = {
            name: item.training_spec.cell.settings.get(name, value) for name, value in settings.items()
        }
        for work in work_kinds:
            yield Case(
                work, item.apply_precision(precision).training_spec, seed_count, hardware, resolved_settings
            )
