"""Which code changes a cell's id, tested on a copy of the package."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import curiobench
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.identity import EXCLUDED_MODULES, use_recorded_code
from curiobench.bench.plugins import import_graph

INPUT_AND_STORAGE_MODULES = tuple(
    f"curiobench.{name}" for name in ("bench.experiment", "bench.plugins", "envs.tasks.", "reports.data.")
)
EDIT_SCRIPT = """
import sys
from pathlib import Path
from curiobench.bench.experiment.expansion import expand_experiment

def get_cell_id():
    table = {"envs": "cartpole", "arm": [{"algo": "a2c", "bonus": "rnd"}]}
    return expand_experiment("test", table, {}).items[0].entry.cell.id

for name in sys.argv[1:]:
    original_id, path = get_cell_id(), Path("curiobench", name)
    path.write_text(path.read_text() + "EDITED = True\\n")
    print(get_cell_id() != original_id)
"""
TRAIN_SCRIPT = """
import sys
from pathlib import Path
import pickle

if sys.argv[1] == "plan":
    from curiobench.bench.experiment.cells import resolve_cell
    from curiobench.bench.training.jobs import Job

    settings = dict(bonus="icm", steps=64, learning_starts=0, backend="gymnasium")
    training_spec = resolve_cell("dqn", "CartPole-v1", settings)
    Path("job").write_bytes(pickle.dumps(Job(training_spec, (0,))))
else:
    from curiobench.bench.training.loop import train_stack

    job = pickle.loads(Path("job").read_bytes())
    list(train_stack(job, Path("out"), lambda: False))
    imported = {name for name in sys.modules if name.startswith("curiobench.")}
    print(*imported - {source.module for source in job.training_spec.builtin_sources})
"""


def run_python(*arguments, **environment):
    command = [sys.executable, "-c", *arguments]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout


def test_edit_changes_cell_id_only_if_training_imports_module():
    shutil.copytree(
        Path(curiobench.__file__).parent, "curiobench", ignore=shutil.ignore_patterns("__pycache__")
    )
    expected_changes = {
        "algos/learners/a2c.py": True,
        "algos/bonuses/rnd.py": True,
        "algos/embedding.py": True,  # only the bonus imports it
        "algos/layers/flat_parameters.py": True,
        "envs/tasks/classic.py": True,
        "envs/backends/envpool.py": True,  # imported by name
        "envs/backends/gymnasium.py": False,
        "envs/tasks/atari.py": False,
        "bench/experiment/parsing.py": False,
        "bench/machine.py": False,
        "bench/training/training_log.py": True,
        "algos/learners/ppo.py": False,
        "algos/bonuses/icm.py": False,
        "algos/replay.py": False,
        "bench/cli/commands.py": False,
        "reports/render/figure_export.py": False,
    }
    output_lines = run_python(EDIT_SCRIPT, *expected_changes, PYTHONPATH=str(Path.cwd())).split()
    changes = [line == "True" for line in output_lines]
    assert dict(zip(expected_changes, changes, strict=True)) == expected_changes


def test_hash_covers_all_modules_imported_by_training():
    run_python(TRAIN_SCRIPT, "plan")
    unhashed = [
        name for name in run_python(TRAIN_SCRIPT, "train").split() if not name.startswith(EXCLUDED_MODULES)
    ]
    # These are imported only by excluded modules, to parse input and to read results.
    assert not [name for name in unhashed if not name.startswith(INPUT_AND_STORAGE_MODULES)]


def test_worker_rejects_changed_builtin_source():
    training_spec = resolve_cell("a2c", "CartPole-v1", {})
    with use_recorded_code(training_spec):
        pass
    networks = import_graph.read_source("curiobench.algos.networks")
    mismatched_spec = replace(
        training_spec,
        builtin_sources=training_spec.builtin_sources - {networks} | {replace(networks, text="VERSION = 2")},
    )
    with (
        pytest.raises(curiobench.ResultError, match=r"algos\.networks has changed"),
        use_recorded_code(mismatched_spec),
    ):
        pass


BONUS = """
class Bonus:
    def __call__(self, obs, action, next_obs):
        return 2 * obs.sum(-1), {"name": "a"}
"""


@pytest.mark.parametrize(
    ("old", "new", "is_new_cell"),
    [
        ("class Bonus:", '"""Module."""\n# Comment.\nclass Bonus:\n    """Class."""', False),
        ("2 * obs.sum(-1)", "(2*obs.sum(\n-1,\n))", False),
        ('"a"', "'a'", False),
        ("2 *", "2.0 *", True),
        ('"a"', '"b"', True),
        ("-1", "1", True),
    ],
)
def test_identity_ignores_comments_docstrings_and_formatting(old, new, is_new_cell):
    cell_ids = []
    for text in (BONUS, BONUS.replace(old, new)):
        Path("bonus.py").write_text(text)
        import_graph.clear_source_caches()
        cell_ids.append(resolve_cell("a2c", "CartPole-v1", {"bonus": "bonus.py"}).cell.id)
    assert (cell_ids[0] != cell_ids[1]) == is_new_cell
