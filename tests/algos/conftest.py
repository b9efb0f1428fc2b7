import inspect
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.rollout import Batch
from curiobench.algos.runtime import torch_internals
from curiobench.algos.runtime.training_stack import TrainingStack
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job
from curiobench.envs.contract import Envs, RawStep, Simulator
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.classic import ClassicTask
from curiobench.envs.tasks.deep_sea import DeepSeaTask

# Each algorithm ignores the settings that it does not have.
SMALL_SETTINGS = dict(
    backend="tensor", steps=2000, num_envs=4, rollout_steps=4, hidden=(8,), epochs=2, minibatches=2,
    batch_size=8, learning_starts=0, updates_per_step=1.0, target_interval=3, n_step=2, buffer_size=64,
    width=8, trials=1, bonus_weight=1.0, standardize_obs=True,
)  # fmt: skip

VARIANT_SETTINGS = {
    "random": dict(algo="random"),
    "blind": dict(algo="random_search", mode="blind"),
    "refine": dict(algo="random_search", mode="refine", env="Pendulum-v1"),
    "reinforce": dict(algo="reinforce", baseline="value"),
    "reinforce-mean-rnd": dict(algo="reinforce", baseline="mean", bonus="rnd", env="MountainCar-v0"),
    "a2c": dict(algo="a2c", env="Acrobot-v1"),
    "a2c-icm": dict(algo="a2c", bonus="icm", noisy_tv=2),
    "a2c-shuffled": dict(algo="a2c", bonus="shuffled", reward="intrinsic", env="MountainCarContinuous-v0"),
    "a2c-lstm": dict(algo="a2c", recurrent=True, lstm_size=4, optimizer="rmsprop"),
    "ppo": dict(algo="ppo", env="Pendulum-v1"),
    "ppo-icm": dict(algo="ppo", bonus="icm", features="random"),
    "dqn": dict(algo="dqn"),
    "dqn-icm": dict(algo="dqn", bonus="icm", reward="intrinsic"),
    "dqn-e3b": dict(algo="dqn", bonus="e3b", feature_size=4, center_bonus=True, shuffle_bonus=True),
    "ppo-lstm-count": dict(
        algo="ppo", bonus="count", env="MiniGrid-DoorKey-5x5-v0", shared=(8,), value_heads=2, recurrent=True,
        lstm_size=4, sequence_length=2, standardize_obs=False,
    ),
    "a2c-ngu": dict(algo="a2c", bonus="ngu", k=2, env="DeepSea-5", bonus_scale="returns", final_bonus_weight=0.5),
}  # fmt: skip

BONUS_SETTINGS = {name: dict(bonus=name) for name in ("e3b", "noveld", "ride", "disagreement", "re3", "ngu")}
BONUS_SETTINGS |= {f"count-{scope}": dict(bonus="count", scope=scope) for scope in ("episode", "life")}
# In a short run on a grid, a longer memory would contain every observation, and the bonus would be 0.
BONUS_SETTINGS["re3"] |= dict(k=1, memory_size=6)
TASK_SETTINGS = {
    "vectors": dict(env="CartPole-v1"),
    "continuous": dict(env="Pendulum-v1"),
    "grid": dict(env="MiniGrid-DoorKey-5x5-v0", standardize_obs=False),
    "sea": dict(env="DeepSea-4"),
    "frames": dict(env="Pong-v5", backend="envpool", seeds=(0,), num_envs=2, encoder="small"),
}


def generate_combinations():
    """Yield settings for each bonus, task kind and learner. Those not marked slow cover each of them at least once."""
    learners = ("a2c", "ppo", "reinforce", "dqn")
    combinations = itertools.product(*map(enumerate, (BONUS_SETTINGS, TASK_SETTINGS, learners)))
    for (bonus_index, bonus), (task_index, task_kind), (algo_index, algo) in combinations:
        if (task_kind, algo) != ("continuous", "dqn"):
            quick_indices = bonus_index % len(TASK_SETTINGS), bonus_index % len(learners)
            marks = [] if (task_index, algo_index) == quick_indices else [pytest.mark.slow]
            settings = BONUS_SETTINGS[bonus] | TASK_SETTINGS[task_kind] | dict(algo=algo)
            yield pytest.param(settings, id=f"{bonus}-{task_kind}-{algo}", marks=marks)


class SteppableAgent(Agent):
    """An `Agent` that a test can train for a given number of updates, and inspect."""

    def __init__(self, job, saved=None):
        super().__init__(job, saved)
        self.job, self.update_iterator = job, None

    def train(self, update_count):
        self.update_iterator = self.update_iterator or self.iterate_updates()
        self.metrics = [next(self.update_iterator) for _ in range(update_count)]
        return self

    def copy_checkpoint(self):
        """Return a copy of every checkpointed tensor, by path."""
        self.stack.episode_statistics.flush_deferred_steps()
        return {
            path: tensor.detach().clone()
            for path, tensor in self.stack.checkpoint_registry.collect_tensors().items()
        }

    def patch_steps(self, transform):
        """Apply `transform` to each later `RawStep` of the simulator."""
        simulator = self.stack.env_groups[0].simulator
        recv = simulator.recv
        simulator.recv = lambda: transform(recv())
        return self


class ProbeSimulator(Simulator):
    """A simulator whose observation is the one-hot step index. Its reward is `reward_function(step_index, action)`."""

    def __init__(self, keys, reward_function, episode_length, end_flag, actions):
        self.reward_function = reward_function
        self.episode_length = episode_length
        self.end_flag = end_flag
        self.actions = actions
        self.step_index = torch.zeros_like(keys)

    def reset(self):
        return torch.eye(self.episode_length + 1)[self.step_index]

    def send(self, action):
        self.action = action

    def recv(self):
        score = torch.zeros(self.step_index.shape) + self.reward_function(self.step_index, self.action)
        next_step_index = self.step_index + 1
        done = next_step_index == self.episode_length
        self.step_index = next_step_index * ~done
        flags = [done & (self.end_flag == name) for name in ("terminated", "truncated", "life_lost")]
        # Only termination has a distinct `next_obs`, so that other ends bootstrap from a learned value.
        next_obs_index = next_step_index if self.end_flag == "terminated" else self.step_index
        return RawStep(self.reset(), torch.eye(self.episode_length + 1)[next_obs_index], score, *flags)


@pytest.fixture(params=VARIANT_SETTINGS)
def variant_settings(request):
    """Arguments for `make_agent`. Together, the variants cover every algorithm, reward, bonus and tensor simulator."""
    return VARIANT_SETTINGS[request.param]


@pytest.fixture(params=BONUS_SETTINGS)
def bonus_settings(request):
    """Arguments for `make_agent`, for each bonus except ICM and RND, which `variant_settings` covers."""
    return BONUS_SETTINGS[request.param]


@pytest.fixture(params=list(generate_combinations()))
def combination_settings(request):
    return request.param


@pytest.fixture(params=["tensor", "envpool"])
def backend(request, variant_settings):
    """Each back end that supports the task of `variant_settings`."""
    if request.param == "envpool" and variant_settings.get("env", "").startswith("DeepSea"):
        pytest.skip("EnvPool has no DeepSea")
    return request.param


@pytest.fixture
def make_agent():
    """Return a factory of small `SteppableAgent`s, whose episodes end within a few updates."""

    def make_agent(
        algo, env="CartPole-v1", seeds=(0, 1, 2), time_limit=5, saved=None, small=True, **settings
    ):
        job_arguments = {
            name: settings.pop(name) for name in inspect.signature(Job).parameters if name in settings
        }
        training_spec = resolve_cell(algo, env, (SMALL_SETTINGS if small else {}) | settings)
        if not isinstance(training_spec.task, DeepSeaTask):  # whose time limit is its size
            training_spec = replace(training_spec, task=replace(training_spec.task, time_limit=time_limit))
        training_spec.cell.settings["precision"] = settings.get("precision", "float32")
        return SteppableAgent(Job(training_spec, seeds, **job_arguments), saved)

    return make_agent


@pytest.fixture
def assert_resumes(make_agent):
    """Return a function that asserts that training resumes from a checkpoint bit for bit."""

    def assert_resumes(**settings):
        uninterrupted = make_agent(**settings).train(7)
        saved = uninterrupted.copy_checkpoint()
        actual = make_agent(**settings, saved=saved).train(8).copy_checkpoint()
        expected = uninterrupted.train(8).copy_checkpoint()
        assert_close(actual, expected, rtol=0, atol=0)

    return assert_resumes


@pytest.fixture
def make_probe_agent():
    """Return a factory of `SteppableAgent`s that train on a `ProbeSimulator`."""

    def make_probe_agent(
        algo,
        reward_function,
        length=1,
        end="terminated",
        actions=2,
        continuous=False,
        seeds=(0, 1),
        **settings,
    ):
        task = ClassicTask("Probe", (length + 1,), length if end == "truncated" else 10**6, continuous)
        training_spec = replace(resolve_cell(algo, "CartPole-v1", SMALL_SETTINGS | settings), task=task)

        def make_envs(task, backend, keys, *_, **__):
            return Envs(task, ProbeSimulator(keys, reward_function, length, end, actions), keys)

        with mock.patch("curiobench.bench.training.agent.make_envs", make_envs):
            return SteppableAgent(Job(training_spec, seeds))

    return make_probe_agent


@pytest.fixture
def stack():
    """A `TrainingStack` of two seeds, with three features and two actions."""
    task, keys = ClassicTask("Probe", (3,), 10), derive_environment_keys((0, 1), 4, evaluation=False)
    envs = Envs(task, ProbeSimulator(keys, lambda *_: 0, 2, "terminated", 2), keys)
    return TrainingStack(task, (0, 1), [envs], 1000)


@pytest.fixture
def random_stream(stack):
    return stack.random("test")


@pytest.fixture
def make_batch():
    """Return a function that builds one environment's `Batch` from `rewards` and the time indices of each flag."""

    def make_batch(rewards, terminated=(), truncated=(), life_lost=()):
        time = torch.arange(len(rewards)).view(1, -1, 1)
        obs, reward = time[..., None].float(), torch.tensor(rewards).float().view(1, -1, 1)
        flags = [torch.isin(time, torch.tensor(times)) for times in (terminated, truncated, life_lost)]
        return Batch(obs, 0 * time, reward, obs + 100, *flags, time + 1.0, obs[:, -1:] + 1)

    return make_batch


@pytest.fixture(scope="session")
def concatenate_batches():
    def concatenate_batches(batches):
        """Concatenate consecutive `batches` along the time axis."""
        *time_fields, _, _, bonuses, _ = zip(*batches, strict=True)
        first, last = batches[0], batches[-1]
        memory = first.memory[:1] + last.memory[1:]
        bonus = None if first.bonus is None else torch.cat(bonuses, 1)
        return Batch(*(torch.cat(parts, 1) for parts in time_fields), last.last_obs, memory, bonus)

    return concatenate_batches


@pytest.fixture
def traced_graphs(monkeypatch):
    """Replace Inductor with a stub that runs each traced graph uncompiled, and return the list of those graphs."""
    traced_graphs = []

    def build_library(graph, *_):
        traced_graphs.append(graph)
        return b"%d" % (len(traced_graphs) - 1)

    monkeypatch.setattr(torch_internals, "build_library", build_library)
    monkeypatch.setattr(
        torch_internals, "load_library", lambda data: lambda xs: traced_graphs[int(data)](*xs)
    )
    return traced_graphs
