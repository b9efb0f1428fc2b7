"""Times a whole command with a user's files beside the same command with built-in ones, from an empty cache.

Usage: python tests/benchmarks/user_code.py. Exits with 1 if a ratio is below its target.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from curiobench.bench.plugins import loader

# The networks and the learning rate of `rnd` on MiniGrid.
MODULE_BONUS = """
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    learning_rate: float = 5e-3


def make_mlp(input_size):
    return nn.Sequential(nn.Linear(input_size, 32), nn.ReLU(), nn.Linear(32, 16))


class Bonus(nn.Module):
    def __init__(self, config, spaces):
        super().__init__()
        self.target = make_mlp(spaces.obs_shape[0]).requires_grad_(False)
        self.predictor = nn.Sequential(make_mlp(spaces.obs_shape[0]), make_mlp(16))

    def forward(self, obs, action, next_obs):
        error = (self.predictor(next_obs) - self.target(next_obs)).square().mean(-1)
        return error, error.mean()
"""


def time_command(directory, algorithm, bonus):
    """Return the seconds of one command, which trains into a new results directory."""
    command = [sys.executable, "-m", "curiobench", "train", algorithm, "KeyCorridorS3R3", "--bonus", bonus]
    command += ["--seeds", "8", "--steps", "400k", "--out", tempfile.mkdtemp(dir=directory)]
    environment = os.environ | {"CURIOBENCH_CACHE": str(directory / "cache")}
    start_time = time.perf_counter()
    output = subprocess.run(
        command, cwd=directory, env=environment, check=True, capture_output=True, text=True
    )
    assert "eagerly" not in output.stdout + output.stderr, output
    return time.perf_counter() - start_time


def main(directory):
    bonus_text = loader.find_plugin("bonus", "rnd").source.text
    files = {
        "copied_bonus.py": bonus_text,
        "copied_learner.py": loader.find_plugin("algorithm", "ppo").source.text,
        "module_bonus.py": MODULE_BONUS,
        "edited_bonus.py": bonus_text.replace("error.detach()", "error.detach().sqrt()"),
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    first_seconds, baseline_seconds = (time_command(directory, "ppo", "rnd") for _ in range(2))
    print(f"built in: {first_seconds:.0f} s on first use, then {baseline_seconds:.0f} s", flush=True)
    cases = [  # with the number of commands, the last of which counts, and the target
        ("./copied_learner.py", "rnd", 2, 0.9),
        ("ppo", "./copied_bonus.py", 2, 0.9),
        ("ppo", "./edited_bonus.py", 1, 0.6),
        ("ppo", "./module_bonus.py", 2, 0.7),
    ]
    miss_count = 0
    for algorithm, bonus, command_count, target in cases:
        seconds = [time_command(directory, algorithm, bonus) for _ in range(command_count)]
        ratio = baseline_seconds / seconds[-1]
        miss_count += ratio < target
        times = ", then ".join(f"{value:.0f} s" for value in seconds)
        print(f"{algorithm} with {bonus}: {times}; ratio {ratio:.2f}, target {target}", flush=True)
    return int(miss_count > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(main(Path(temporary_directory)))
