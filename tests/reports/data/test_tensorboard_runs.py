import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.tensorboard import SummaryWriter

from curiobench.reports.data.external_logs import read_logs
from curiobench.reports.data.records import ResultError

LOGS = Path(__file__).parents[2] / "fixtures/foreign-logs/cleanrl"


def write_events(
    directory, steps, value=1.0, seed=1, tag="charts/episodic_return", purge_step=None, **scalar_options
):
    with SummaryWriter(str(directory), purge_step=purge_step) as writer:
        writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|gym_id|CartPole-v1|\n|seed|{seed}|")
        for step in steps:
            writer.add_scalar("charts/episodic_length", step / 2, step, **scalar_options)
            writer.add_scalar(tag, value, step, **scalar_options)


def get_returns(log):
    return [(episode.end_step, episode.episode_return) for episode in log.episodes]


def test_episodes_equal_what_cleanrl_printed():
    (first, second), _ = read_logs([LOGS])
    assert get_returns(first)[:2] + get_returns(first)[-1:] == [(24, 12), (58, 29), (594, 10)]
    assert (len(second.episodes), second.episodes[-1].length) == (22, 23)
    assert (second.env_id, second.hyperparameters["num_steps"]) == ("CartPole-v1", "150")


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_every_scalar_encoding_is_decoded(tmp_path, options):
    write_events(tmp_path, [10, 30], -7.5, **options)
    (log,), _ = read_logs([tmp_path])
    assert get_returns(log) == [(10, -7.5), (30, -7.5)]
    assert ([episode.length for episode in log.episodes], log.env_id) == ([5, 15], "CartPole-v1")


@pytest.mark.parametrize("use_glob", [False, True])
@pytest.mark.parametrize(("purge_step", "last_retained_step"), [(41, 40), (None, 50)])
def test_resumed_run_replaces_the_episodes_after_its_checkpoint(
    tmp_path, use_glob, purge_step, last_retained_step
):
    write_events(tmp_path, range(10, 81, 10), 1)
    write_events(tmp_path, [55, 90], 2, purge_step=purge_step)
    (log,), _ = read_logs([*tmp_path.iterdir()] if use_glob else [tmp_path])
    retained_returns = [(step, 1) for step in range(10, last_retained_step + 1, 10)]
    assert get_returns(log) == [*retained_returns, (55, 2), (90, 2)]


def test_downtime_before_a_resume_is_not_training_time(tmp_path, monkeypatch):
    for start_time, steps in ((1000, [10]), (9000, [20])):
        monkeypatch.setattr("time.time", lambda start_time=start_time: float(start_time))
        write_events(tmp_path, steps, walltime=start_time + 5)
    (log,), _ = read_logs([tmp_path])
    assert [episode.end_time - log.start_time for episode in log.episodes] == [5, 10]


@pytest.mark.parametrize("second_seed", [1, 2])
def test_two_runs_in_one_directory_must_be_named(tmp_path, second_seed):
    write_events(tmp_path, [10, 20, 30])
    write_events(tmp_path, [15, 30], seed=second_seed)
    with pytest.raises(ResultError, match=r"starts another run at step 15: .* name the event files"):
        read_logs([tmp_path])
    assert [len(log.episodes) for log in read_logs([*tmp_path.iterdir()])[0]] == [3, 2]


def test_copies_and_deterministic_reruns_are_not_seeds(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        write_events(tmp_path / name, [10, 20], seed=seed)
    shutil.copytree(tmp_path / "c", tmp_path / "d")
    logs, warnings = read_logs([tmp_path])
    assert ([log.path.name for log in logs], len(warnings)) == (["a", "c"], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tag": "charts/avg_episodic_return"}, "only 'charts/avg_episodic_return'"),
        ({"tag": "rollout/ep_rew_mean"}, "import the monitor files"),
        ({"value": float("inf")}, "at step 10 is not a finite scalar"),
        ({"steps": [20, 10]}, "decreases from 20 to 10"),
    ],
)
def test_invalid_events_are_rejected_with_the_cause(tmp_path, options, message):
    write_events(tmp_path, **{"steps": [10]} | options)
    with pytest.raises(ResultError, match=message):
        read_logs([tmp_path])


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.backend.event_processing.event_file_loader", None)
    with pytest.raises(ResultError, match=r"curiobench\[tensorboard\]"):
        read_logs([LOGS])


@settings(max_examples=30)
@given(offset=st.integers(0, 3000), inserted=st.binary(max_size=8))
def test_corrupt_file_gives_a_prefix_or_a_one_line_error(tmp_path_factory, offset, inserted):
    (sample,) = LOGS.glob("*__1__*/*")
    data, path = sample.read_bytes(), tmp_path_factory.mktemp("run") / sample.name
    path.write_bytes(data[:offset] + inserted + data[offset + 3 :])
    try:
        actual = get_returns(read_logs([path])[0][0])
    except ResultError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert actual == get_returns(read_logs([sample])[0][0])[: len(actual)]
