"""The `vizdoom` package as a simulator. Its games are divided among subprocesses, which step in parallel."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gymnasium.spaces import Discrete
from torch import Tensor

from curiobench.envs.backends import vizdoom_process
from curiobench.envs.backends.numpy_adapter import Array, NumpyAdapter, derive_host_seeds
from curiobench.envs.contract import RawStep, Simulator
from curiobench.envs.tasks.task import EnvError
from curiobench.envs.tasks.vizdoom import VizdoomTask

CLOSE_TIMEOUT_SECONDS = 5.0


class GameProcess:
    """The parent's handle to one `vizdoom_process`."""

    def __init__(self) -> None:
        self.connection, child_connection = multiprocessing.Pipe()
        search_path = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with child_connection:
            self.process = subprocess.Popen(
                [
                    *(sys.executable, "-P", "-c", f"from {vizdoom_process.__name__} import main; main()"),
                    str(child_connection.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_connection.fileno()],
                env=os.environ | {"PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
            )
        self.engine_processes: list[psutil.Process] = []

    def send_request(self, request: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive_response` reports the cause
            self.connection.send(request)

    def receive_response(self) -> dict[int, Any]:
        try:
            response: dict[int, Any] | EnvError = self.connection.recv()
        except (EOFError, ConnectionError):
            raise EnvError(f"the ViZDoom subprocess exited with status {self.process.wait()}") from None
        if isinstance(response, EnvError):
            raise response
        return response

    def wait_until_started(self) -> None:
        self.receive_response()
        self.engine_processes = psutil.Process(self.process.pid).children()

    def close(self) -> None:
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSE_TIMEOUT_SECONDS)
        if self.process.returncode is None:
            self.engine_processes = psutil.Process(self.process.pid).children()
        # Engines remain only if the subprocess hung or was killed.
        for process in self.engine_processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()


class VizdoomSimulator(Simulator):
    def __init__(self, task: VizdoomTask, keys: Tensor, threads: int, render: bool = False) -> None:
        self.task, self.env_count = task, keys.numel()
        self.adapter = NumpyAdapter(keys, Discrete(len(task.button_combinations)))
        self.actions = self.adapter.actions.count
        self.active_indices: Sequence[int] = range(self.env_count)
        self.obs = np.zeros((self.env_count, *task.obs_shape), np.uint8)
        seeds = list(enumerate(derive_host_seeds(keys)))
        with contextlib.ExitStack() as cleanup:
            self.processes = [
                cleanup.enter_context(contextlib.closing(GameProcess()))
                for _ in range(min(threads, self.env_count))
            ]
            for offset, process in enumerate(self.processes):
                process.send_request((task, dict(seeds[offset :: len(self.processes)])))
            for process in self.processes:
                process.wait_until_started()
            weakref.finalize(self, cleanup.pop_all().close)

    def reset(self) -> Tensor:
        self._send_requests("reset", dict.fromkeys(range(self.env_count), ()))
        frames = self._receive_responses()
        self.obs = np.stack([self._fill_stack(frames[index]) for index in range(self.env_count)])
        return self.adapter.to_tensor(self.obs.copy())

    def set_active_envs(self, is_active: Tensor) -> None:
        """Simulate only the environments where `is_active` is true. The others report zeros."""
        self.active_indices = is_active.flatten().nonzero()[:, 0].tolist()

    def send(self, action: Tensor) -> None:
        actions = self.adapter.convert_actions(action).tolist()
        self._send_requests("step", {index: (actions[index],) for index in self.active_indices})

    def recv(self) -> RawStep:
        transitions: dict[int, vizdoom_process.Transition] = self._receive_responses()
        next_obs, scores = np.zeros_like(self.obs), np.zeros(self.env_count)
        terminated, truncated, life_lost, success = np.zeros((4, self.env_count), bool)
        for index, transition in transitions.items():
            np.concatenate(
                [self.obs[index, self.task.channel_count :], transition.frame], out=next_obs[index]
            )
            scores[index], success[index] = transition.reward, transition.success
            terminated[index], truncated[index] = transition.terminated, transition.truncated
        self.obs = next_obs.copy()
        for index, transition in transitions.items():
            if transition.reset_frame is not None:
                self.obs[index] = self._fill_stack(transition.reset_frame)
        # The caller may modify what it receives, so `self.obs` is never shared.
        obs = self.obs.copy() if (terminated | truncated).any() else next_obs
        step = self.adapter.build_step(obs, next_obs, scores, terminated, truncated, life_lost)
        return step._replace(success=self.adapter.to_tensor(success)) if self.task.success else step

    def render(self) -> Array:
        """Return an RGB frame of the first environment."""
        self._send_requests("render", {0: ()})
        return np.asarray(self._receive_responses()[0])

    def _fill_stack(self, frame: Array) -> Array:
        """Return the frame stack that starts an episode: `frame`, repeated."""
        return np.tile(frame, (self.task.frame_stack, 1, 1))

    def _send_requests(self, method_name: str, arguments: Mapping[int, tuple[int, ...]]) -> None:
        """Call a method of `vizdoom_process.Game` on each game whose index is in `arguments`."""
        for offset, process in enumerate(self.processes):
            indices = [index for index in arguments if index % len(self.processes) == offset]
            process.send_request((method_name, {index: arguments[index] for index in indices}))

    def _receive_responses(self) -> dict[int, Any]:
        return {
            index: value for process in self.processes for index, value in process.receive_response().items()
        }
