"""Classic control. The tensor back end has their equations in `backends/classic_dynamics.py`."""

import math
from dataclasses import dataclass, replace

from curiobench.envs.tasks.task import Axis, Task


@dataclass(frozen=True)
class ClassicTask(Task):
    backends: tuple[str, ...] = ("envpool", "tensor")

    family, title = "classic", "Classic control"
    tensor_simulator = "tensor:TensorSimulator"
    frames_per_second = 50
    envpool_package, envs_per_thread = "classic_control", 512


_CARTPOLE = ClassicTask(
    "CartPole-v1",
    (4,),
    500,
    threshold=475,
    worst=8,
    random=22,
    success="truncated",
    axes=(Axis("position", (0,), -2.4, 2.4), Axis("angle", (2,), -0.21, 0.21)),
)
_MOUNTAIN_CAR = ClassicTask(
    "MountainCar-v0",
    (2,),
    200,
    threshold=-110,
    worst=-200,
    random=-200,
    success="terminated",
    axes=(Axis("position", (0,), -1.2, 0.6), Axis("velocity", (1,), -0.07, 0.07)),
    position=0,
    idle_action=1,
)
_PENDULUM = ClassicTask(
    "Pendulum-v1",
    (3,),
    200,
    continuous=True,
    threshold=-200,  # Gymnasium defines none; a good controller averages about -150
    worst=-3255,
    random=-1230,
    axes=(Axis("angle", (1, 0), -math.pi, math.pi), Axis("speed", (2,), -8, 8)),
)
CLASSIC_TASKS = [
    replace(_CARTPOLE, name="CartPole-v0", time_limit=200, threshold=195),
    _CARTPOLE,
    ClassicTask(
        "Acrobot-v1",
        (6,),
        500,
        threshold=-100,
        worst=-500,
        random=-499,
        idle_action=1,
        success="terminated",
        axes=(Axis("shoulder", (1, 0), -math.pi, math.pi), Axis("elbow", (3, 2), -math.pi, math.pi)),
    ),
    _MOUNTAIN_CAR,
    replace(
        _MOUNTAIN_CAR,
        name="MountainCarContinuous-v0",
        time_limit=999,
        continuous=True,
        threshold=90,
        worst=-100,
        random=-33,
        idle_action=None,
    ),
    replace(_PENDULUM, name="Pendulum-v0"),
    _PENDULUM,
]
