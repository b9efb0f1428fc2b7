import shutil
from pathlib import Path

import pandas as pd
import pytest

import curiobench
from curiobench import load

TRAINING_TASK = "CartPole-v1 (training returns)"
TRAIN_COMMAND = (
    "train scripted.py cartpole --seeds 3 --steps 2000 --skill 0.3 --compile off --no-report --out native"
)


@pytest.fixture(autouse=True)
def copy_fixture_logs(empty_directory):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "foreign-logs", ".", dirs_exist_ok=True)


def test_curves_and_final_returns_are_means_of_episodes(cli):
    result = cli("import sb3/monitor sb3/vectorised --label SB3 --env cartpole --steps 600 --out out")
    assert result.status == 0 and "sb3/vectorised" in result.out
    results = load("out")
    assert results.runs[["task", "seed", "episodes"]].values.tolist() == [
        [TRAINING_TASK, 0, 23],
        [TRAINING_TASK, 1, 25],
    ]
    assert results.runs.final_return.tolist() == pytest.approx([(45 + 16) / 2, (10 + 15 + 12) / 3])
    curve = results.curves.query("seed == 1").set_index("steps")
    assert curve.index.tolist() == list(range(6, 601, 6))
    assert curve.loc[528, ["train_return", "episodes"]].tolist() == [(24 + 17) / 2, 22]


def test_cleanrl_seeds_and_budget_come_from_its_hyperparameters(cli):
    assert cli("import cleanrl --label CleanRL --env CartPole-v1 --out out").status == 0
    runs = load("out").runs
    assert runs[["algo", "seed", "budget"]].values.tolist() == [["CleanRL", 1, 600], ["CleanRL", 2, 600]]
    assert runs.final_return.tolist() == pytest.approx([(15 + 15 + 23 + 10) / 4, 23])


def test_importing_a_label_again_replaces_it(cli):
    for log_path, label in (("cleanrl", "a"), ("cleanrl", "b"), ("sb3/monitor", "a")):
        cli(f"import {log_path} --label {label} --env cartpole --out out")
    assert load("out").summary[["arm", "seeds"]].values.tolist() == [["b", 2], ["a", 1]]


@pytest.mark.parametrize("output_directory", ["imported", "native"])
def test_imports_are_compared_with_training_returns_only(cli, inline, scripted_algorithm, output_directory):
    cli(TRAIN_COMMAND)
    native_results = load("native")
    cli(f"import cleanrl --env cartpole --out {output_directory} --label", "<b>imported</b>")
    merged_results = load("native", output_directory)
    pd.testing.assert_frame_equal(
        merged_results.runs.query("task == 'CartPole-v1'")[native_results.runs.columns], native_results.runs
    )

    imported_cell_result, native_cell_result = merged_results.by_task[TRAINING_TASK]
    episode_counts = native_results.curves.groupby("seed").episodes.diff()
    final_rows = native_results.curves.assign(episode_count=episode_counts).query("steps > 1800")
    return_sums = (final_rows.train_return * final_rows.episode_count).groupby(final_rows.seed).sum()
    means = return_sums / final_rows.groupby("seed").episode_count.sum()
    assert native_cell_result.get_scores("final_return").tolist() == pytest.approx(means.dropna().tolist())
    assert means.notna().any() and means.tolist() != native_results.runs.final_return.tolist()
    assert native_cell_result.unconfirmed and imported_cell_result.unconfirmed
    assert native_cell_result.curves.eval_return.isna().all()
    assert native_results.runs.coverage.notna().all() and not len(native_cell_result.get_scores("coverage"))

    if output_directory == "native":
        assert cli("eval native --code .").out.count("scripted") == 3
    else:
        report = curiobench.report("native", output_directory)
        assert len(report.caveats) == 1 and "measured by training episodes" in report.caveats[0]
        assert "&lt;b&gt;imported" in (page := report.index.read_text()) and "<b>imported" not in page


def test_backends_share_the_task_but_other_protocols_do_not(cli, inline, scripted_algorithm):
    for flags in ("", "--backend tensor", "--noisy-tv 2"):
        cli(f"{TRAIN_COMMAND} --label p {flags}")
    cli("import cleanrl --label imported --env cartpole --out imported")
    tasks = load("native", "imported").by_task
    assert [cell_result.label for cell_result in tasks[TRAINING_TASK]] == [
        "imported",
        "p (backend=envpool)",
        "p (backend=tensor)",
    ]
    assert len(tasks["CartPole-v1 (training returns, noisy_tv=2)"]) == 1


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ("atari --env breakout", "ran on BreakoutNoFrameskip-v4"),
        ("sb3/vecmonitor --env cartpole", "omit the episodes"),
    ],
)
def test_caveats_are_stored_as_report_notes(cli, arguments, note):
    cli(f"import {arguments} --label a --out out")
    assert note in load("out").cell_results[0].cell.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere --env cartpole", "nowhere does not exist"),
        ("cleanrl", "required: --env"),
        ("cleanrl --env cartpol", "did you mean 'CartPole'"),
        ("cleanrl --env acrobot", "is a run on 'CartPole-v1', not on Acrobot-v1"),
        ("cleanrl --env CartPole-v0", "is a run on 'CartPole-v1', not on CartPole-v0"),
        ("atari --env pong", "not on Pong-v5"),
        ("cleanrl sb3 --env cartpole", "differ in library"),
        (
            "sb3 --env cartpole",
            "vecmonitor has no episode in the last tenth of 600 steps (its last ended at step 492)",
        ),
        ("cleanrl --env cartpole --steps 0", "steps cannot be"),
        ("atari --env breakout --frames-per-step 0", "--frames-per-step must be at least 1"),
        ("atari --env breakout --steps 12k", "set --steps or --frames-per-step"),
        ("cleanrl --env cartpole --label=", "a label must be one line"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_writes_nothing(cli, arguments, message):
    result = cli(f"import --label a --out out {arguments}")
    assert (result.status, result.err.count("\n")) == (2, 1) and message in result.err
    assert not Path("out").exists()


def test_cleanrl_runs_with_different_hyperparameters_are_not_pooled(cli):
    from torch.utils.tensorboard import SummaryWriter

    for learning_rate in (0.1, 0.2):
        with SummaryWriter(f"runs/{learning_rate}") as writer:
            writer.add_text(
                "hyperparameters",
                f"|param|value|\n|-|-|\n|seed|{learning_rate}|\n|learning_rate|{learning_rate}|",
            )
            writer.add_scalar("charts/episodic_return", 1, 10)
    assert "differ in learning_rate" in cli("import runs --label a --env cartpole --out out").err


def write_monitor(path, env_id, returns, length, start_time=100):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{episode_return},{length},{index + 1}\n" for index, episode_return in enumerate(returns))
    Path(path).write_text(f'#{{"t_start": {start_time}, "env_id": "{env_id}"}}\nr,l,t\n{rows}')


def test_atari_frames_are_converted_to_steps(cli):
    cli("import atari --label a --env breakout --out out")
    assert load("out").runs.budget.tolist() == [2929]  # the last episode's end, in a run of 3,000 steps


@pytest.mark.parametrize(
    ("env_id", "flags", "expected_length"),
    [
        ("PongNoFrameskip-v4", "", 200),
        ("ALE/Pong-v5", "", 200),
        ("ale_py:ALE/Pong-v5", "", 200),
        ("Pong-v4", "", 200),
        ("ALE/Pong-v5", "--frames-per-step 1", 800),
        ("Pong-v5", "", 800),
        ("None", "", 800),
    ],
)
def test_frame_skip_follows_the_logged_id(cli, env_id, flags, expected_length):
    write_monitor("run/monitor.csv", env_id, [-21] * 10, 800)
    cli(f"import run --label a --env pong --out out {flags}")
    last_row = load("out").curves.iloc[-1]
    assert (last_row.steps, last_row.episode_length) == (10 * expected_length, expected_length)


def test_atari_log_without_metadata_needs_a_frame_skip(cli):
    Path("monitor.csv").write_text("-21,800,1.5\n")
    assert "pass --frames-per-step" in cli("import monitor.csv --label a --env pong --out out").err
    cli("import monitor.csv --label a --env pong --out out --frames-per-step 4")
    assert load("out").runs.budget.tolist() == [200]


def test_shimmy_id_matches_only_the_same_envpool_task(cli):
    write_monitor("run/monitor.csv", "dm_control/ball_in_cup-catch-v0", [300] * 10, 1000)
    assert "not on CartpoleSwingup-v1" in cli("import run --label a --env CartpoleSwingup-v1 --out out").err
    cli("import run --label a --env BallInCupCatch-v1 --out out")
    assert load("out").runs.final_return.tolist() == [300]


@pytest.mark.parametrize("budget", [7, 99, 110, 257, 1003])
def test_final_return_covers_exactly_the_last_tenth(cli, budget):
    write_monitor("run/monitor.csv", "CartPole-v1", range(1, budget + 1), 1)
    cli("import run --label a --env cartpole --out out")
    assert load("out").runs.final_return.tolist() == pytest.approx([(budget * 9 // 10 + 1 + budget) / 2])


def test_monitor_files_flag_separates_runs(cli):
    for seed in range(3):
        write_monitor(f"run/{seed}.monitor.csv", "CartPole-v1", [seed] * 10, 100)
    command = "import run --label a --env cartpole --steps 1k --out out"
    assert "each file alone has the 1,000 steps" in cli(command).err
    cli(f"{command} --monitor-files runs")
    assert load("out").runs.final_return.tolist() == [0, 1, 2]


def test_skipped_logs_are_reported(cli):
    shutil.copytree("sb3/monitor", "backup")
    result = cli("import sb3/monitor backup --label a --env cartpole --out out")
    assert result.err == "Warning: skipped backup, which duplicates the episodes of sb3/monitor\n"
    assert len(load("out").runs) == 1


@pytest.mark.parametrize(
    ("algorithm", "hidden_size", "expected"),
    [("ppo", 64, None), ("a2c", 64, "algo"), ("ppo", 32, "policy_kwargs")],
)
def test_rl_zoo_runs_are_pooled_only_with_equal_hyperparameters(cli, algorithm, hidden_size, expected):
    yaml_tag = "!!python/object/apply:collections.OrderedDict\n"
    for seed, (name, size) in enumerate([("ppo", 64), (algorithm, hidden_size)]):
        write_monitor(f"zoo/{seed}/0.monitor.csv", "CartPole-v1", [seed], 100)
        (directory := Path(f"zoo/{seed}/CartPole-v1")).mkdir()
        (directory / "args.yml").write_text(f"{yaml_tag}- - - algo\n    - {name}\n  - - seed\n    - {seed}\n")
        (directory / "config.yml").write_text(
            f"{yaml_tag}- - - policy_kwargs\n    - net_arch:\n      - {size}\n"
        )
    result = cli("import zoo --label a --env cartpole --out out")
    assert f"differ in {expected}," in result.err if expected else len(load("out").runs) == 2
