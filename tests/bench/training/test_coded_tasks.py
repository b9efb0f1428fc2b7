"""Training on the tasks whose observations are codes: MiniGrid and DeepSea."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training import loop
from curiobench.bench.training.jobs import Job
from curiobench.reports.data import archives, records, storage

RELEASED_RESULTS = Path(__file__).parents[2] / "fixtures/minigrid-015b99f"
SMALL_SETTINGS = {"steps": 256, "num_envs": 4, "rollout_steps": 8, "hidden": [8], "eval_episodes": 1}
DQN_SETTINGS = {"learning_starts": 50, "buffer_size": 100, "batch_size": 8, "updates_per_step": 0.2}
# Takes the wrong action for `failing_steps` steps, and then follows the optimal path.
DEEP_SEA_ALGORITHM = """
from dataclasses import dataclass
import numpy as np, torch

@dataclass(frozen=True)
class Config:
    num_envs: int = 1
    failing_steps: int = 0

class Policy:
    def __init__(self, config, stack):
        action_map = np.random.RandomState(42).binomial(1, 0.5, stack.spaces.obs_shape)
        self.action_map = torch.from_numpy(action_map)[None]
        self.is_optimal = torch.zeros(1, 1)

    def __call__(self, obs, noise):
        assert obs.dtype == torch.float32
        right = self.action_map.gather(1, obs.argmax(-1))
        return torch.where(self.is_optimal > 0, right, 1 - right)

def train(config, stack, policy):
    collect = stack.rollout(policy, int(stack.spaces.obs_shape[0] ** 0.5))
    while True:
        policy.is_optimal.fill_(stack.steps >= config.failing_steps)
        collect()
        yield {}
"""


def make_small_job(algo, env, **settings):
    training_spec = resolve_cell(algo, env, SMALL_SETTINGS | settings)
    task = (
        replace(training_spec.task, time_limit=12)
        if training_spec.task.family == "minigrid"
        else training_spec.task
    )
    return Job(replace(training_spec, task=task), (3, 4), compile="off")


def train_job(job, results_directory, stop_after=None):
    """Train `job` to the end, or until poll number `stop_after` of the stop callback, and return its record."""
    poll_counter = itertools.count(1)
    list(loop.train_stack(job, Path(results_directory), lambda: next(poll_counter) == stop_after))
    return storage.read_record(job.get_files(Path(results_directory)).record, records.StackRecord)


def read_weights(job, results_directory):
    return {
        name: array.tobytes()
        for name, array in archives.read_archive(job.get_files(Path(results_directory)).policy)[1].items()
    }


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("a2c", "doorkey-5x5", {"recurrent": True, "lstm_size": 4, "bonus": "icm"}),
        ("ppo", "doorkey-5x5", {"backend": "tensor", "bonus": "e3b", "standardize_obs": True}),
        ("ppo", "keycorridors3r1", {"bonus": "count"}),
        ("reinforce", "DeepSea-4", {"bonus": "noveld"}),
        ("dqn", "DeepSea-4", DQN_SETTINGS | {"bonus": "rnd"}),
        *(
            pytest.param("a2c", "doorkey-5x5", {"bonus": bonus}, marks=pytest.mark.slow)
            for bonus in ("ride", "disagreement", "re3", "ngu")
        ),
    ],
)
def test_coded_and_decoded_observations_train_identically(algo, env, settings):
    coded_job = make_small_job(algo, env, **settings)
    decoded_job = replace(coded_job, training_spec=replace(coded_job.training_spec, coded_obs=False))
    assert coded_job.training_spec.coded_obs
    assert train_job(coded_job, "coded").runs == train_job(decoded_job, "decoded").runs
    assert read_weights(coded_job, "coded") == read_weights(decoded_job, "decoded")


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("ppo", "keycorridors3r1", {"bonus": "count"}),
        ("a2c", "doorkey-5x5", {"noisy_tv": 2, "tv_remote": True}),
        ("random_search", "doorkey-5x5", {}),
        ("dqn", "DeepSea-3", DQN_SETTINGS),
    ],
)
def test_resume_is_exact_on_tensor_backend(algo, env, settings):
    job = make_small_job(algo, env, backend="tensor", **settings)
    uninterrupted, stopped = train_job(job, "uninterrupted"), train_job(job, "resumed", 4)
    _, saved_arrays = archives.read_archive(job.get_files(Path("resumed")).checkpoint)
    assert not [
        name for name in saved_arrays if {"levels", "rules", "codebook", "decode"} & set(name.split("."))
    ]
    resumed = train_job(job, "resumed")
    assert 0 < stopped.runs[0].steps < SMALL_SETTINGS["steps"] and resumed.resumed_at == [
        stopped.runs[0].steps
    ]
    assert resumed.runs == uninterrupted.runs and read_weights(job, "resumed") == read_weights(
        job, "uninterrupted"
    )


@pytest.mark.parametrize(
    ("failure_count", "episodes", "learned"),
    [(9, 11, True), (92, 103, True), (93, 104, False), (200, None, False)],
)
def test_deep_sea_learned_flag_uses_bsuite_episode_limit(failure_count, episodes, learned):
    Path("scripted.py").write_text(DEEP_SEA_ALGORITHM)
    training_spec = resolve_cell(
        "scripted.py", "DeepSea-2", {"steps": 220, "failing_steps": 2 * failure_count, "eval_episodes": 1}
    )
    (run,) = train_job(Job(training_spec, (0,), compile="off"), "out").runs
    assert (run.episodes_to_learn, run.learned) == (episodes, learned)


@pytest.mark.usefixtures("inline")
@pytest.mark.parametrize(
    "arm",
    [
        "recurrent",
        "standardised",
        *(
            pytest.param(arm, marks=pytest.mark.slow)
            for arm in ("a2c", "noisy", "ppo", "reinforce", "dqn", "search", "own")
        ),
    ],
)
def test_init_from_released_minigrid_policy(cli, arm):
    (manifest,) = RELEASED_RESULTS.glob("experiments/*.json")
    manifest = storage.read_record(manifest, records.Manifest)
    (entry,) = manifest.entries = [entry for entry in manifest.entries if entry.arm == arm]
    shutil.copytree(RELEASED_RESULTS / "cells" / entry.cell.id, Path("before/cells", entry.cell.id))
    Path("before/experiments").mkdir()
    Path("before/experiments/one.json").write_bytes(msgspec.json.encode(manifest))
    shutil.copy(RELEASED_RESULTS / "greedy_gradient.py", ".")
    flags = {
        "recurrent": "--recurrent --lstm-size 2",
        "standardised": "--standardize-obs",
        "noisy": "--noisy-tv 3",
        "search": "--mode blind",
        "dqn": "--learning-starts 8",
    }.get(arm, "")
    flags += "" if arm == "own" else " --hidden 3 --activation tanh"
    flags += " --shared=" if entry.cell.algo in ("a2c", "ppo") else ""
    flags += "" if arm == "search" else " --learning-rate 0"
    command = (
        f"train {entry.cell.algo} doorkey-5x5 {flags} --seeds 2 --steps 64 --eval-episodes 1 --no-report"
    )
    result = cli(f"{command} --compile off --init-from before --out after")
    assert result.status == 0, result.err

    before, after = (
        archives.read_archive(next(Path(directory).glob("cells/*/*.policy.npz")))[1]
        for directory in ("before", "after")
    )
    assert before.keys() == after.keys()
    weight_paths = [name for name in before if name.endswith("weights")]
    assert any(after[name].size > before[name].size for name in weight_paths)
    for name in weight_paths:
        assert np.array_equal(after[name][after[name] != 0], before[name][before[name] != 0])


def test_list_shows_deep_sea_sizes_as_range(cli):
    output = cli("list").out
    assert "DeepSea\n  DeepSea-2 to DeepSea-100\n" in output
    assert "MiniGrid-ObstructedMaze-2Dlh-v0" in output and "Pendulum-v0 Pendulum-v1" in output
