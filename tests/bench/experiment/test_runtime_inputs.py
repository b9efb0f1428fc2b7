"""A cell is retrained if, and only if, something that its user's code read has changed."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from curiobench import load
from curiobench.bench.execution import worker
from curiobench.bench.experiment import identity
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.plugins import import_graph
from curiobench.bench.plugins.input_tracing import hash_variables, trace_inputs
from curiobench.bench.training.jobs import Job
from curiobench.bench.training.loop import prepare_process

pytestmark = pytest.mark.usefixtures("inline")

OPTIONS = "--steps 16 --num-envs 2 --rollout-steps 4 --eval-episodes 1 --seeds 1 --no-report --out out"
TRAIN = f"train a2c cartpole --backend tensor --bonus bonus.py {OPTIONS}"
BONUS = """
import glob, importlib, os, pathlib, tempfile
import numpy as np
import torch

AMOUNT = {module}

class Bonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()
        self.amount = AMOUNT + {constructor}

    def forward(self, obs, action, next_obs):
        return torch.full((len(obs),), float(self.amount + {forward}))
"""
ENV = """
import gymnasium

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.step_count = getattr(self, "step_count", 0) + 1
        return 0, float(open("amount.txt").read()) if self.step_count == 5 else 0.0, True, False, {}

gymnasium.register("LateRead-v0", Env, max_episode_steps=5)
"""


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def write_bonus(**expressions):
    write_file("bonus.py", BONUS.format(**dict(module=0, constructor=0, forward=0) | expressions))


def triggers_training(cli, command=TRAIN):
    """Run `command`, and return whether it trained any run."""
    result = cli(command)
    assert result.status == 0, result.err
    return "with 0 left to train" not in result.err


def get_bonuses():
    return load("out").curves.raw_bonus.unique().tolist()


@pytest.mark.parametrize(
    ("stage", "expression", "path", "text"),
    [
        ("constructor", "float(open('a.txt').read())", "a.txt", "{}"),
        ("forward", "float(pathlib.Path('.data/a.txt').read_text())", ".data/a.txt", "{}"),
        ("module", "float(np.loadtxt('.cache/a.txt'))", ".cache/a.txt", "{}"),
        ("constructor", "importlib.import_module('la' + 'te').AMOUNT", "late.py", "AMOUNT = {0} # {0:{0}}"),
        ("constructor", "len(glob.glob('data/*.txt'))", "data/{}.txt", ""),
    ],
)
def test_editing_a_file_retrains(cli, monkeypatch, stage, expression, path, text):
    write_bonus(**{stage: expression})
    for amount in (1, 2):
        monkeypatch.delitem(sys.modules, "late", raising=False)
        write_file(path.format(amount), text.format(amount))
        assert triggers_training(cli) and not triggers_training(cli)
        assert get_bonuses() == [amount]


@pytest.mark.parametrize(
    ("stage", "expression"),
    [
        ("module", "len(os.environ.get('BONUS_TOKEN', 'x'))"),
        ("constructor", "len(os.getenv('BONUS_TOKEN', 'x'))"),
        ("forward", "len(dict(os.environ).get('BONUS_TOKEN', 'x'))"),
    ],
)
def test_changing_a_variable_retrains_and_stores_no_value(cli, monkeypatch, stage, expression):
    write_bonus(**{stage: expression})
    monkeypatch.setenv("UNRELATED", "1")
    assert triggers_training(cli)
    monkeypatch.setenv("UNRELATED", "2")
    assert not triggers_training(cli)
    monkeypatch.setenv("BONUS_TOKEN", "secret-value")
    assert triggers_training(cli) and not triggers_training(cli) and get_bonuses() == [12]
    assert not any(b"secret-value" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    monkeypatch.delenv("BONUS_TOKEN")
    assert not triggers_training(cli) and get_bonuses() == [1]


def test_library_caches_and_temporary_files_do_not_retrain(cli, monkeypatch, tmp_path):
    write_file(
        "site/library.py",
        "import os\ndef get_amount():\n    return len(open('.library/index').read() + os.getenv('LIBRARY', ''))",
    )
    install_directories = (*import_graph._INSTALL_DIRECTORIES, str(tmp_path / "site"))
    monkeypatch.setattr(import_graph, "_INSTALL_DIRECTORIES", install_directories)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "library", raising=False)
    write_bonus(
        constructor="importlib.import_module('library').get_amount()",
        forward="(p := pathlib.Path(tempfile.mkdtemp(dir='.'), 'a')).write_text('1') * len(p.read_text())",
    )
    write_file(".library/index", "1")
    assert triggers_training(cli)
    write_file(".library/index", "22")
    monkeypatch.setenv("LIBRARY", "1")
    assert not triggers_training(cli)


@pytest.mark.slow
def test_variable_read_in_a_compiled_function_is_recorded(monkeypatch):
    monkeypatch.setenv("BONUS_SCALE", "3")
    monkeypatch.setattr(worker.gc, "collect", lambda *generation: 0)  # the compiler passes an argument
    monkeypatch.setattr("curiobench.bench.training.loop.get_program_prefix", lambda job: None)  # as on CUDA
    monkeypatch.setattr("curiobench.bench.training.loop.build_programs", lambda job: None)
    write_bonus()
    prepare_process(Job(resolve_cell("a2c", "cartpole", {"bonus": "bonus.py"}), (0,), compile="on"))
    scale = torch.compile(lambda x: x * float(os.getenv("BONUS_SCALE")), fullgraph=True, backend="eager")
    with trace_inputs((), hash_variables()) as tracer:
        assert scale(torch.ones(())) == 3
    assert [read.name for read in tracer.get_digests()] == ["BONUS_SCALE"]


def test_copied_project_checks_its_own_files(cli, monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    write_bonus(constructor="float((pathlib.Path(__file__).absolute().parent / 'a.txt').read_text())")
    write_file("a.txt", "1")
    assert triggers_training(cli)
    monkeypatch.chdir(shutil.copytree(".", "../second"))
    assert not triggers_training(cli)
    write_file("a.txt", "2")
    assert triggers_training(cli) and get_bonuses() == [2]


def test_late_read_by_an_environment_supersedes_all_its_cells(cli):
    write_file("late_env.py", ENV)
    command = f"train a2c late_env:LateRead-v0 {OPTIONS}"
    write_file("amount.txt", "1")
    assert triggers_training(cli, command)
    write_file("amount.txt", "2")
    assert triggers_training(cli, f"{command} --learning-rate 0.1")
    assert len(load("out").runs) == 1
    assert triggers_training(cli, command) and len(load("out").runs) == 2


@pytest.mark.parametrize("is_edited", [False, True])
def test_checkpoint_is_resumed_only_with_unchanged_inputs(cli, stacks, is_edited):
    write_bonus(forward="(0 if os.path.exists('resumed') else float(open('a.txt').read()))")
    write_file("a.txt", "1")
    settings = dict(
        backend="tensor", bonus="bonus.py", steps=16, num_envs=2, rollout_steps=4, eval_episodes=1
    )
    job = Job(resolve_cell("a2c", "cartpole", settings), (0,))
    list(worker.run_job(worker.TRAIN, job, Path("out"), lambda: True))
    assert job.get_files(Path("out")).checkpoint.exists()
    write_file("resumed", "")
    write_file("a.txt", "2" if is_edited else "1")
    assert triggers_training(cli)
    (record,) = (record for record in stacks() if record.runs[0].status == "finished")
    assert record.resumed_at == ([] if is_edited else [8])
    assert [recorded_input.name for recorded_input in record.inputs] == ([] if is_edited else ["a.txt"])


@pytest.mark.parametrize(
    ("env", "backend", "uses_envpool"),
    [
        ("cartpole", "envpool", True),
        ("doorkey-5x5", "tensor", True),
        ("cartpole", "tensor", False),
        ("cartpole", "gymnasium", False),
        ("DeepSea-4", "tensor", False),
    ],
)
def test_envpool_release_is_part_of_the_cell_id(monkeypatch, env, backend, uses_envpool):
    training_spec = resolve_cell("a2c", env, {"backend": backend})
    monkeypatch.setattr(identity, "get_envpool_version", lambda: "99.0")
    assert (resolve_cell("a2c", env, {"backend": backend}).cell.id != training_spec.cell.id) == uses_envpool
    if uses_envpool:
        (event,) = worker.run_job(worker.TRAIN, Job(training_spec, (0,)), Path("out"), lambda: False)
        assert "the worker has EnvPool 99.0" in event.error
