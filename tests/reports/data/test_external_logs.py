"""Tests of how log files are grouped into runs, and which are skipped."""

import itertools
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curiobench.reports.data.external_logs import read_logs
from curiobench.reports.data.records import ResultError

LOGS = Path(__file__).parents[2] / "fixtures" / "foreign-logs"


def write_monitor(path, lengths=(10,) * 20, start_time=100.0, step_seconds=1.0, env_id="CartPole-v1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    end_steps = itertools.accumulate(lengths)
    rows = [
        f"{length},{length},{step * step_seconds}\n" for length, step in zip(lengths, end_steps, strict=True)
    ]
    path.write_text(f'#{{"t_start": {start_time}, "env_id": "{env_id}"}}\nr,l,t\n' + "".join(rows))
    return path


def get_returns(log):
    return [(episode.end_step, episode.episode_return) for episode in log.episodes]


def get_last_steps(*arguments, **options):
    return [log.episodes[-1].end_step for log in read_logs(*arguments, **options)[0]]


def test_end_steps_equal_the_learners_num_timesteps():
    """A callback recorded the expected values during training."""
    logs, warnings = read_logs([LOGS / "sb3"])
    single, vec_monitor, vectorised = map(get_returns, logs)
    assert single[:2] + single[-1:] == [(25, 25), (80, 55), (600, 16)]
    assert vectorised[:4] + vectorised[-1:] == [(39, 13), (54, 18), (69, 23), (96, 14), (561, 12)]
    assert ([len(log.episodes) for log in logs], warnings) == ([23, 22, 25], [])
    assert (logs[1].env_id, vec_monitor[:3]) == (None, [(11, 11), (30, 19), (52, 22)])


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(1, 10**5), max_size=6), min_size=1, max_size=3), st.booleans())
def test_vectorised_run_has_every_episode_at_its_step(tmp_path_factory, lengths_by_env, use_glob):
    directory = tmp_path_factory.mktemp("run")
    paths = [
        write_monitor(directory / f"{i}.monitor.csv", lengths) for i, lengths in enumerate(lengths_by_env)
    ]
    (log,), _ = read_logs(paths if use_glob else [directory])
    assert get_returns(log) == sorted(
        (len(paths) * step, length)
        for lengths in lengths_by_env
        for step, length in zip(itertools.accumulate(lengths), lengths, strict=True)
    )


@pytest.mark.parametrize("name", ["sb3/vectorised", "atari"])
def test_glob_over_a_vectorised_run_equals_its_directory(name):
    paths = sorted((LOGS / name).iterdir())
    assert read_logs(paths) == read_logs([LOGS / name]) == read_logs([LOGS / name, *paths])
    with pytest.raises(ResultError, match=f"is one of the {len(paths)} environments"):
        read_logs(paths[1:])


@pytest.mark.parametrize(
    ("names", "second_file_options", "budget", "cause"),
    [
        (["seed0", "seed1"], {}, None, "not consecutive indices"),
        (["0", "2"], {}, None, "not consecutive indices"),
        (["ppo", "a2c"], {"start_time": 101}, None, "not consecutive indices"),
        (["0", "1"], {"start_time": 500}, None, "not stepped together"),
        (["0", "1"], {"step_seconds": 1.5}, None, "not stepped together"),
        (["0", "1"], {}, 200, "each file alone has the 200 steps"),
    ],
)
def test_ambiguous_directory_needs_a_layout(tmp_path, names, second_file_options, budget, cause):
    write_monitor(tmp_path / f"{names[0]}.monitor.csv")
    write_monitor(tmp_path / f"{names[1]}.monitor.csv", **second_file_options)
    with pytest.raises(ResultError, match=f"{cause}.*--monitor-files runs"):
        read_logs([tmp_path], budget=budget)
    assert get_last_steps([tmp_path], "runs", budget) == [200, 200]
    assert get_last_steps([tmp_path], "envs", budget) == [400]


def test_envs_of_different_tasks_are_never_merged(tmp_path):
    write_monitor(tmp_path / "0.monitor.csv")
    write_monitor(tmp_path / "1.monitor.csv", env_id="Acrobot-v1")
    with pytest.raises(ResultError, match="differ in env_id"):
        read_logs([tmp_path], "envs")


@pytest.mark.parametrize(("prefix", "start_interval"), [("seed", 1), ("", 1000)])
def test_named_files_of_separate_runs_stay_separate(tmp_path, prefix, start_interval):
    paths = [
        write_monitor(tmp_path / f"{prefix}{index}.monitor.csv", start_time=100 + index * start_interval)
        for index in range(3)
    ]
    assert get_last_steps(paths) == [200] * 3


def test_monitor_files_take_precedence_and_runs_are_in_natural_order(tmp_path):
    for seed in (10, 9):  # equal returns and lengths, but different times
        write_monitor(tmp_path / f"seed{seed}/monitor.csv", start_time=seed)
    shutil.copytree(LOGS / "cleanrl", tmp_path / "tensorboard")
    assert [log.path.name for log in read_logs([tmp_path])[0]] == ["seed9", "seed10"]


def test_copies_are_skipped_in_favour_of_the_longest(tmp_path):
    for name in ("a_backup", "run", "run copy"):
        shutil.copytree(LOGS / "sb3/vectorised", tmp_path / name)
    for path in (tmp_path / "a_backup").iterdir():
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:6]))
    (log,), warnings = read_logs([tmp_path])
    assert (log.path.name, len(log.episodes), len(warnings)) == ("run", 25, 2)


@pytest.mark.parametrize(
    "name", ["eval/monitor.csv", "Evaluation/0.monitor.csv", "test_env/monitor.csv", "train/eval.monitor.csv"]
)
def test_evaluation_logs_are_skipped(tmp_path, name):
    directory = tmp_path / "eval_study"
    write_monitor(directory / "train/monitor.csv")
    evaluation_path = write_monitor(directory / name, [500])
    for input_paths in ([directory], [*directory.iterdir()]):
        (log,), (warning,) = read_logs(input_paths)
        assert len(log.episodes) == 20 and f"skipped {evaluation_path}" in warning
    assert get_last_steps([evaluation_path]) == [500]


def test_names_that_only_contain_an_evaluation_word_are_runs(tmp_path):
    for index, name in enumerate(["latest", "retrieval", "value_clip"]):
        write_monitor(tmp_path / name / "monitor.csv", start_time=index)
    assert get_last_steps([tmp_path]) == [200] * 3


def test_directory_without_logs_is_rejected(tmp_path):
    (tmp_path / "._0.monitor.csv").touch()
    with pytest.raises(ResultError, match="contains no"):
        read_logs([tmp_path])
