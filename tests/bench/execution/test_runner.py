"""End-to-end tests of commands, with their jobs run in this process."""

import csv
import errno
import os
import re
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from curiobench import load
from curiobench.bench.execution import tensorboard_logs

pytestmark = pytest.mark.usefixtures("inline", "scripted_algorithm")

TRAIN = "train scripted.py CartPole-v0 --out out --no-report"
SMALL = "--steps 512 --num-envs 4 --rollout-steps 8 --hidden 8 --eval-episodes 2"
ICM = f"train icm CartPole-v0 {SMALL} --no-report"
SWEEP = """
algo = "scripted.py"
envs = ["CartPole-v0"]
seeds = 4
[[arm]]
label = "A"
sweep = { skill = [0.1, 0.2] }
[[arm]]
label = "B"
sweep = { skill = [0.3, 0.4] }
"""


def read_files(directory="out/cells"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("backend", ["envpool", "tensor", "gymnasium"])
def test_curves_are_deterministic(cli, curves, backend):
    for directory in "ab":
        assert cli(f"{ICM} --seeds 2 --backend {backend} --out {directory}").status == 0
    assert_frame_equal(curves("a"), curves("b"), check_exact=True)
    assert curves("a").groupby("seed").value_loss.sum().nunique() == 2


def test_only_missing_runs_are_trained(cli, inline):
    cli(f"{TRAIN} --seeds 2")
    before = read_files()
    assert "0 left to train" in cli(f"{TRAIN} --seeds 2").err
    cli(f"{TRAIN} --seeds 1-4")
    assert [job.seeds for job in inline.jobs] == [(0, 1), (2, 3, 4)]
    assert before.items() < read_files().items()
    assert load("out").runs.query("status == 'finished'").seed.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("flags", "edit", "changed"), [("--steps 100", "", "steps"), ("", "x = 1", "code")])
def test_changed_cell_is_reported(cli, inline, flags, edit, changed):
    cli(f"{TRAIN} --seeds 2")
    before, (old_id,), text = read_files(), load("out").summary.cell, Path("scripted.py").read_text()
    Path("scripted.py").write_text(text + edit)
    assert f"is a new cell, as {changed} changed. {old_id} stays" in cli(f"{TRAIN} --seeds 1 {flags}").err
    assert before.items() < read_files().items()
    new_id = inline.jobs[1].training_spec.cell.id
    assert load("out").runs.cell.tolist() == ([new_id] if edit else [old_id, old_id, new_id])

    Path("scripted.py").write_text(text)
    cli(f"{TRAIN} --seeds 2")
    assert load("out").runs.cell.tolist() == ([old_id, old_id] if edit else [old_id, old_id, new_id])
    assert len(inline.jobs) == 2


def test_repeated_command_keeps_baseline_arm(cli):
    for flags in ("", "--skill 1", ""):
        cli(f"{TRAIN} --seeds 1 {flags}")
    assert load("out").summary.arm.tolist() == ["scripted.py", "scripted.py skill=1.0"]


def test_arms_are_interleaved(cli, inline):
    Path("sweep.toml").write_text(SWEEP)
    cli("run sweep.toml --stack-size 2 --no-report")
    order = [(job.seeds, job.training_spec.cell.settings["skill"]) for job in inline.jobs]
    assert order == [(seeds, skill) for seeds in ((0, 1), (2, 3)) for skill in (0.1, 0.3, 0.2, 0.4)]


def test_dry_run_prints_plan_and_writes_nothing(cli):
    assert "0/3" in cli(f"{TRAIN} --seeds 3 --dry-run").out
    assert not Path("out").exists()
    cli(f"{TRAIN} --seeds 2")
    before = read_files("out")
    assert re.search(r"2/3 +3 +[\d.]+ MB +[\d.]+ MB", cli(f"{TRAIN} --seeds 3 --dry-run").out)
    assert read_files("out") == before


@pytest.mark.integration
def test_shards_merge_without_duplicates(cli, curves, inline):
    Path("sweep.toml").write_text(SWEEP)
    for index in "123":
        assert cli(f"run sweep.toml --stack-size 1 --no-report --shard {index}/3 --out {index}").status == 0
    assert len(inline.jobs) == 16
    cli("run sweep.toml --stack-size 1 --no-report --out whole")
    assert_frame_equal(curves(*"123"), curves("whole"), check_exact=True)

    assert cli("report 1 2 3 whole --out merged").status == 0
    with Path("merged/report/runs.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 16


def test_diverged_seed_is_isolated_and_not_retried(cli, inline):
    for _ in range(2):
        result = cli(f"{TRAIN} --seeds 3 --fault nan --faulty_seed 1")
        assert result.status == 1 and "seeds 1: diverged" in result.err
    runs = load("out").runs
    assert runs.status.tolist() == ["finished", "failed", "finished"] and len(inline.jobs) == 1
    assert runs.diverged.tolist() == [False, True, False]


def test_failed_run_is_reported_and_retried(cli, inline):
    line = "train scripted.py CartPole-v0 --out out --seeds 2 --stack-size 1 --fault raise"
    assert cli(line).status == 1
    assert load("out").runs.status.tolist() == ["failed", "finished"]
    assert "on purpose" in Path("out/report/index.html").read_text()
    Path("disable_fault").touch()
    assert cli(f"{line} --no-report").status == 0
    assert [job.seeds for job in inline.jobs] == [(0,), (1,), (0,)]
    assert load("out").runs.status.tolist() == ["finished", "finished"]


def test_out_of_memory_retries_with_smaller_stacks(cli, stacks):
    assert cli(f"{TRAIN} --seeds 4 --fault memory").status == 0
    assert [[run.seed for run in stack.runs] for stack in stacks()] == [[0], [1], [2, 3]]


def test_out_of_memory_fails_single_seed(cli):
    result = cli(f"{TRAIN} --seeds 2 --fault", "no memory")
    assert result.status == 1 and re.search("Failed: .* seeds 0: .*out of memory", result.err)
    assert load("out").runs.status.tolist() == ["failed", "finished"]


@pytest.mark.parametrize("allowed_writes", range(5))
def test_full_disk_preserves_results(cli, monkeypatch, allowed_writes):
    cli(f"{TRAIN} --seeds 1")
    before, writes = read_files(), iter(range(allowed_writes))

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = cli(
            "train scripted.py CartPole-v0 --out out --seeds 2" + " --no-report" * (allowed_writes < 4)
        )
    assert result.status == 1 and re.search(r"cannot write out/\S+: No space left", result.err)
    assert before.items() <= read_files().items() and not list(Path("out").rglob("*.partial"))
    assert load("out").runs.status[0] == "finished"
    assert cli(f"{TRAIN} --seeds 2").status == 0


@pytest.mark.parametrize(
    ("pattern", "line"),
    [
        ("experiments/*.json", TRAIN),
        ("cells/*/*.json", TRAIN),
        ("cells/*/*.json", "report out"),
        ("cells/*/*.csv", "report out"),
        ("cells/*/*.npz", "eval out --code ."),
    ],
)
def test_corrupt_file_is_named_in_error(cli, pattern, line):
    cli(TRAIN)
    (path,) = Path("out").glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    result = cli(line)
    assert result.status == 2 and str(path) in result.err and result.err.count("\n") == 1


def test_corrupt_checkpoint_fails_stack_until_deleted(cli, monkeypatch):
    monkeypatch.setattr("curiobench.bench.training.loop.CHECKPOINT_SECONDS", 0)
    line = f"{TRAIN} --seeds 1 --fault raise"
    cli(line)
    Path("disable_fault").touch()
    (path,) = Path("out").glob("cells/*/*.checkpoint.npz")
    data = bytearray(path.read_bytes())
    data[data.index(b"logbook") + 50] ^= 1
    path.write_bytes(data)
    result = cli(line)
    assert result.status == 1 and f"{path} is missing or damaged" in result.err
    path.unlink()
    assert cli(line).status == 0


def test_train_return_is_nan_without_finished_episodes(cli):
    cli("train a2c MountainCar-v0 --steps 64 --num-envs 4 --rollout-steps 8 --seeds 1 --out out --no-report")
    results = load("out")
    assert results.curves.train_return.isna().all() and results.runs.episodes.tolist() == [0]
    assert results.runs.final_return.tolist() == [-200]


def test_labels_and_file_names_are_escaped(cli):
    label = "=1+1 <script>[red]$\\x$|../../é"
    Path("deep").mkdir()
    Path("scripted.py").rename("deep/[b] <i>$.py")
    Path("deep/...toml").write_text(
        f"envs = 'cartpole'\nseeds = 2\n[[arm]]\nalgo = '[b] <i>$.py'\nlabel = '{label}'", encoding="utf-8"
    )
    result = cli("run deep/...toml")
    assert result.status == 0 and label in result.out
    (directory,) = Path("results").iterdir()
    assert sorted(map(str, Path().iterdir())) == ["deep", "results"]
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in directory.rglob("*"))
    for name in ("index.html", "report.md"):
        assert not re.search(
            r"(?<!\\)<script>\[|(?<!\\)<i>\$", (directory / "report" / name).read_text("utf-8")
        )
    with (directory / "report/runs.csv").open(encoding="utf-8-sig") as file:
        assert {row["arm"] for row in csv.DictReader(file)} == {f"'{label}"}


def test_report_canonicalizes_task_names(cli):
    Path("two.toml").write_text("envs = ['cartpole', 'doorkey-5x5']\n[[arm]]\nalgo = 'random'")
    cli("run two.toml --seeds 1 --steps 100 --eval-episodes 1 --no-report")
    result = cli("report results/two --env door_key-5x5")
    assert "MiniGrid-DoorKey-5x5-v0" in result.out and "CartPole" not in result.out


def test_tensorboard_logs_match_curves(cli, curves):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert cli(f"{ICM} --seeds 2 --tensorboard --out out").status == 0
    (run,) = Path("out/tensorboard").glob("*/seed-1")
    accumulator, curve = reader.EventAccumulator(str(run)).Reload(), curves("out").query("seed == 1")
    assert {"charts/SPS", "charts/episodic_return", "losses/value_loss"} <= set(accumulator.Tags()["scalars"])
    for column in ("train_return", "value_loss", "eval_return"):
        logged = {event.step: event.value for event in accumulator.Scalars(tensorboard_logs.TAGS[column])}
        assert logged == pytest.approx(curve.set_index("steps")[column].dropna().to_dict())
