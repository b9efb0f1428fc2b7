"""Which runs a results directory reports after different sequences of commands."""

import shutil
from pathlib import Path

import pytest

from curiobench import ResultError, load

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("inline", "scripted_algorithm")]

TRAIN = "train scripted.py CartPole-v0 --no-report"
EXPERIMENT_TEMPLATE = "envs = 'CartPole-v0'\nalgo = '{algo}'\nseeds = 2\n"


def write_experiment(*arms, path="exp.toml", algo="scripted.py"):
    Path(path).parent.mkdir(exist_ok=True)
    text = "".join(f"[[arm]]\nlabel = '{label}'\nskill = {skill}\n" for label, skill in arms)
    Path(path).write_text(EXPERIMENT_TEMPLATE.format(algo=algo) + text)


def load_seeds_by_label(*directories, **options):
    """Return the seeds of the loaded runs by label."""
    runs = load(*directories, **options).runs
    return {label: rows.seed.tolist() for label, rows in runs.groupby("label", sort=False)}


def test_removed_arm_is_omitted_and_counted(cli):
    write_experiment(("Old", 0), ("Gone", 0.5), ("Kept", 1))
    cli("run exp.toml --no-report")
    write_experiment(("Kept", 1), ("New", 0))
    assert "0 left to train" in cli("run exp.toml --no-report").err
    assert list(load_seeds_by_label("results/exp")) == ["Kept", "New"]
    assert "leaves out 2 finished runs" in cli("report results/exp").out
    assert "Gone" in cli("report results/exp --all").out
    assert "Gone" not in cli("compare results/exp results/exp").out


def test_experiment_includes_all_trained_seeds(cli):
    write_experiment(("A", 0))
    cli("run exp.toml --no-report --seeds 5,6")
    write_experiment(("B", 0))
    cli("run exp.toml --no-report")
    assert load_seeds_by_label("results/exp") == {"B": [0, 1, 5, 6]}


def test_tuning_seeds_stay_excluded(cli):
    Path("exp.toml").write_text(
        EXPERIMENT_TEMPLATE.format(algo="scripted.py") + "[[arm]]\nsweep = { skill = [0.0, 1.0] }\n[select]"
    )
    cli("run exp.toml --no-report")
    write_experiment(("Best", 1.0))
    cli("run exp.toml --no-report --seeds 7,")
    assert load_seeds_by_label("results/exp") == {"Best": [7]}


def test_same_named_files_get_separate_directories(cli):
    write_experiment(("A", 0), path="a/exp.toml", algo="../scripted.py")
    write_experiment(("B", 1), path="b/exp.toml", algo="../scripted.py")
    for path in ("a/exp.toml", "b/exp.toml", "./a/../a/exp.toml", "b/exp.toml"):
        cli(f"run {path} --no-report")
    assert {path.name: list(load_seeds_by_label(path)) for path in Path("results").iterdir()} == {
        "exp": ["A"],
        "exp-2": ["B"],
    }


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("command", [f"{TRAIN} --label A", "run exp.toml --no-report"])
def test_short_run_does_not_hide_long_run(cli, command, copied):
    write_experiment(("A", 0))
    flag_sets = ["--seeds 0-2 --steps 500", "--seeds 1 --steps 200", "--seeds 3-5 --steps 500"]
    for index, flags in enumerate(flag_sets):
        cli(f"{command} {flags} --out {index if copied else 'out'}")
        if copied:
            shutil.copytree(str(index), "out", dirs_exist_ok=True)
        assert load("out").runs.query("budget == 500").seed.tolist() == list(range(6 if index == 2 else 3))


def test_train_includes_all_cells_of_current_code(cli):
    for flags in ("--steps 100", "--steps 200", "--steps 100 --skill 1"):
        cli(f"{TRAIN} --seeds 1 {flags} --out out")
    assert len(load_seeds_by_label("out")) == 3
    Path("scripted.py").write_text(Path("scripted.py").read_text() + "edited = True")
    cli(f"{TRAIN} --seeds 1 --out out")
    assert (
        len(load_seeds_by_label("out")) == 1
        and len(load_seeds_by_label("out", all=True)) == 4
        and load("out").excluded_run_count == 3
    )


def test_threshold_is_independent_of_directory_order(cli):
    cli(f"{TRAIN} --seeds 0, --threshold 5 --out a")
    cli(f"{TRAIN} --seeds 1, --threshold 50 --out b")
    forward_runs, reversed_runs = (
        load(*order).runs.sort_values("seed", ignore_index=True) for order in ("ab", "ba")
    )
    assert forward_runs.equals(reversed_runs) and forward_runs.task.nunique() == 2
    assert forward_runs.steps_to_threshold.notna().tolist() == [True, False]


@pytest.mark.parametrize("line_count", [1, 3, 50])
def test_curves_truncated_at_line_end_are_rejected(cli, line_count):
    cli(f"{TRAIN} --seeds 2 --out out")
    (path,) = Path("out").glob("cells/*/*.csv")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-line_count]))
    with pytest.raises(ResultError, match=rf"{path.name} is damaged \(the last row"):
        load("out")


def test_mixed_versions_appear_in_label(cli):
    cli(f"{TRAIN} --seeds 2 --stack-size 1 --out out")
    path = min(Path("out").glob("cells/*/*.json"))
    path.write_text(path.read_text().replace('"torch": "', '"torch": "1+'))
    assert list(load_seeds_by_label("out")) == ["scripted.py [mixes torch]"]


def test_precision_changes_identity_only_with_convolutions(cli, stacks):
    line = "train a2c breakout --steps 20 --num-envs 2 --frame-size 36 --seeds 1 --eval-episodes 1"
    line += " --no-report --out out"
    cli(f"{line} --precision bfloat16")
    stderr = cli(f"{line} --precision float32").err
    assert "as precision changed" in stderr and "1 left to train" in stderr
    assert sorted((stack.cell.settings["precision"], stack.precision) for stack in stacks()) == [
        ("bfloat16",) * 2,
        ("float32",) * 2,
    ]
    cli(f"{TRAIN} --seeds 1 --precision bfloat16")
    assert "0 left to train" in cli(f"{TRAIN} --seeds 1 --precision float32").err


@pytest.mark.parametrize(
    ("seeds", "expected_text"), [(4, "cannot show"), (5, "may be unable to show"), (6, None)]
)
def test_too_few_seeds_warns_before_training(cli, seeds, expected_text):
    write_experiment(*((name, index / 4) for index, name in enumerate("ABCDE")))
    stderr = cli(f"run exp.toml --seeds {seeds} --dry-run").err
    assert (expected_text in stderr and "6 seeds an arm could" in stderr) if expected_text else stderr == ""


def test_untrained_run_is_reported(cli):
    line = "train a2c cartpole --seeds 1 --eval-episodes 1"
    assert "no update changed the weights" in cli(f"{line} --steps 100 --out short").out
    cli(f"{line} --steps 600 --no-report --out long")
    assert not load("long").cell_results[0].runs[0].untrained
