"""A subprocess that steps some of a simulator's ViZDoom games, and closes them when its connection closes.

The engine reads and writes `_vizdoom` files in its working directory, which only a separate process can change safely.
"""

import contextlib
import os
import signal
import sys
import tempfile
from importlib import resources
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import vizdoom
from numpy.typing import NDArray
from PIL import Image

from curiobench.envs.tasks.task import EnvError
from curiobench.envs.tasks.vizdoom import VizdoomTask

Frame = NDArray[np.uint8]


class Transition(NamedTuple):
    frame: Frame  # (channels, height, width)
    reward: float
    terminated: bool
    truncated: bool
    success: bool
    reset_frame: Frame | None  # the first frame of the next episode, if this step ended one


class Game:
    """One engine process."""

    def __init__(self, task: VizdoomTask, seed: int) -> None:
        self.task, self.engine, self.step_count = task, vizdoom.DoomGame(), 0
        package, directory = task.scenario_directory
        self.engine.load_config(str(resources.files(package) / directory / f"{task.scenario}.cfg"))
        self.engine.set_mode(vizdoom.Mode.PLAYER)
        self.engine.set_window_visible(False)
        self.engine.set_doom_config_path(os.devnull)  # the settings file that it would write on exit
        self.engine.set_audio_buffer_enabled(False)
        self.engine.set_screen_format(
            vizdoom.ScreenFormat.RGB24 if task.channel_count == 3 else vizdoom.ScreenFormat.GRAY8
        )
        # The engine returns no frame at its own timeout, so `step` applies the time limit.
        self.engine.set_episode_timeout(0)
        self.engine.set_seed(seed)
        self.engine.init()
        # Both sides have mapped these by now. Unlinked, they cannot leak when the processes are killed.
        for prefix in ("ViZDoomSM", "ViZDoomMQCtr", "ViZDoomMQDoom"):
            Path("/dev/shm", prefix + self.engine.get_instance_id()).unlink(missing_ok=True)
        self.button_names = [button.name for button in self.engine.get_available_buttons()]
        self.button_combinations = task.button_combinations

    def reset(self) -> Frame:
        self.engine.new_episode()
        self.step_count = 0
        return self._capture_frame()

    def step(self, action: int) -> Transition:
        pressed = self.button_combinations[action]
        reward = self.engine.make_action(
            [name in pressed for name in self.button_names], self.task.frame_skip
        )
        self.step_count += 1
        terminated, truncated = self.engine.is_episode_finished(), self.step_count >= self.task.time_limit
        outcomes = {"terminated": terminated, "truncated": truncated, "reward": reward > 0, None: False}
        success = outcomes[self.task.success] and not self.engine.is_player_dead()
        # The engine returns no frame for a terminal state, so the previous frame is repeated.
        frame = self.frame if terminated else self._capture_frame()
        reset_frame = self.reset() if terminated or truncated else None
        return Transition(frame, reward, terminated, truncated, success, reset_frame)

    def render(self) -> Frame:
        return np.asarray(self.screen.convert("RGB"))

    def _capture_frame(self) -> Frame:
        state: Any = self.engine.get_state()
        _, height, width = self.task.obs_shape
        self.screen = Image.fromarray(state.screen_buffer)
        pixels = np.asarray(self.screen.resize((width, height), Image.Resampling.BOX))
        self.frame: Frame = pixels.reshape(height, width, -1).transpose(2, 0, 1)
        return self.frame


def serve_requests(connection: Connection) -> None:
    """Receive a task and a seed for each index. Then answer each `(method name, arguments by index)`."""
    task, seeds = connection.recv()
    games: dict[int, Game] = {}
    with contextlib.ExitStack() as cleanup:
        for index, seed in seeds.items():
            # The engine needs its working directory only to start, so none is left if it is killed later.
            with tempfile.TemporaryDirectory(prefix="curiobench-vizdoom-") as directory:
                os.chdir(directory)
                games[index] = Game(task, seed)
                cleanup.callback(games[index].engine.close)
        connection.send({})
        while True:
            method_name, arguments = connection.recv()
            connection.send(
                {index: getattr(games[index], method_name)(*arguments[index]) for index in arguments}
            )


def main() -> None:
    """Serve the parent's requests on the file descriptor `sys.argv[1]`, and send it any error."""
    # Terminals and batch systems signal the whole process group, and the parent decides when to stop. The
    # engines inherit this mask.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # an engine that held it would hide this process's exit
    try:
        serve_requests(connection)
    except Exception as error:
        message = f"ViZDoom failed with {type(error).__name__}: {' '.join(str(error).split())}"
        with contextlib.suppress(ConnectionError):  # the normal exit: the parent has closed the connection
            connection.send(EnvError(message))
