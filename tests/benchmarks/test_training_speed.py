"""Measures each part of training, eagerly on one core. Sizes are fixed so that results are comparable."""

import statistics
import timeit

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode

from curiobench.algos.distributions import uniform_action
from curiobench.algos.replay import Replay
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import Stream, derive_environment_keys
from curiobench.envs.tasks.registry import TASKS

SIZES = {  # seeds, and settings
    "CartPole-v1": (
        16,
        dict(backend="tensor", num_envs=16, rollout_steps=16, batch_size=128, hidden=(64, 64)),
    ),
    "Pong-v5": (1, dict(backend="envpool", num_envs=4, rollout_steps=8, batch_size=32, hidden=())),
}
SHARED_SETTINGS = dict(
    steps=10**7, epochs=1, minibatches=4, learning_starts=0, updates_per_step=1.0, n_step=3
)
parametrize_env = pytest.mark.parametrize("env", SIZES)


def mark_benchmark(group):
    return pytest.mark.benchmark(group=group, max_time=0.2, min_rounds=3)


def make_agent(algo, env, **overrides):
    seeds, settings = SIZES[env]
    return Agent(Job(resolve_cell(algo, env, SHARED_SETTINGS | settings | overrides), tuple(range(seeds))))


def make_step_and_action(env, backend, num_envs):
    keys = derive_environment_keys([0], num_envs, evaluation=False)
    envs = make_envs(TASKS[env], backend, keys)
    action = uniform_action(envs.spaces, Stream(keys).uniform(envs.spaces.noise))
    return envs.step, action


@mark_benchmark("environment step")
@pytest.mark.parametrize(
    ("env", "backend", "num_envs"),
    [
        ("CartPole-v1", "envpool", 256),
        ("CartPole-v1", "tensor", 256),
        ("Acrobot-v1", "tensor", 256),
        ("MiniGrid-DoorKey-8x8-v0", "envpool", 256),
        ("Pong-v5", "envpool", 4),
    ],
)
def test_environment_step(benchmark, env, backend, num_envs):
    benchmark(*make_step_and_action(env, backend, num_envs))


@mark_benchmark("Gymnasium at 64 environments")
@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1"])
def test_gymnasium_adapter(benchmark, env):
    """Alternates with bare Gymnasium on the same actions, so that timing noise cancels in the ratio."""
    step, _ = make_step_and_action(env, "gymnasium", 64)
    vector = gymnasium.make_vec(env, 64, "sync", {"autoreset_mode": AutoresetMode.SAME_STEP})
    vector.reset(seed=0)
    actions = torch.randint(2, (25, 1, 64), generator=torch.Generator().manual_seed(0))
    workloads = [(step, actions.unbind()), (vector.step, list(actions[:, 0].numpy()))]
    ratios = []

    @torch.inference_mode()  # as in a rollout
    def measure_ratio():
        adapter_seconds, bare_seconds = (
            timeit.timeit(lambda f=f, xs=xs: list(map(f, xs)), number=1) for f, xs in workloads
        )
        ratios.append(adapter_seconds / bare_seconds)

    benchmark.pedantic(measure_ratio, rounds=30)
    benchmark.extra_info["over_bare"] = statistics.median(ratios)
    print(f"\n{env}: {statistics.median(ratios):.3f} times Gymnasium's own time")


@mark_benchmark("action")
@parametrize_env
@pytest.mark.parametrize("algo", ["a2c", "dqn", "random_search"])
def test_action(benchmark, algo, env):
    agent = make_agent(algo, env, greedy=False, buffer_size=1000)
    stack = agent.stack
    noise = stack.random("benchmark").uniform(stack.num_envs, stack.spaces.noise)
    with torch.no_grad():
        benchmark(agent.policy, stack.env_groups[0].obs, noise)


@mark_benchmark("update")
@parametrize_env
@pytest.mark.parametrize("algo", ["a2c", "reinforce", "ppo", "dqn"])
def test_update(benchmark, monkeypatch, algo, env):
    agent = make_agent(algo, env, buffer_size=2000)
    stack, rollout = agent.stack, agent.stack.rollout

    def make_constant_collector(*args, **kwargs):
        batch = rollout(*args, **kwargs)()

        def collect():
            stack.steps += batch.reward[0].numel()
            return batch

        return collect

    monkeypatch.setattr(stack, "rollout", make_constant_collector)
    updates = agent.iterate_updates()
    while not next(updates):  # DQN first fills its replay
        pass
    benchmark(next, updates)


@mark_benchmark("replay sampling")
@parametrize_env
def test_replay_sampling(benchmark, env):
    agent = make_agent("random", env)
    replay, collect = Replay(agent.stack, 2000), agent.stack.rollout(agent.policy, 1)
    for _ in range(100):
        replay.add(collect())
    benchmark(replay.sample, agent.stack.random("replay"), SIZES[env][1]["batch_size"], 3)


@mark_benchmark("bonus")
@parametrize_env
@pytest.mark.parametrize("bonus", ["icm", "rnd"])
def test_bonus(benchmark, bonus, env):
    agent = make_agent("a2c", env, bonus=bonus)
    benchmark(agent.stack.rewards, agent.stack.rollout(agent.policy.sample, agent.config.rollout_steps)())
