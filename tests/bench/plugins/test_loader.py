"""Loading users' algorithm, bonus and environment files."""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import pytest
from pandas.testing import assert_frame_equal

from curiobench import load
from curiobench.bench.plugins import loader

SHORT_RUN_FLAGS = (
    "--steps 256 --num-envs 4 --rollout-steps 8 --hidden 8 --eval-episodes 2 --seeds 2 --no-report"
)
MODULE_BONUS = """
from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass
class Config:
    level: float = 1.0
    gamma: float = 0.0


class Bonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()
        self.value = config.level + config.gamma

    def forward(self, obs, action, next_obs):
        return torch.full((len(obs),), self.value)
"""
CORRIDOR = """
import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return self.position, 2.0, self.position == 3, False, {}

    def render(self):
        return np.full((9, 31, 3), 80 * self.position, np.uint8)


gymnasium.register("Corridor-v0", Corridor)
"""


@pytest.fixture
def corridor_path():
    Path("study").mkdir()
    Path("study/corridor.py").write_text(CORRIDOR)
    Path("study/test.toml").write_text(
        "backend = 'gymnasium'\nenvs = ['corridor:Corridor-v0', 'CartPole-v1']\n[[arm]]\nalgo = 'icm'"
    )
    yield Path("study/corridor.py")
    sys.modules.pop("corridor", None)
    gymnasium.registry.pop("Corridor-v0", None)


@pytest.mark.parametrize("algo", ["random", "random_search", "reinforce", "dqn", "a2c", "ppo"])
def test_copied_algorithm_matches_builtin(cli, inline, curves, algo):
    Path("custom.py").write_text(loader.find_plugin("algorithm", algo).source.text)
    flags = "--steps 300 --seeds 1 --eval-episodes 1 --no-report" + " --learning-starts 100" * (algo == "dqn")
    assert cli(f"train {algo} CartPole-v0 {flags} --out builtin").status == 0
    assert cli(f"train ./custom.py CartPole-v0 {flags} --out copy").status == 0
    assert_frame_equal(*(curves(name).drop(columns=["cell", "arm", "label"]) for name in ("copy", "builtin")))


def test_copied_bonus_matches_builtin(cli, inline, curves):
    Path("custom.py").write_text(loader.find_plugin("bonus", "rnd").source.text)
    for bonus in ("rnd", "./custom.py"):
        assert cli(f"train a2c CartPole-v0 {SHORT_RUN_FLAGS} --bonus {bonus} --width 5 --out out").status == 0
    expected, actual = (curve.raw_bonus.tolist() for _, curve in curves("out").groupby("arm"))
    assert actual == expected


def test_module_bonus_settings_can_be_swept(cli, inline, curves):
    Path("custom.py").write_text(MODULE_BONUS)
    Path("test.toml").write_text(
        "envs = 'cartpole'\n[[arm]]\nalgo = 'a2c'\nbonus = 'custom.py'\nsweep = { level = [2, 3] }"
    )
    assert cli(f"run test.toml {SHORT_RUN_FLAGS} --gamma 0.25 --bonus-gamma 0.5 --out out").status == 0
    assert curves("out").raw_bonus.unique().tolist() == [2.5, 3.5]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (MODULE_BONUS + "1 / 0  # here", "1 / 0  # here"),
        (MODULE_BONUS + "def here(:", "def here(:"),
        (MODULE_BONUS + "raise SystemExit('here')", "raise SystemExit('here')"),
        (MODULE_BONUS.replace("self.value)", "self.here)"), "self.here)"),
    ],
    ids=["import", "syntax", "exit", "run"],
)
def test_bonus_error_fails_only_its_cells_with_traceback(cli, inline, text, line):
    Path("custom.py").write_text(text)
    Path("test.toml").write_text(
        "envs = 'cartpole'\nalgo = 'a2c'\nbonus = 'custom.py'\n[[arm]]\n[[arm]]\nreward = 'hybrid'\nlevel = 2"
    )
    result = cli(f"run test.toml {SHORT_RUN_FLAGS} --out out")
    assert result.status == 1 and 'custom.py", line' in result.err and line in result.err
    assert load("out").runs.status.tolist() == ["finished"] * 2 + ["failed"] * 2

    Path("custom.py").write_text(MODULE_BONUS)
    result = cli(f"run test.toml {SHORT_RUN_FLAGS} --out out")
    assert result.status == 0 and "with 2 left to train" in result.err


def test_report_does_not_execute_failed_algorithm(cli, inline):
    Path("custom.py").write_text("open('ran', 'w').close()\n1 / 0")
    assert cli("train custom.py cartpole --out out --no-report").status == 1
    Path("ran").unlink()
    assert cli("report out").status == 0 and not Path("ran").exists()
    assert "ZeroDivisionError" in Path("out/report/index.html").read_text()


def test_missing_definition_is_input_error(cli):
    Path("custom.py").write_text("")
    assert cli("train custom.py cartpole") == (2, "", "curiobench: custom.py defines no Policy\n")
    assert cli("train a2c cartpole --bonus custom.py") == (2, "", "curiobench: custom.py defines no Bonus\n")


def test_builtin_plugin_loads_recorded_source():
    plugin = loader.find_plugin("algorithm", "random")
    recorded_source = replace(plugin.source, text=plugin.source.text + "EARLIER = True")
    assert loader.load_plugin(replace(plugin, source=recorded_source)).EARLIER


def test_user_environment_and_bonus_run_in_worker(cli, corridor_path):
    Path("custom.py").write_text(MODULE_BONUS)
    assert cli(f"run study/test.toml {SHORT_RUN_FLAGS} --bonus custom.py --workers 1 --out out").status == 0
    assert load("out").runs.query("env == 'corridor:Corridor-v0'").final_return.tolist() == [6, 6]
    assert "--code" in cli("play out").err
    assert "return 6 in the film" in cli("play out --code study").out


def test_environment_edit_changes_cell_id(cli, inline, corridor_path):
    cli(f"run study/test.toml {SHORT_RUN_FLAGS}")
    corridor_path.write_text(CORRIDOR + "EDITED = True")
    assert "Corridor-v0 is a new cell, as code changed" in cli(f"run study/test.toml {SHORT_RUN_FLAGS}").err


@pytest.mark.parametrize(
    "statement", ["import numpy as np", "self.render_mode = render_mode", "self.position += 1"]
)
def test_environment_error_fails_only_its_cells_with_traceback(cli, inline, corridor_path, statement):
    corridor_path.write_text(CORRIDOR.replace(statement, "int('here')"))
    result = cli(f"run study/test.toml {SHORT_RUN_FLAGS} --out out")
    assert result.status == 1 and 'corridor.py", line' in result.err and "int('here')" in result.err
    assert load("out").runs.status.tolist() == ["failed"] * 2 + ["finished"] * 2
