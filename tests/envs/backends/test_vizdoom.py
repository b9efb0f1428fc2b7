"""The ViZDoom simulator against the `vizdoom` package, and the lifetime of its processes."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib import resources
from pathlib import Path

import envpool
import numpy as np
import psutil
import pytest
import torch
import vizdoom
from PIL import Image

from curiobench.envs.backends.factory import make_envs
from curiobench.envs.tasks.task import EnvError
from curiobench.envs.tasks.vizdoom import VIZDOOM_TASKS

TASKS = {task.name: task for task in VIZDOOM_TASKS}
GOAL_SEED = 3  # MyWayHome starts facing the vest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_envs(task, *seeds, threads=1):
    return make_envs(task, "vizdoom", torch.tensor([seeds]), threads)


def load_reference(task):
    """Return a `DoomGame` configured only by the scenario file of `task`."""
    package, directory = task.scenario_directory
    game = vizdoom.DoomGame()
    game.load_config(str(resources.files(package) / directory / f"{task.scenario}.cfg"))
    game.set_window_visible(False)
    return game


def get_button_values(game, pressed):
    return [float(button.name in pressed) for button in game.get_available_buttons()]


def capture_frame(game):
    planes = game.get_state().screen_buffer.reshape(-1, game.get_screen_height(), game.get_screen_width())
    return np.stack([Image.fromarray(plane).resize((84, 84), Image.Resampling.BOX) for plane in planes])


def compare_with_reference(task, seed, actions):
    """Assert that rewards, episode ends and frames equal the reference's. Return the steps that end episodes."""
    envs, final_steps, combinations = create_envs(task, seed), [], task.button_combinations
    with contextlib.closing(load_reference(task)) as game:
        game.set_seed(seed)
        game.init()
        game.new_episode()
        frames = [capture_frame(game)] * 4
        for action in actions:
            assert np.array_equal(envs.obs[0, 0], np.concatenate(frames))
            step = envs.step(torch.tensor([[action]]))
            reward = game.make_action(get_button_values(game, combinations[action]), 4)
            assert float(step.score) == pytest.approx(reward)
            assert bool(step.terminated | step.truncated) == game.is_episode_finished()
            assert bool(step.truncated) == game.is_episode_timeout_reached()
            assert np.array_equal(step.next_obs[0, 0, : -task.channel_count], np.concatenate(frames[1:]))
            if game.is_episode_finished():
                assert float(step.episode_return) == pytest.approx(game.get_total_reward(), abs=1e-3)
                final_steps.append(step)
                game.new_episode()
                frames = [capture_frame(game)] * 4
            else:
                frames = [*frames[1:], capture_frame(game)]
    return final_steps


def list_descendants():
    return set(psutil.Process().children(recursive=True))


def is_process_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_exited(processes, timeout=10):
    deadline = time.monotonic() + timeout
    while any(map(is_process_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("name", TASKS)
def test_metadata_matches_scenario_file(name):
    task = TASKS[name]
    game = load_reference(task)
    assert task.time_limit == (game.get_episode_timeout() / 4 or 10_000)
    assert task.obs_shape == (4 * game.get_screen_channels(), 84, 84)
    binary_buttons = {
        button.name for button in game.get_available_buttons() if vizdoom.is_binary_button(button)
    }
    assert set().union(*task.button_combinations) == binary_buttons


@pytest.mark.parametrize("name", TASKS)
def test_spaces_match_envpool(name):
    task = TASKS[name]
    spec = envpool.make_spec(name, **task.envpool_options)
    assert (task.obs_shape, len(task.button_combinations)) == (
        spec.observation_space.shape,
        spec.action_space.n,
    )


def test_my_way_home_goal_gives_reward_and_success():
    task = TASKS["MyWayHome-v1"]
    (step,) = compare_with_reference(
        task, GOAL_SEED, [task.button_combinations.index(("MOVE_FORWARD",))] * 12
    )
    assert float(step.episode_return) == pytest.approx(1 - 0.0004 * int(step.length), abs=0.0004)
    assert (bool(step.terminated), bool(step.truncated), bool(step.success)) == (True, False, True)
    assert torch.equal(step.next_obs[0, 0, -3:], step.next_obs[0, 0, -6:-3])


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_random_play_matches_reference(name):
    task = TASKS[name]
    actions = np.random.default_rng(0).integers(
        len(task.button_combinations), size=min(task.time_limit, 1050)
    )
    assert compare_with_reference(task, 7, actions.tolist())


@pytest.mark.slow
def test_timeout_truncates_without_success():
    (step,) = compare_with_reference(TASKS["Basic-v1"], 0, [0] * 80)
    assert (float(step.episode_return), int(step.length)) == (-300, 75)
    assert (bool(step.terminated), bool(step.truncated), bool(step.success)) == (False, True, False)


@pytest.mark.slow
def test_truncated_step_has_the_true_last_frame():
    task = TASKS["MyWayHome-v1"]
    limited, unlimited = create_envs(replace(task, time_limit=3), 0), create_envs(task, 0)
    for _ in range(3):
        step, expected = (envs.step(torch.tensor([[1]])) for envs in (limited, unlimited))
    assert step.truncated
    assert torch.equal(step.next_obs, expected.obs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "time_limit", "pressed", "expected"),
    [
        ("DeadlyCorridor-v1", 525, (), False),  # the player dies
        ("PredictPosition-v1", 75, ("ATTACK", "TURN_LEFT"), False),  # the rocket misses
        ("HealthGathering-v1", 525, (), False),
        ("HealthGathering-v1", 10, (), True),
        ("Basic-v1", 75, ("ATTACK", "MOVE_LEFT"), True),
    ],
)
def test_success_requires_the_goal(name, time_limit, pressed, expected):
    task = replace(TASKS[name], time_limit=time_limit)
    envs, action = create_envs(task, 0), torch.tensor([[task.button_combinations.index(pressed)]])
    while not ((step := envs.step(action)).terminated or step.truncated):
        assert not step.success
    assert bool(step.success) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_trajectory_depends_on_the_seed_alone(name):
    envs = create_envs(TASKS[name], 1, 2, 1, threads=2)
    actions = np.random.default_rng(0).integers(envs.spaces.actions, size=40)
    obs = torch.stack([envs.step(torch.full((1, 3), action)).obs[0] for action in actions], 1)
    assert torch.equal(obs[0], obs[2])
    assert not torch.equal(obs[0], obs[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["MyWayHome-v1", "Basic-v1", "DeadlyCorridor-v1", "D3Battle-v1", "Deathmatch-v1"]
)
def test_action_order_matches_envpool(name):
    task, game = TASKS[name], load_reference(TASKS[name])
    combinations = task.button_combinations
    by_index, by_buttons = (envpool.make_gymnasium(name, use_combined_action=flag) for flag in (True, False))
    assert np.array_equal(by_index.reset()[0], by_buttons.reset()[0])
    for action in np.random.default_rng(0).permutation(len(combinations))[:108]:
        button_values = np.array([get_button_values(game, combinations[action])])
        assert np.array_equal(by_index.step(np.array([action]))[0], by_buttons.step(button_values)[0])


def test_games_leave_no_files_ports_or_processes(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    temporary_directory = Path("temporary").absolute()
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    Path("_vizdoom.cfg").write_text("living_reward = 5")  # the package applies this in its working directory
    files, earlier_processes = set(Path().rglob("*")), list_descendants()
    envs = create_envs(TASKS["Basic-v1"], 0)
    processes = list_descendants() - earlier_processes
    assert len(processes) == 2
    for process in processes:
        assert process.net_connections("inet") == []
        assert os.getpgid(process.pid) == os.getpgid(0)
        process.send_signal(signal.SIGTERM)  # as a batch system does, before the worker saves its checkpoint
        process.send_signal(signal.SIGINT)
    assert float(envs.step(torch.tensor([[0]])).score) == -4
    assert envs.simulator.render().shape == (240, 320, 3)
    assert set(Path().rglob("*")) == files
    del envs
    assert not any(map(is_process_alive, processes))
    assert set(Path().rglob("*")) == files


@pytest.mark.slow
@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
def test_games_exit_when_their_owner_is_killed(send_signal):
    code = (
        "import torch; from curiobench.envs.backends.factory import make_envs;"
        "from curiobench.envs.tasks.registry import TASKS;"
        "envs = make_envs(TASKS['Basic-v1'], 'vizdoom', torch.tensor([[0, 1]]), 2); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as owner:
        owner.stdout.readline()
        processes = psutil.Process(owner.pid).children(recursive=True)
        instance_ids = [
            arguments[arguments.index("+viz_instance_id") + 1]
            for arguments in map(psutil.Process.cmdline, processes)
            if "+viz_instance_id" in arguments
        ]
        send_signal(owner.pid, signal.SIGKILL)
    wait_until_exited(processes)
    assert [list(Path("/dev/shm").glob(f"*{instance_id}")) for instance_id in instance_ids] == [[], []]


@pytest.mark.slow
@pytest.mark.parametrize("killed_name", ["engine", "subprocess"])
def test_killed_process_raises_and_leaves_no_game(killed_name):
    envs = create_envs(TASKS["Basic-v1"], 0)
    parent = psutil.Process(envs.simulator.processes[0].process.pid)
    processes = {"subprocess": parent, "engine": parent.children()[0]}
    processes[killed_name].kill()
    wait_until_exited([processes[killed_name]])
    with pytest.raises(EnvError, match="ViZDoom"):
        envs.step(torch.tensor([[0]]))
    del envs
    wait_until_exited(processes.values())
