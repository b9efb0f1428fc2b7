"""The CUDA path on a real device."""

import optree
import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.runtime import compiler
from curiobench.bench.training.evaluation import evaluate_snapshots
from curiobench.envs.streams import Stream, derive_keys

pytestmark = pytest.mark.gpu

UPDATE_COUNT = compiler.WARMUP_CALLS + 9
TOLERANCES = dict(rtol=1e-3, atol=1e-4)


@pytest.fixture
def make_agent_pair(make_agent):
    """Return a factory of two equal agents on the GPU: one eager, and one with CUDA graphs."""

    def make_agent_pair(compile="off", **settings):
        eager = make_agent(device="cuda", **settings)
        graphed = make_agent(device="cuda", compile=compile, **settings)
        assert graphed.stack.compiler.use_cuda_graphs
        eager.stack.compiler.use_cuda_graphs = False
        return eager, graphed

    return make_agent_pair


def test_cuda_graphs_match_eager(make_agent_pair, variant_settings, backend):
    eager, graphed = (
        agent.train(UPDATE_COUNT) for agent in make_agent_pair(**variant_settings, backend=backend, steps=200)
    )
    assert_close(graphed.metrics, eager.metrics, **TOLERANCES)
    assert_close(graphed.copy_checkpoint(), eager.copy_checkpoint(), **TOLERANCES)


@pytest.mark.parametrize("algo", ["a2c", "ppo", "dqn"])
def test_compiled_cuda_graphs_match_eager(make_agent_pair, algo):
    torch.compiler.reset()
    agents = make_agent_pair("on", algo=algo, bonus="icm", rollout_steps=2, learning_rate=1e-4)
    assert_close(*(agent.train(UPDATE_COUNT).take_snapshot() for agent in agents), **TOLERANCES)
    torch.compiler.reset()


def test_default_atari_path_compiles_and_learns(make_agent):
    torch.compiler.reset()
    settings = dict(seeds=(0,), backend="envpool", hidden=(), precision="bfloat16", learning_rate=1e-4)
    agents = [make_agent("ppo", "Pong-v5", device="cuda", compile=mode, **settings) for mode in ("off", "on")]
    initial_weights = agents[0].take_snapshot()["encoder.convolutions.weights"]
    eager, compiled = (
        agent.train(1).take_snapshot()["encoder.convolutions.weights"] - initial_weights for agent in agents
    )
    assert torch.cosine_similarity(eager, compiled) > 0.9  # bfloat16 rounds differently once fused
    assert all(tensor.isfinite().all() for tensor in agents[1].train(UPDATE_COUNT).take_snapshot().values())
    torch.compiler.reset()


def test_graph_replay_advances_random_stream():
    keys = derive_keys([0, 1], "test", 1)[:, 0]
    stream = Stream(keys.cuda())
    sample_uniform = compiler.CudaGraph(lambda: stream.uniform(5))
    samples = torch.cat([sample_uniform() for _ in range(UPDATE_COUNT)], 1)
    assert torch.equal(samples.cpu(), Stream(keys).uniform(5 * UPDATE_COUNT))


def test_schedules_advance_under_graph_replay(make_agent):
    settings = dict(steps=80, exploration_fraction=1.0, final_epsilon=0.2, final_rate=0.0)
    agent = make_agent("dqn", device="cuda", **settings).train(19)
    expected = [1 - 0.04 * step for step in range(3, 20)]
    actual = [float(metrics["epsilon"][0]) for metrics in agent.metrics[2:]]
    assert actual == pytest.approx(expected, abs=1e-5)
    weights = agent.policy.head.weights.clone()
    assert torch.equal(agent.train(3).policy.head.weights, weights)  # the budget is spent, so the rate is 0


@pytest.mark.parametrize("use_cuda_graphs", [False, True])
def test_tensor_backend_never_synchronizes(make_agent, variant_settings, use_cuda_graphs):
    agent = make_agent(**variant_settings, device="cuda")
    agent.stack.compiler.use_cuda_graphs = use_cuda_graphs
    agent.train(UPDATE_COUNT)  # capturing synchronises
    torch.cuda.set_sync_debug_mode("error")
    try:
        agent.train(4)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_cuda_graphs_resume_from_checkpoint(make_agent, variant_settings):
    uninterrupted = make_agent(**variant_settings, device="cuda").train(UPDATE_COUNT)
    saved = {path: tensor.cpu() for path, tensor in uninterrupted.copy_checkpoint().items()}
    resumed = make_agent(**variant_settings, device="cuda", saved=saved)
    assert_close(
        resumed.train(UPDATE_COUNT).take_snapshot(),
        uninterrupted.train(UPDATE_COUNT).take_snapshot(),
        **TOLERANCES,
    )


@pytest.mark.parametrize(("env", "num_envs"), [("CartPole-v1", 4), ("Pong-v5", 4), ("Pong-v5", 3)])
def test_envpool_batches_are_equal_on_gpu_and_cpu(make_agent, env, num_envs):
    def collect_batches(device):
        agent = make_agent("random", env, backend="envpool", num_envs=num_envs, device=device, threads=2)
        collect = agent.stack.rollout(agent.policy, 6)
        return [optree.tree_map(torch.clone, collect()) for _ in range(UPDATE_COUNT)]

    actual = collect_batches("cuda")
    assert all(tensor.is_cuda for tensor in optree.tree_leaves(actual[-1]))
    assert_close(
        optree.tree_leaves(actual),
        optree.tree_leaves(collect_batches("cpu")),
        rtol=0,
        atol=0,
        check_device=False,
    )


@pytest.mark.parametrize("env", ["CartPole-v1", "Pong-v5"])
@pytest.mark.parametrize("algo", ["random_search", "reinforce", "dqn", "a2c", "icm", "ppo"])
def test_every_algorithm_trains_and_evaluates_on_envpool(make_agent, algo, env):
    agent, scores = make_agent(algo, env, seeds=(0, 1), backend="envpool", device="cuda"), {}
    before, after = agent.take_snapshot(), agent.train(UPDATE_COUNT).take_snapshot()
    assert all(tensor.is_cuda and tensor.isfinite().all() for tensor in after.values())
    assert not all(map(torch.equal, before.values(), after.values()))
    list(evaluate_snapshots(agent.job, agent.policy, {0: after}, 2, scores))
    assert len(scores[0]) == 2
