"""Compares a stack that is stopped and resumed with one that is trained without interruption."""

import csv
import itertools
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

from curiobench.algos.learners import a2c
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training import loop, training_timer
from curiobench.bench.training.jobs import Job
from curiobench.reports.data import archives, records, storage

SMALL_SETTINGS = {"steps": 640, "num_envs": 4, "rollout_steps": 8, "hidden": [8], "eval_episodes": 2}
DQN_SETTINGS = {
    "learning_starts": 100,
    "buffer_size": 200,
    "batch_size": 8,
    "updates_per_step": 0.3,
    "target_interval": 7,
}
MODULE_BONUS = """
import torch

class Bonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 4))

    def forward(self, obs, action, next_obs):
        error = (self.net(obs) - next_obs).square().mean(-1)
        return error, error.mean()
"""
COUNTING_BONUS = """
import torch

class Bonus(torch.nn.Module):
    def __init__(self, config, spaces):
        super().__init__()
        self.calls = []

    def forward(self, obs, action, next_obs):
        self.calls.append(1)
        return obs[:, 0] ** 2 / len(self.calls)
"""


def make_small_job(algo, env="CartPole-v0", **settings):
    return Job(resolve_cell(algo, env, SMALL_SETTINGS | {"backend": "tensor"} | settings), (3, 4))


def train_job(job, results_directory, stop_after=None):
    """Train `job` to the end, or for `stop_after` updates and evaluation steps, and return its record."""
    poll_counter = itertools.count(1)
    for _ in loop.train_stack(job, Path(results_directory), lambda: next(poll_counter) == stop_after):
        pass
    return storage.read_record(job.get_files(Path(results_directory)).record, records.StackRecord)


def read_curves(job, results_directory):
    with job.get_files(Path(results_directory)).curves.open() as file:
        return list(csv.DictReader(file))


def read_results(job, results_directory):
    files = job.get_files(Path(results_directory))
    weights = {name: array.tobytes() for name, array in archives.read_archive(files.policy)[1].items()}
    runs = storage.read_record(files.record, records.StackRecord).runs
    return (
        weights,
        msgspec.to_builtins(runs),
        [row | {"seconds": None} for row in read_curves(job, results_directory)],
    )


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("random", {}),
        ("random_search", {"mode": "blind"}),
        ("random_search", {"mode": "refine", "steps": 1000}),
        ("reinforce", {}),
        ("reinforce", {"reward": "intrinsic", "baseline": "mean"}),
        ("dqn", DQN_SETTINGS),
        ("dqn", DQN_SETTINGS | {"bonus": "icm"}),
        ("a2c", {"env": "Pendulum-v1", "noisy_tv": 2}),
        ("a2c", {"bonus": "shuffled"}),
        ("a2c", {"bonus": "module_bonus.py"}),
        ("ppo", {"epochs": 2, "minibatches": 2}),
        ("ppo", {"epochs": 1, "minibatches": 2, "bonus": "rnd", "reward": "intrinsic"}),
    ],
)
def test_resume_is_exact_on_tensor_backend(algo, settings):
    Path("module_bonus.py").write_text(MODULE_BONUS)
    job = make_small_job(algo, **settings)
    train_job(job, "uninterrupted")
    stop_steps = [train_job(job, "resumed", stop_after).runs[0].steps for stop_after in (1, 3)]
    while (record := train_job(job, "resumed", 5)).runs[0].steps < job.training_spec.cell.steps:
        stop_steps.append(record.runs[0].steps)
    stop_steps.append(record.runs[0].steps)
    record = train_job(job, "resumed")

    assert read_results(job, "resumed") == read_results(job, "uninterrupted")
    assert record.resumed_at == stop_steps and not record.episodes_restarted
    suffixes = sorted(path.suffixes for path in Path("resumed").glob("cells/*/*"))
    assert suffixes == [[".csv"], [".json"], [".policy", ".npz"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("dqn", DQN_SETTINGS),
        ("ppo", {"env": "doorkey-5x5", "epochs": 2, "minibatches": 2, "bonus": "noveld"}),
        ("a2c.py", {}),  # a user's file goes through `torch.compile`
    ],
)
def test_resume_is_exact_when_compiled(algo, settings):
    Path("a2c.py").write_text(Path(a2c.__file__).read_text())
    job = replace(make_small_job(algo, **settings), compile="on")
    train_job(job, "uninterrupted")
    stop_steps = [train_job(job, "resumed", stop_after).runs[0].steps for stop_after in (1, 8)]
    record = train_job(job, "resumed")
    assert (
        record.compiled and record.resumed_at == stop_steps and stop_steps[-1] < job.training_spec.cell.steps
    )
    assert read_results(job, "resumed") == read_results(job, "uninterrupted")


def test_bonus_with_unsaved_state_restarts_run():
    Path("counting.py").write_text(COUNTING_BONUS)
    job = make_small_job("a2c", bonus="counting.py")
    train_job(job, "uninterrupted")
    train_job(job, "resumed", 5)
    assert train_job(job, "resumed").resumed_at == []
    assert read_results(job, "resumed") == read_results(job, "uninterrupted")


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_host_simulator_resumes_with_new_episodes(backend):
    job = make_small_job("a2c", backend=backend)
    initial_obs = loop.Training(job, Path("out")).stack.env_groups[0].obs.numpy()
    assert [(run.status, run.steps) for run in train_job(job, "out", 5).runs] == [("interrupted", 160)] * 2
    earlier_rows = read_curves(job, "out")
    assert not np.isin(loop.Training(job, Path("out")).stack.env_groups[0].obs.numpy(), initial_obs).any()

    record = train_job(job, "out")
    assert record.resumed_at == [160] and record.episodes_restarted
    assert [(run.status, run.steps) for run in record.runs] == [("finished", 640)] * 2
    later_rows = read_curves(job, "out")
    assert [int(row["steps"]) for row in later_rows if row["seed"] == "3"] == list(range(32, 641, 32))
    assert all(old.items() <= new.items() for old, new in zip(earlier_rows, later_rows, strict=False))


def test_timings_exclude_time_between_stop_and_resume(monkeypatch):
    class FakeClock:
        """Advances by one second on each call."""

        current_time = 0

        def perf_counter(self):
            self.current_time += 1
            return self.current_time

        time = perf_counter

    clock, job = FakeClock(), make_small_job("a2c")
    for module in (loop, training_timer):
        monkeypatch.setattr(module, "time", clock)
    before = train_job(job, "out", 5).timings
    clock.current_time += 10**6
    after = train_job(job, "out").timings

    assert after.spans[: len(before.spans)] == before.spans
    assert sum(span.steps for span in after.spans) == 2 * (640 - 2 * 32)  # one warm-up per start
    training_seconds = sum(span.end - span.start for span in after.spans)
    assert (
        after.startup + after.warmup + training_seconds + after.evaluation
        <= after.total
        < clock.current_time - 10**6
    )
    seconds = [float(row["seconds"]) for row in read_curves(job, "out")]
    assert seconds == sorted(seconds) and seconds[-1] == training_seconds


def test_resume_is_exact_in_new_process(spawn):
    job = make_small_job("a2c", bonus="icm")
    train_job(job, "uninterrupted")
    train_job(job, "resumed", 7)
    flags = "--steps 640 --num-envs 4 --rollout-steps 8 --hidden 8 --eval-episodes 2 --backend tensor"
    assert spawn(f"train icm CartPole-v0 {flags} --seeds 3,4 --out resumed --no-report").wait() == 0
    assert storage.read_record(job.get_files(Path("resumed")).record, records.StackRecord).resumed_at == [224]
    assert read_results(job, "resumed") == read_results(job, "uninterrupted")


def test_archive_rejects_pickle():
    with Path("pickled.npz").open("wb") as file:
        np.savez(file, **{"header.json": np.frombuffer(b'{"format": 1}', np.uint8)}, x=np.array([{}]))
    with pytest.raises(records.ResultError, match=r"pickled\.npz .*allow_pickle"):
        archives.read_archive(Path("pickled.npz"))


def test_archive_rejects_newer_format():
    archives.write_archive(Path("new.npz"), {"format": records.FORMAT + 1}, {})
    with pytest.raises(records.ResultError, match=rf"new\.npz has format {records.FORMAT + 1}"):
        archives.read_archive(Path("new.npz"))


ALGORITHM_TEMPLATE = """
import collections, numpy as np, torch

class Policy:
    def __init__(self, config, stack):
        self.weights = torch.ones(len(stack.seeds), 4, requires_grad=True)

    def __call__(self, obs, noise):
        return ((obs * self.weights[:, None]).sum(-1) > 0).long()

def train(config, stack, policy):
    optimizer = stack.keep("opt", torch.optim.Adam([policy.weights], lr=0.1))
    schedule = stack.keep("schedule", torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7))
    collect = stack.rollout(policy, 32)
    {setup_code}
    while True:
        batch = collect()
        {loop_code}
        optimizer.zero_grad()
        (batch.obs.mean((1, 2)) * policy.weights - scale).square().sum().backward()
        optimizer.step()
        schedule.step()
        yield {{}}
"""


@pytest.mark.parametrize(
    ("setup_code", "loop_code", "resumes"),
    [
        ("scale = 1", "", True),
        (
            "state = None",
            "state = state or stack.keep('late', [torch.zeros(())]); scale = state[0].add_(1)",
            True,
        ),
        ("state = stack.keep('state', [torch.zeros(()), stack])", "scale = state[0].add_(1)", True),
        ("state = stack.keep('state', {'n': 0})", "scale = state['n'] = state['n'] + 1", False),
        ("state = stack.keep('state', np.zeros(1))", "state += 1; scale = state[0]", False),
        ("state = stack.keep('state', np.random.default_rng(0))", "scale = state.random()", False),
        ("state = stack.keep('state', [])", "state.append(batch.obs); scale = len(state)", False),
        ("state = stack.keep('state', collections.deque())", "state.append(1); scale = len(state)", False),
        (
            "state = stack.keep('state', torch.nn.Tanh()); state.n = torch.zeros(())",
            "scale = state.n.add_(1)",
            False,
        ),
    ],
)
def test_registered_state_is_restored_or_run_restarts(setup_code, loop_code, resumes):
    Path("custom.py").write_text(ALGORITHM_TEMPLATE.format(setup_code=setup_code, loop_code=loop_code))
    job = make_small_job("custom.py")
    short_task = replace(job.training_spec.task, time_limit=30)  # keeps evaluation fast
    job = replace(job, training_spec=replace(job.training_spec, task=short_task))
    train_job(job, "uninterrupted")
    train_job(job, "resumed", 5)
    assert train_job(job, "resumed").resumed_at == [160] * resumes
    assert read_results(job, "resumed") == read_results(job, "uninterrupted")
