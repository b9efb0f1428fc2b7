"""Everything that user code imports or reads is part of a cell's identity, and its modules are sent with the job."""

import importlib
import importlib.resources
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from curiobench import load
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.user_code import UserCode, make_importable
from curiobench.bench.training.jobs import Job

pytestmark = pytest.mark.usefixtures("inline")

SHORT_RUN_FLAGS = "--steps 16 --num-envs 2 --rollout-steps 4 --eval-episodes 1 --no-report --out out"
ENV = """
import gymnasium
{lines}

class ConstantReward(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, amount=None):
        self.amount = amount or {amount}

    def reset(self, *, seed=None, options=None):
        return 0, {{}}

    def step(self, action):
        return 0, self.amount, True, False, {{}}

gymnasium.register("ConstantReward-v0", ConstantReward)
"""
BONUS = """
import torch
import helper

class Bonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()

    def forward(self, obs, action, next_obs):
        return torch.full((len(obs),), float(helper.AMOUNT))
"""
TRAIN = f"train a2c custom:ConstantReward-v0 --backend gymnasium {SHORT_RUN_FLAGS}"
# The environment's files. Editing 10 to 99 in the last one changes its reward.
LAYOUTS = {
    "import": {
        "custom.py": ENV.format(lines="import helper", amount="helper.AMOUNT"),
        "helper.py": "AMOUNT = 10",
    },
    "local import from a namespace package": {
        "custom.py": ENV.format(
            lines="def read_amount():\n    from lib.direct import AMOUNT\n    return AMOUNT",
            amount="read_amount()",
        ),
        "lib/direct.py": "from .transitive import AMOUNT",
        "lib/transitive.py": "AMOUNT = 10",
    },
    "computed module name": {
        "custom.py": ENV.format(
            lines="import importlib", amount="importlib.import_module('hel' + 'per').AMOUNT"
        ),
        "helper.py": "AMOUNT = 10",
    },
    "modified sys.path": {
        "custom.py": ENV.format(
            lines="import sys\nsys.path.insert(0, 'lib')\nimport helper", amount="helper.AMOUNT"
        ),
        "lib/helper.py": "AMOUNT = 10",
    },
    "registration kwargs": {
        "other.py": ENV.format(lines="", amount=0).rpartition("gymnasium.register")[0],
        "custom.py": "import gymnasium\n"
        "gymnasium.register('ConstantReward-v0', 'other:ConstantReward', kwargs=dict(amount=10))",
    },
    "string entry point": {
        "custom/__init__.py": "import gymnasium\ngymnasium.register('ConstantReward-v0', 'custom.core:ConstantReward')",
        "custom/core.py": ENV.format(lines="", amount=10).rpartition("gymnasium.register")[0],
    },
    "data file": {
        "custom.py": ENV.format(lines="", amount="int(open('amount.txt').read())"),
        "amount.txt": "10",
    },
}


def write_files(files):
    """Write `files`, a mapping from path to text, and return the last path."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return Path(name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_environment_dependency_edit_changes_cell_id(cli, layout):
    edited_path = write_files(LAYOUTS[layout])
    assert cli(f"{TRAIN} --seeds 0,1").status == 0
    assert "0 left to train" in cli(f"{TRAIN} --seeds 0,1").err
    edited_path.write_text(edited_path.read_text().replace("10", "99"))
    assert "as code changed" in cli(f"{TRAIN} --seeds 0-3").err
    assert load("out").runs.final_return.tolist() == [99] * 4
    assert load("out", all=True).runs.task.nunique() == 2


def test_environment_edit_supersedes_other_arms(cli):
    helper = write_files(LAYOUTS["import"])
    cli(TRAIN.replace("a2c", "random"))
    helper.write_text("AMOUNT = 99")
    cli(TRAIN)
    assert set(load("out").runs.algo) == {"a2c"}


def test_each_bonus_imports_its_own_helper(cli, curves):
    write_files(
        {"a/bonus.py": BONUS, "a/helper.py": "AMOUNT = 1", "b/bonus.py": BONUS, "b/helper.py": "AMOUNT = 2"}
    )
    for name in "ab":
        assert cli(f"train a2c cartpole --bonus {name}/bonus.py --label {name} {SHORT_RUN_FLAGS}").status == 0
    assert curves("out").raw_bonus.unique().tolist() == [1, 2]
    Path("a/helper.py").write_text("AMOUNT = 3")
    cli(f"train a2c cartpole --bonus a/bonus.py --label a {SHORT_RUN_FLAGS}")
    assert curves("out").raw_bonus.unique().tolist() == [2, 3]
    assert "helper" not in sys.modules


def test_module_name_conflict_is_rejected(cli):
    write_files(LAYOUTS["import"] | {"b/bonus.py": BONUS, "b/helper.py": "AMOUNT = 2"})
    result = cli(f"{TRAIN} --bonus b/bonus.py")
    assert result.status == 2 and "as helper: rename one" in result.err


def test_builtin_imports_of_user_file_are_hashed():
    Path("custom.py").write_text("from curiobench.algos.learners.dqn import Config, Policy, train")
    hashed_modules = {source.module for source in resolve_cell("custom.py", "cartpole", {}).builtin_sources}
    assert {"curiobench.algos.learners.dqn", "curiobench.algos.replay"} <= hashed_modules


def test_job_runs_without_user_files():
    write_files(
        {f"study/{name}": text for name, text in LAYOUTS["local import from a namespace package"].items()}
    )
    write_files({"study/bonus.py": BONUS, "study/helper.py": "AMOUNT = 4"})
    settings = dict(backend="gymnasium", bonus="bonus.py", steps=16, rollout_steps=1)
    Path("job").write_bytes(
        pickle.dumps(Job(resolve_cell("a2c", "custom:ConstantReward-v0", settings, Path("study")), (0,)))
    )
    shutil.rmtree("study")
    script = (
        "import pathlib, pickle; from curiobench.bench.training.loop import train_stack\n"
        "events = train_stack(pickle.load(open('job', 'rb')), pathlib.Path('out'), lambda: False)\n"
        "row = next(row for event in events for _, row in event.rows); print(row['raw_bonus'], row['train_return'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "4 10\n"


def test_jobs_do_not_share_globals(cli, curves):
    counting_bonus = BONUS.replace(
        "        return torch.full", "        helper.AMOUNT += 1\n        return torch.full"
    )
    write_files({"bonus.py": counting_bonus, "helper.py": "AMOUNT = 0"})
    cli(f"train a2c cartpole --bonus bonus.py {SHORT_RUN_FLAGS} --seeds 2 --stack-size 1")
    assert curves("out").raw_bonus.tolist() == [1, 2, 1, 2]


def test_eval_marks_edited_environment(cli):
    helper = write_files(LAYOUTS["import"])
    cli(f"{TRAIN} --seeds 1")
    assert "edited" not in cli("eval out --code .").out
    helper.write_text("AMOUNT = 99")
    assert re.search(r"\[environment edited since training\] +0 +10.00 +99.00", cli("eval out --code .").out)


def test_fixing_load_error_does_not_report_new_cell(cli):
    write_files({"bonus.py": BONUS, "helper.py": "AMOUNT = 1"})
    command = f"train a2c cartpole --bonus bonus.py {SHORT_RUN_FLAGS}"
    for text, status in (("1 / 0", 1), ("AMOUNT = 1", 0), ("1 / 0", 1)):
        Path("helper.py").write_text(text)
        result = cli(command)
        assert result.status == status and "new cell" not in result.err


@pytest.mark.parametrize(
    "generator",
    ["np.random.default_rng()", "np.random.default_rng(0)", "np.random.RandomState()", "random.Random()"],
)
def test_module_level_rng_differs_between_seeds(cli, generator):
    lines = f"import random, numpy as np\nrng = {generator}"
    write_files(
        {"custom.py": ENV.format(lines=lines, amount=0).replace("0, self.amount,", "0, rng.random(),")}
    )
    for size in (1, 3):
        cli(f"{TRAIN} --seeds 3 --stack-size {size} --out {size}")
    unstacked_returns, stacked_returns = (load(name).runs.final_return for name in "13")
    assert (
        unstacked_returns.nunique() == 3
        and unstacked_returns.equals(stacked_returns)
        and not load("1").cell_results[0].cell.notes
    )


def test_data_files_outside_project_are_hashed_by_name(cli, monkeypatch):
    amount = "int(open('../a.txt').read()) - int(open('../b.txt').read())"
    write_files({"study/custom.py": ENV.format(lines="", amount=amount)})
    monkeypatch.chdir("study")
    for first, second in ("12", "21"):
        write_files({"../a.txt": first, "../b.txt": second})
        cli(f"{TRAIN} --seeds 1")
        assert load("out").runs.final_return.tolist() == [int(first) - int(second)]


def test_dynamic_import_during_training_changes_cell_id(cli):
    source_text = BONUS.replace("import helper", "import importlib").replace(
        "helper.", "importlib.import_module('helper')."
    )
    for amount in (1, 2):
        write_files({"bonus.py": source_text, "helper.py": f"AMOUNT = {amount}"})
        assert (
            "1 left to train" in cli(f"train a2c cartpole --bonus bonus.py --seeds 1 {SHORT_RUN_FLAGS}").err
        )


def test_late_rng_use_is_independent_of_stack_size(cli):
    source_text = (
        "self.t = getattr(self, 't', 0) + 1\n"
        "        return 0, self.t > 150 and random.random(), self.t > 160,"
    )
    write_files(
        {
            "custom.py": ENV.format(lines="import random", amount=0).replace(
                "return 0, self.amount, True,", source_text
            )
        }
    )
    for size in (1, 2):
        cli(f"{TRAIN} --seeds 2 --stack-size {size} --out {size}")
    assert load("1").runs.final_return.tolist() == load("2").runs.final_return.tolist()


def test_environment_does_not_freeze_bonus_rng(cli, curves):
    helper = (
        "import numpy as np\nclass A: rng = np.random.default_rng()\nclass B: rng = np.random.default_rng()"
    )
    env = ENV.format(lines="import helper", amount=0).replace("0, self.amount,", "0, helper.A.rng.random(),")
    write_files(
        {
            "helper.py": helper,
            "custom.py": env,
            "bonus.py": BONUS.replace("helper.AMOUNT", "helper.B.rng.random()"),
        }
    )
    cli(f"{TRAIN} --bonus bonus.py --seeds 2 --stack-size 1")
    assert curves("out").raw_bonus.nunique() == 4 and load("out").runs.final_return.nunique() == 2


def test_recorded_package_ignores_later_edits_and_has_resources():
    write_files({"package/__init__.py": "AMOUNT = 1", "package/data.txt": "data"})
    source = import_graph.read_source("package", (str(Path.cwd()),))
    write_files({"package/__init__.py": "AMOUNT = 2"})
    with make_importable(UserCode(frozenset({source}))):
        assert importlib.import_module("package").AMOUNT == 1
        assert importlib.resources.files("package").joinpath("data.txt").read_text() == "data"
