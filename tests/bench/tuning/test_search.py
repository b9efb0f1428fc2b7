"""`[search]`, mostly with the scripted algorithm, whose `skill` setting determines its return."""

from pathlib import Path

import pytest

from curiobench import load

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("inline", "scripted_algorithm")]

SEARCH_TOML = """
envs = "CartPole-v0"
seeds = 1
steps = 40
[search]
trials = 7
seeds = 2
[search.ranges]
skill = { low = 0.05, high = 1, log = true }
[[arm]]
algo = "scripted.py"
"""
RUN = "run search.toml --no-report"


def load_tuning_runs(results_directory):
    return load(results_directory).runs.query("role == 'tuning'")


def test_best_trial_is_rerun_on_fresh_seeds(cli):
    Path("search.toml").write_text(SEARCH_TOML)
    assert cli(f"{RUN} --out out").status == 0
    tuning_runs, results = load_tuning_runs("out"), load("out")
    assert (
        len(tuning_runs) == 7
        and tuning_runs.skill.iloc[0] == 0
        and tuning_runs.skill[1:].between(0.05, 1).all()
    )
    selected_runs = results.runs.query("role == 'selected'")
    assert selected_runs.seed.tolist() == [1, 2] and set(selected_runs.skill) == {
        tuning_runs.skill[tuning_runs.final_return.idxmax()]
    }
    assert [cell_result.entry.role for cell_result in results.non_tuning_results] == ["selected"]


def test_search_is_deterministic_and_resumable(cli, inline, monkeypatch):
    Path("search.toml").write_text(SEARCH_TOML)
    cli(f"{RUN} --out complete")
    job_count, original_run = len(inline.jobs), inline.run

    def run_until_interrupt(*arguments):
        if len(inline.jobs) > job_count + 2:
            raise KeyboardInterrupt
        return original_run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(inline, "run", run_until_interrupt)
        assert cli(f"{RUN} --out interrupted").status == 130
    cli(f"{RUN} --out interrupted")
    assert (
        load_tuning_runs("interrupted").skill.tolist() == load_tuning_runs("complete").skill.tolist()
        and len(inline.jobs) == 2 * job_count
    )
    Path("search.toml").write_text(SEARCH_TOML.replace("trials", "seed = 1\ntrials"))
    cli(f"{RUN} --out other")
    assert load_tuning_runs("other").skill.tolist() != load_tuning_runs("complete").skill.tolist()


def test_arms_get_equal_budgets_and_batch_is_one_stack(cli, inline):
    Path("search.toml").write_text(
        "envs = 'CartPole-v0'\nalgo = 'a2c'\nseeds = 2\nsteps = 64\nnum_envs = 4\nrollout_steps = 8\n"
        "eval_episodes = 1\n[search]\ntrials = 5\nbatch = 4\n"
        "ranges = { learning_rate = { low = 1e-4, high = 1e-2 }, bonus_weight = { low = 0.1, high = 2 } }\n"
        "[[arm]]\n[[arm]]\nbonus = 'rnd'\nranges = { bonus-learning-rate = [1e-3, 1e-2] }"
    )
    assert cli(f"{RUN} --out out").status == 0
    assert load_tuning_runs("out").groupby("arm").cell.nunique().tolist() == [5, 5]
    assert [len(job.seeds) for job in inline.jobs] == [8, 8, 2, 2, 2, 2]
    assert [sorted(cell_result.entry.swept) for cell_result in load("out").non_tuning_results] == [
        ["learning_rate"],
        ["bonus_learning_rate", "bonus_weight", "learning_rate"],
    ]


def test_integer_and_list_ranges_skip_invalid_combinations(cli):
    Path("search.toml").write_text(
        "envs = 'CartPole-v0'\nseeds = 1\nsteps = 32\nnum_envs = 4\nrollout_steps = 4\neval_episodes = 1\n"
        "[search]\ntrials = 9\nranges = { minibatches = { low = 1, high = 8 }, hidden = [[4], [4, 4]] }\n"
        "[[arm]]\nalgo = 'ppo'"
    )
    assert cli(f"{RUN} --out out").status == 0
    assert (
        set(load_tuning_runs("out").minibatches) <= {1, 2, 4, 8}
        and load_tuning_runs("out").hidden.nunique() == 3
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials = 7", "", "needs a budget"),
        ("trials = 7", "trials = 1e6", "limit of 10,000 cells"),
        ("trials = 7", "trails = 7", "unknown key in [search] 'trails'"),
        ("skill =", "skil =", "did you mean 'skill'"),
        ("low = 0.05", "low = 0", "with log, above 0"),
        ("low = 0.05", "lo = 0.05", "needs a range or a list"),
        ("seeds = 2", "seeds = '0-3'", "[search] seeds must be fresh"),
        ("[[arm]]", "[select]\n[[arm]]", "takes the place of [select]"),
        ("[[arm]]", "[[arm]]\nsweep = { faulty_seed = [1, 2] }", "cannot be combined with sweep"),
        (
            "[[arm]]",
            "[[arm]]\nalgo = 'a2c'\nranges = { gamma = { low = 0.9, high = 2 } }\n[[arm]]",
            "gamma cannot be 2",
        ),
    ],
)
def test_invalid_search_is_rejected_before_training(cli, old, new, message):
    Path("search.toml").write_text(SEARCH_TOML.replace(old, new))
    result = cli(RUN)
    assert result.status == 2 and message in result.err and not Path("results").exists()
