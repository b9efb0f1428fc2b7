"""`[select]`: rerunning the best swept settings on fresh seeds."""

from pathlib import Path

import pytest

from curiobench import load

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("inline", "scripted_algorithm")]

SELECT_TOML = """
envs = "CartPole-v0"
[[arm]]
algo = "scripted.py"
sweep = { skill = [0.0, 1.0, 0.1] }
[select]
"""


@pytest.mark.parametrize("metric", ["final_return", "auc", "steps_to_threshold", "steps_to_first_success"])
def test_best_settings_are_rerun_on_fresh_seeds(cli, metric):
    Path("test.toml").write_text(f"{SELECT_TOML}metric = '{metric}'")
    assert cli("run test.toml --seeds 2 --steps 440 --no-report --out out").status == 0
    results = load("out")
    selected_runs = results.runs.query("role == 'selected'")
    assert selected_runs[["seed", "skill", "status"]].values.tolist() == [
        [2, 1, "finished"],
        [3, 1, "finished"],
    ]
    assert [cell_result.entry.seeds for cell_result in results.by_task["CartPole-v0"]] == [[2, 3]]


def test_selected_seeds_exclude_later_tuning_seeds(cli):
    Path("test.toml").write_text(SELECT_TOML)
    for seeds in (1, 2):
        cli(f"run test.toml --seeds {seeds} --no-report --out out")
    assert load("out").runs.query("role == 'selected'").seed.tolist() == [2, 3]
