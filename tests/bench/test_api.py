import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import curiobench

SCRIPT = """
import curiobench

print("started")
outcome = curiobench.train("a2c", "cartpole", seeds=[5], steps=256, report=False)
print(outcome.folder, outcome.failures, curiobench.load(outcome.folder).runs.status.tolist())
"""


def test_script_needs_no_main_guard():
    Path("script.py").write_text(SCRIPT)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True)
    assert process.stdout == "started\nresults/a2c-CartPole-v1 [] ['finished']\n"


def test_recorded_command_reproduces_call(cli, inline, stacks):
    settings = {"seeds": np.array([5]), "steps": np.int64(64), "gamma": np.float64(0.5), "hidden": ()}
    with ThreadPoolExecutor() as pool:  # signal handlers cannot be set outside the main thread
        options = {"out": Path("my results"), "greedy": False, "threshold": None, "report": False}
        pool.submit(curiobench.train, "a2c", "cartpole", **settings, **options).result()
    (stack,) = stacks("my results")
    assert "Runs: 1, with 0 left" in cli("", *shlex.split(stack.command)[1:]).err


def test_bad_input_raises():
    with pytest.raises(curiobench.InputError, match="did you mean 'gamma'"):
        curiobench.run("quickstart", gama=0.9)
    with pytest.raises(curiobench.ResultError, match="nowhere"):
        curiobench.report("nowhere")
