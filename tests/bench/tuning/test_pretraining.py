"""`init_from`: starting a cell from saved policies."""

import re
from pathlib import Path

import numpy as np
import pytest

from curiobench import load
from curiobench.reports.data import archives

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("inline", "scripted_algorithm")]

SHORT_RUN_FLAGS = "--steps 128 --num-envs 4 --rollout-steps 8 --hidden 8 --eval-episodes 2"
A2C = f"train a2c CartPole-v0 {SHORT_RUN_FLAGS} --no-report"
PRETRAINING_TOML = """
envs = "CartPole-v0"
algo = "scripted.py"
seeds = 2
[[arm]]
label = "Pre-training"
skill = 1.0
steps = 120
[[arm]]
label = "Scratch"
[[arm]]
label = "Fine-tuned"
init_from = "Pre-training"
"""


def read_weights(results_directory, seed):
    (path,) = Path(results_directory).glob("cells/*/*.policy.npz")
    arrays = archives.read_policies([(seed, path)])
    return np.concatenate([array.ravel() for array in arrays.values()])


def test_each_seed_starts_from_its_own_policy(cli):
    frozen_command = f"{A2C} --no-standardize-obs --no-center-values"
    cli(f"{frozen_command} --seeds 3 --reward intrinsic --out before")
    assert cli(f"{frozen_command} --seeds 1,2 --learning-rate 0 --init-from before --out after").status == 0
    for seed in (1, 2):
        np.testing.assert_array_equal(read_weights("after", seed), read_weights("before", seed))
    assert load("after").runs.pretraining_steps.tolist() == [128, 128]


def test_initial_weights_are_part_of_cell_id(cli):
    cli(f"{A2C} --seeds 1 --out before")
    command = f"{A2C} --seeds 1 --init-from before --out after"
    cli(command)
    assert "with 0 left" in cli(command).err
    (path,) = Path("before").glob("cells/*/*.policy.npz")
    header, arrays = archives.read_archive(path)
    archives.write_archive(path, header, {name: array * 2 for name, array in arrays.items()})
    assert "new cell, as init_from changed" in cli(command).err


def test_ambiguous_init_from_is_rejected(cli):
    cli(f"{A2C} --seeds 2 --reward intrinsic --out out")
    command = f"{A2C} --init-from out --out out"
    for seeds in (1, 2):  # the second command resumes the first
        assert "with 1 left" in cli(f"{command} --seeds {seeds}").err
    for flags in ("", "--gamma 0.5"):
        result = cli(f"{command} --seeds 2 {flags}")
        assert result.status == 2 and "name the cell to start from" in result.err
    cell_directory = re.search(r"such as (\S+)", result.err)[1]
    assert cli(f"{A2C} --seeds 2 --init-from {cell_directory} --out out").status == 0
    assert load("out").summary.pretraining_steps.tolist() == [0, 128, 256]


def test_random_sampling_starts_from_initial_policy(cli):
    command = "train random_search CartPole-v0 --seeds 4 --no-report"
    cli(f"{command} --steps 12k --out before")
    cli(f"{command} --steps 4200 --init-from before --out after")
    is_unchanged = [
        np.array_equal(read_weights("after", seed), read_weights("before", seed)) for seed in range(4)
    ]
    assert all(np.array(is_unchanged)[load("before").runs.final_return == 200]) and any(is_unchanged)


def test_init_from_without_weights_is_rejected(cli):
    cli("train random cartpole --steps 16 --no-report --out before")
    assert "has no weights" in cli("train random cartpole --init-from before").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 1 --init-from befor", "'befor' is not a directory"),
        ("--seeds 3 --init-from before", "no finished policy for seeds 1-2"),
        ("--seeds 1 --init-from before --hidden 9", "has hidden [8], not [9]"),
        ("--seeds 1 --init-from before --recurrent", "has recurrent False, not True"),
    ],
)
def test_incompatible_init_from_is_rejected(cli, flags, message):
    cli(f"{A2C} --seeds 1 --out before")
    result = cli(f"{A2C} {flags} --out after")
    assert result.status == 2 and message in result.err and not Path("after").exists()


def test_init_from_another_arm(cli):
    Path("test.toml").write_text(PRETRAINING_TOML)
    assert cli("run test.toml --no-report --out out").status == 0
    summary = load("out").summary.set_index("arm")
    assert summary.pretraining_steps.tolist() == [0, 0, 120]
    assert summary.final_return["Fine-tuned"] == summary.final_return["Pre-training"]
    assert summary.final_return["Fine-tuned"] > summary.final_return["Scratch"]
    assert cli("run test.toml --dry-run --out out").out.count("2/2") == 3


def test_diverged_source_fails_only_its_seed(cli):
    Path("test.toml").write_text(PRETRAINING_TOML.replace("steps = 120", "fault = 'nan'"))
    assert cli("run test.toml --no-report --out out").status == 1
    runs = load("out").runs.query("arm == 'Fine-tuned'")
    assert runs[["status", "diverged"]].values.tolist() == [["failed", True], ["finished", False]]


def test_dependent_arm_waits_for_failed_source(cli):
    Path("test.toml").write_text(PRETRAINING_TOML.replace("steps = 120", "fault = 'raise'"))
    assert "Fine-tuned was not started" in cli("run test.toml --no-report").err
    Path("disable_fault").touch()
    assert cli("run test.toml --no-report").status == 0
    assert load("results/test").runs.status.tolist() == ["finished"] * 6
