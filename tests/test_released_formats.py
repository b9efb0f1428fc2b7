"""Every later release must load these results completely. Never regenerate them: add a directory per format."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import curiobench
from curiobench.bench.training import policy_migration
from curiobench.bench.training.evaluation import FINAL_POSITION, make_evaluation_envs, run_first_episodes
from curiobench.bench.training.policies import load_training_spec, rescore_policies, restore_agent
from curiobench.reports.data.merging import list_current_entries
from curiobench.reports.data.records import FORMAT

FORMAT_DIRECTORIES = [
    Path(__file__).with_name("fixtures") / f"format-{version}" for version in range(1, FORMAT + 1)
]
# Trained with 8 features per grid square. Its actions.json has the first 50 actions of each arm's final evaluation.
MINIGRID_RESULTS = Path(__file__).with_name("fixtures") / "minigrid-015b99f"


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_results_load_completely(directory, tmp_path):
    results = curiobench.load(directory)
    assert sorted(results.runs.algo.unique()) == ["a2c", "dqn", "ppo", "random_search", "reinforce"]
    assert results.runs.status.tolist() == ["finished"] * 10
    assert len(results.curves) == sum(
        len(path.read_text().splitlines()) - 1 for path in directory.glob("cells/*/*.csv")
    )
    assert len(results.speed) == 1
    assert "Pendulum-v1" in curiobench.report(shutil.copytree(directory, tmp_path / "copy")).index.read_text()


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_policies_reproduce_recorded_returns(directory):
    *_, recorded, rescored = zip(
        *rescore_policies(directory, episodes=None, code_directory=None), strict=True
    )
    assert len(rescored) == 10
    assert rescored == pytest.approx(recorded, rel=0.02)  # another processor may round differently


def test_format_1_bonus_settings_are_not_read_as_learner_settings(tmp_path):
    def substitute_user_bonus(table):
        if table.get("bonus") == "icm":
            table["bonus"] = "mine.py"
            table["settings"] |= {"encoder": "mlp", "recurrent": True}
        return table

    directory = shutil.copytree(FORMAT_DIRECTORIES[0], tmp_path / "copy")
    for path in directory.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=substitute_user_bonus)))
    (cell,) = (entry.cell for entry in list_current_entries(directory) if entry.cell.bonus)
    assert cell.settings["bonus_encoder"] == "mlp" and "encoder" not in cell.settings
    *_, recorded, rescored = zip(
        *rescore_policies(directory, episodes=None, code_directory=None), strict=True
    )
    assert rescored == pytest.approx(recorded, rel=0.02)


def record_first_actions(entry):
    training_spec = load_training_spec(MINIGRID_RESULTS, entry.cell, MINIGRID_RESULTS)
    with restore_agent(MINIGRID_RESULTS, training_spec, [0, 1]) as (job, agent):
        envs, noise = make_evaluation_envs(job, [(FINAL_POSITION, 0), (FINAL_POSITION, 1)], range(8))
        actions, step = [], envs.step
        envs.simulator.set_active_envs = lambda is_active: None
        envs.step = lambda action: (
            actions.append("".join(map(str, action.flatten().tolist()))) or step(action)
        )
        list(itertools.islice(run_first_episodes(agent.policy, envs, noise), 50))
    return " ".join(actions)


def test_migrated_minigrid_policies_reproduce_actions(monkeypatch):
    recorded, entries = (
        json.loads((MINIGRID_RESULTS / "actions.json").read_text()),
        list_current_entries(MINIGRID_RESULTS),
    )
    assert {entry.arm: record_first_actions(entry) for entry in entries} == recorded

    # These policies are barely trained, so check that the recorded actions detect a wrong migration of each.
    list_features = policy_migration.list_released_features
    monkeypatch.setattr(policy_migration, "list_released_features", lambda task: list_features(task)[::-1])
    assert not [entry.arm for entry in entries if record_first_actions(entry) == recorded[entry.arm]]


def test_minigrid_policies_reproduce_recorded_returns():
    _, arms, _, recorded, rescored = zip(
        *rescore_policies(MINIGRID_RESULTS, episodes=None, code_directory=MINIGRID_RESULTS), strict=True
    )
    assert len(rescored) == 18 and np.count_nonzero(recorded) == 10
    assert rescored == pytest.approx(recorded, rel=0.02)
    assert not [arm for arm in arms if "protocol" in arm]
