"""Uniformly random actions: the baseline that every other algorithm must exceed."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from curiobench.algos.declarations import Workload
from curiobench.algos.distributions import uniform_action
from curiobench.algos.settings import Count, Presets
from curiobench.algos.stack import Metrics, Stack


@dataclass(frozen=True)
class Config:
    num_envs: Count = 16
    """Environments for each seed."""
    rollout_steps: Count = 16
    """Steps in each environment between reports to the harness."""


PRESETS: Presets = {"classic": dict(steps=25_000), "atari": dict(num_envs=4)}

TAKES_BONUS = False
CODED_OBS = True


def workload(config: Config) -> Workload:
    return Workload(config.rollout_steps, hidden=(), encoder="flat")


class Policy:
    def __init__(self, config: Config, stack: Stack) -> None:
        self.spaces = stack.spaces

    def __call__(self, obs: Tensor, noise: Tensor) -> Tensor:
        return uniform_action(self.spaces, noise)


def train(config: Config, stack: Stack, policy: Policy) -> Iterator[Metrics]:
    collect = stack.rollout(policy, config.rollout_steps)
    while True:
        collect()
        yield {}
