"""A `PerSeed` setting in a user's file applies to seeds, also when a stack has as many environments."""

import copy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos import state
from curiobench.algos.runtime.per_seed_tensor import PerSeedTensor
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import make_job

GAMMA = torch.tensor([0.25, 0.5, 0.75])
VALUES = torch.linspace(0.1, 1, 18).view(3, 2, 3)
EXPRESSIONS = [
    "gamma * values",
    "values * gamma",
    "values / gamma - gamma / values",
    "(1 - gamma) * gamma.exp() * torch.tensor(2.0) * values",
    "gamma**values + values**gamma + 2**gamma * values",
    "values.clamp(max=gamma)",
    "torch.where(values < gamma, gamma, values)",
    "torch.lerp(values, 2 * values, gamma)",
    "values.clone().mul_(gamma)",
    "torch.minimum(values, copy.deepcopy(gamma))",
]
BONUS_TEMPLATE = """
from dataclasses import dataclass
import torch
from curiobench.algos.settings import PerSeed

@dataclass(frozen=True)
class Config:
    amount: PerSeed[float] = 1.0

EPISODIC = True

class Bonus({base}):
    def __init__(self, config, _):
        super().__init__()
        self.amount = config.amount

    def __call__(self, obs, action, next_obs, first):
        return self.amount * torch.ones(first.shape), {{}}
"""


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_elementwise_operations_align_with_seed_axis(expression):
    namespace = dict(torch=torch, copy=copy, values=VALUES)
    actual = eval(expression, namespace | dict(gamma=GAMMA.as_subclass(PerSeedTensor)))
    assert type(actual) is torch.Tensor
    assert_close(actual, eval(expression, namespace | dict(gamma=GAMMA.view(3, 1, 1))))


def test_operand_without_seed_axis_is_rejected():
    with pytest.raises(ValueError, match=r"3 seeds .* shape \[2, 3\]"):
        GAMMA.as_subclass(PerSeedTensor) * VALUES[0]


def test_policy_copy_for_evaluation_keeps_alignment():
    policy = state.copy_with_tensors({"gamma": GAMMA.as_subclass(PerSeedTensor)}, {"gamma": GAMMA.flip(0)})
    assert_close(policy["gamma"] * VALUES, GAMMA.flip(0).view(3, 1, 1) * VALUES)


@pytest.mark.parametrize("base_class", ["object", "torch.nn.Module"])
def test_swept_bonus_setting_applies_per_seed(base_class, tmp_path):
    Path(tmp_path, "constant.py").write_text(BONUS_TEMPLATE.format(base=base_class))
    settings = dict(bonus="constant.py", backend="tensor", num_envs=3, rollout_steps=2)
    specs = [resolve_cell("a2c", "CartPole-v1", settings | dict(amount=x), tmp_path) for x in GAMMA.tolist()]
    agent = Agent(make_job([(spec, 0) for spec in specs]))
    assert_close(next(agent.iterate_updates())["raw_bonus"], GAMMA)
