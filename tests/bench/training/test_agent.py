"""An algorithm and an encoder written in single-seed PyTorch."""

import itertools
from pathlib import Path

import pytest

import curiobench
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.plugins import import_graph
from curiobench.bench.training import loop
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job
from curiobench.reports.data import archives

# It never calls `stack.keep`, and samples from the global RNGs of Python, NumPy and torch.
ALGORITHM = """
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    num_envs: int = 4


class Policy(nn.Module):
    def __init__(self, config, stack):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, obs, noise):
        return torch.distributions.Categorical(logits=self.net(obs)).sample()


def train(config, stack, policy):
    optimizer = torch.optim.Adam(policy.parameters(), 0.01)
    baseline = torch.zeros(())
    collect = stack.rollout(policy, 8)
    while True:
        batch = collect()
        score = -batch.next_obs[..., 2].abs() * (1 + random.random() + np.random.rand())
        baseline = 0.9 * baseline + 0.1 * score.mean()
        log_prob = torch.distributions.Categorical(logits=policy.net(batch.obs)).log_prob(batch.action)
        loss = -(log_prob * (score - baseline)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield {"loss": loss.item()}
"""
ENCODER = """
import math

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, spaces):
        super().__init__()
        self.register_buffer("offset", torch.randn(12))
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(spaces.obs_shape), 12), nn.Dropout(0.5))

    def forward(self, obs):
        return (self.net(obs) + self.offset).tanh()
"""
ADAM = "optimizer = torch.optim.Adam({}.parameters(), 0.01)"
LOOP_HEADER, WITHOUT_OPTIMIZER = "    while True:\n", ALGORITHM.replace(ADAM.format("policy"), "")
ANNEALING = (
    "        optimizer.param_groups[0]['lr'] = random.random() * (1 - stack.steps / stack.budget) / 100\n"
)
WITH_POLICY_OPTIMIZER = WITHOUT_OPTIMIZER.replace(
    "\n    def forward", f"        self.{ADAM.format('self')}\n\n    def forward"
)
VARIANTS = {
    "unmodified": ALGORITHM,
    "annealing": ALGORITHM.replace(LOOP_HEADER, LOOP_HEADER + ANNEALING),
    "late optimizer": WITHOUT_OPTIMIZER.replace(
        LOOP_HEADER, f"    collect()\n    {ADAM.format('policy')}\n{LOOP_HEADER}"
    ),
    "optimizer in policy": WITH_POLICY_OPTIMIZER.replace(" optimizer.", " policy.optimizer."),
    "loop counter": ALGORITHM.replace("while True:", "for count in range(99):"),
}
SMALL_OPTIONS = "--steps 640 --eval-episodes 3 --backend tensor --no-report"


def read_weights_by_seed(results_directory):
    weights_by_seed = {}
    for path in Path(results_directory).glob("cells/*/*.npz"):
        metadata, arrays = archives.read_archive(path)
        for row, seed in enumerate(metadata["seeds"]):
            weights_by_seed[seed] = {name: array[row].tolist() for name, array in arrays.items()}
    assert weights_by_seed
    return weights_by_seed


def matches_recorded_returns(result):
    rows = [command.split()[-2:] for command in result.out.splitlines() if "CartPole" in command]
    return rows and all(recorded == rescored for recorded, rescored in rows)


def test_single_seed_policy_trains_seeds_independently(cli, inline):
    Path("custom.py").write_text(ALGORITHM)
    assert cli(f"train custom.py cartpole --seeds 3 --out all {SMALL_OPTIONS}").status == 0
    assert cli(f"train custom.py cartpole --seeds 1-1 --out one {SMALL_OPTIONS}").status == 0
    assert read_weights_by_seed("all")[1] == read_weights_by_seed("one")[1] != read_weights_by_seed("all")[0]
    assert curiobench.load("all").curves.loss.notna().all()
    assert matches_recorded_returns(cli("eval all --code ."))
    assert curiobench.load_policy("all", 2, code=".")([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_single_seed_resume_is_exact(variant, stacks):
    Path("custom.py").write_text(VARIANTS[variant])
    job = Job(resolve_cell("custom.py", "CartPole-v0", {"steps": 640, "backend": "tensor"}), (3,))
    for results_directory, stop_after in [("uninterrupted", None), ("resumed", 7), ("resumed", None)]:
        poll_counter = itertools.count(1)
        list(
            loop.train_stack(
                job,
                Path(results_directory),
                lambda polls=poll_counter, limit=stop_after: next(polls) == limit,
            )
        )
    assert read_weights_by_seed("resumed") == read_weights_by_seed("uninterrupted")
    assert bool(stacks("resumed")[0].resumed_at) == (variant != "loop counter")


def test_invalid_policy_fails_before_training(cli, inline, stacks):
    Path("custom.py").write_text(ALGORITHM.replace(".sample()", ".sample()[0]"))
    result = cli(f"train custom.py cartpole --seeds 1 --out out {SMALL_OPTIONS}")
    assert result.status == 1
    assert "failed validation before training" in result.err and "shape [2], expected [1, 2]" in result.err
    assert stacks()[0].runs[0].steps == 0


@pytest.mark.parametrize(
    "arguments", ["ppo --bonus icm", "dqn --bonus noveld --learning-starts 100", "a2c --recurrent"]
)
def test_encoder_trains_independently_per_seed(cli, inline, arguments):
    Path("net.py").write_text(ENCODER)
    algo, _, flags = arguments.partition(" ")
    command = f"train {algo} cartpole {flags} --encoder net.py {SMALL_OPTIONS}"
    assert cli(f"{command} --seeds 2 --out both").status == 0
    assert cli(f"{command} --seeds 1-1 --out one").status == 0
    assert cli(f"{command} --seeds 1-1 --learning-rate 0 --out untrained").status == 0
    stacked, single, untrained = (
        read_weights_by_seed(name)[1]["encoder.own.weights"] for name in ("both", "one", "untrained")
    )
    assert stacked == pytest.approx(single, abs=1e-4) and single != pytest.approx(untrained, abs=1e-3)
    assert matches_recorded_returns(cli("eval both --code ."))
    assert "--code" in cli("eval both").err


def test_encoder_accepts_frames_and_applies_to_bonus():
    Path("net.py").write_text(ENCODER)
    agent = Agent(
        Job(resolve_cell("a2c", "Pong-v5", {"encoder": "net.py", "bonus": "icm", "num_envs": 2}), (0,))
    )
    assert next(agent.iterate_updates())["forward_loss"].isfinite()
    assert agent.policy.encoder.size == agent.stack.rewards.bonus.encoder.size == 12


def test_editing_encoder_changes_cell_id(cli):
    ids = set()
    for text in (ENCODER, ENCODER.replace("tanh", "relu")):
        Path("net.py").write_text(text)
        import_graph.clear_source_caches()
        ids.add(resolve_cell("ppo", "CartPole-v1", {"encoder": "net.py"}).cell.id)
    assert len(ids) == 2
    Path("net.py").write_text("class Net: ...")
    assert "defines no Encoder" in cli("train ppo cartpole --encoder net.py").err
