"""Builds environments on any back end."""

import pkgutil

from torch import Tensor

from curiobench.envs.contract import Envs, Simulator
from curiobench.envs.host_device_transfer import HostDeviceBridge
from curiobench.envs.tasks.task import Task


def make_envs(
    task: Task, backend: str, keys: Tensor, threads: int = 1, render: bool = False, coded: bool = False
) -> Envs:
    """Create one environment for each of the `[seeds, envs]` `keys`, with its tensors on their device."""
    simulator_class = pkgutil.resolve_name(task.get_simulator_name(backend))
    simulator: Simulator = (
        simulator_class(task, keys)
        if simulator_class.on_device
        else simulator_class(task, keys, threads, render)
    )
    if not (simulator.on_device or keys.is_cpu):
        simulator = HostDeviceBridge(simulator, keys.device)
    return Envs(task, simulator, keys, coded)
