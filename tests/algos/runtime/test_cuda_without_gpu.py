"""The CUDA path's requirements on the training loops, checked on the meta device and with a simulated graph."""

import contextlib
import time

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from curiobench.algos.runtime import compiler
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.contract import Envs, RawStep, Simulator
from curiobench.envs.host_device_transfer import HostDeviceBridge
from curiobench.envs.streams import Stream, derive_environment_keys

EXACT = dict(rtol=0, atol=0)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def collect_storage_pointers(tree):
    return {tensor.untyped_storage().data_ptr() for tensor in list_tensors(tree)}


class MetaOnlyMode(TorchDispatchMode):
    """Fails on any operation with a non-meta input or output. Reading a meta tensor's value already raises."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        assert all(tensor.is_meta for tensor in list_tensors((args, kwargs, result))), operation
        return result


class BlankFrameSimulator(Simulator):
    """A simulator of blank Atari frames on any device."""

    actions = 6

    def __init__(self, keys):
        self.keys = keys

    def reset(self):
        return self.keys.new_zeros(*self.keys.shape, 4, 84, 84, dtype=torch.uint8)

    def send(self, action):
        pass

    def recv(self):
        return RawStep(self.reset(), self.reset(), self.keys.float(), *[self.keys > 0] * 3)


@pytest.fixture
def train_on_meta(make_agent, monkeypatch):
    def train_on_meta(algo, **settings):
        with monkeypatch.context() as patch:  # initial weights go through the host, once
            patch.setattr(
                torch.Tensor, "cpu", lambda tensor: torch.eye(*tensor.shape[1:]).expand(tensor.shape)
            )
            settings |= dict(sequence_length=3)
            agent = make_agent(algo, device="meta", rollout_steps=3, epochs=1, **settings)
        agent.train(1)
        with MetaOnlyMode():
            agent.train(4 if algo == "dqn" else 1)  # includes a copy to DQN's target network
        assert all(tensor.is_meta for tensor in agent.copy_checkpoint().values())

    return train_on_meta


def test_training_has_no_host_transfers(train_on_meta, variant_settings):
    train_on_meta(**variant_settings)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("a2c", dict(bonus="icm", recurrent=True, standardize_frames=True)),
        ("dqn", dict(bonus="rnd")),
        ("random_search", {}),
        ("reinforce", {}),
    ],
)
def test_training_on_frames_has_no_host_transfers(train_on_meta, monkeypatch, algo, settings):
    monkeypatch.setattr(
        "curiobench.bench.training.agent.make_envs",
        lambda task, _, keys, *__, **___: Envs(task, BlankFrameSimulator(keys), keys),
    )
    train_on_meta(algo, env="Pong-v5", backend="envpool", seeds=(0,), precision="bfloat16", **settings)


class FakeCudaGraph(TorchDispatchMode):
    """A CPU fake of `torch.cuda.CUDAGraph`.

    Capture has no effect, and replay runs no Python: only the recorded operations, on the recorded memory.
    """

    replay_count = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, parameters = kwargs or {}, operation._schema.arguments
        arguments = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
        mutated_arguments = [
            arguments[parameter.name]
            for parameter in parameters
            if parameter.alias_info and parameter.alias_info.is_write
        ]
        if torch.Tag.inplace_view in operation.tags:
            mutated_arguments = []
        self.overwritten += [(tensor.data, tensor.clone()) for tensor in list_tensors(mutated_arguments)]
        result = operation(*args, **kwargs)
        new_storages = collect_storage_pointers(result) - collect_storage_pointers((args, kwargs))
        if mutated_arguments or new_storages:  # a view launches no kernel
            aliases = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, result))
            self.operations.append((operation, *aliases))
        return result

    @contextlib.contextmanager
    def capture(self, **_):
        with self:
            yield
        assert self.operations, "CUDA warns of an empty graph"
        with torch.inference_mode():
            for tensor, original in reversed(self.overwritten):
                tensor.copy_(original)

    @torch.inference_mode()
    def replay(self):
        FakeCudaGraph.replay_count += 1
        for operation, args, kwargs, outputs in self.operations:
            new_outputs = list_tensors(operation(*args, **kwargs))
            for output, new_output in zip(list_tensors(outputs), new_outputs, strict=True):
                output.copy_(new_output)


@pytest.fixture
def simulated_graphs(monkeypatch):
    """Patch `torch.cuda` so that the real `compiler.CudaGraph` runs on the CPU."""
    monkeypatch.setattr(FakeCudaGraph, "replay_count", 0)
    # On a GPU, streams cache no blocks.
    monkeypatch.setattr("curiobench.envs.streams._BLOCK_SIZE", 0)
    # On a GPU, permutations are sorted by torch, not NumPy.
    monkeypatch.setattr(Stream, "permutations", lambda stream, *shape: stream.uniform(*shape).argsort())
    # A GPU does not use oneDNN for wide layers, and a replay would not switch to it.
    monkeypatch.setattr("curiobench.algos.runtime.onednn_matmul.is_onednn_faster", lambda: False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", FakeCudaGraph.capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)


def test_cuda_graph_applies_each_call_once_and_copies_results(simulated_graphs):
    total, python_calls = torch.zeros(2), []

    def add(amount):
        python_calls.append(None)
        return {"total": total.add_(amount) * 1}

    graph = compiler.CudaGraph(add)
    results = [graph(torch.full((2,), float(amount))) for amount in range(9)]
    assert [int(result["total"][0]) for result in results] == [0, 1, 3, 6, 10, 15, 21, 28, 36]
    assert len(python_calls) == compiler.WARMUP_CALLS + 1
    with pytest.raises(ValueError, match="shape"):
        graph(torch.ones(1))


def test_fake_graph_ignores_out_of_place_state(simulated_graphs):
    values = [torch.zeros(())]
    graph = compiler.CudaGraph(lambda: values.append(values[-1] + 1))
    for _ in range(9):
        graph()
    assert values[-1] == compiler.WARMUP_CALLS + 1


def assert_replay_equals_eager(make_agent, update_count, **settings):
    eager, graphed = make_agent(**settings), make_agent(**settings)
    graphed.stack.compiler.use_cuda_graphs = True
    for envs in graphed.stack.env_groups:
        if not envs.simulator.on_device:
            envs.simulator = HostDeviceBridge(envs.simulator, envs.obs.device)
    assert_close(graphed.train(update_count).metrics, eager.train(update_count).metrics, **EXACT)
    assert_close(graphed.copy_checkpoint(), eager.copy_checkpoint(), **EXACT)
    assert FakeCudaGraph.replay_count > update_count - compiler.WARMUP_CALLS - 1


def test_graph_replay_equals_eager(make_agent, simulated_graphs, variant_settings, backend):
    # With a small budget, schedules change quickly.
    assert_replay_equals_eager(make_agent, 12, **variant_settings, backend=backend, steps=200)


def test_graph_replay_equals_eager_on_long_rollout(make_agent, simulated_graphs):
    assert_replay_equals_eager(make_agent, 4, algo="a2c", reward="intrinsic", rollout_steps=36)


@pytest.mark.parametrize("recurrent", [False, True])
def test_training_is_independent_of_group_completion_order(
    make_agent, simulated_graphs, monkeypatch, recurrent
):
    def make_two_groups(job, num_envs, _):
        keys = derive_environment_keys(job.seeds, num_envs, evaluation=False)
        return [
            make_envs(job.training_spec.task, "envpool", part.contiguous())
            for part in keys.tensor_split(2, 1)
        ]

    monkeypatch.setattr("curiobench.bench.training.agent._make_env_groups", make_two_groups)
    settings = dict(algo="ppo", backend="envpool", recurrent=recurrent, lstm_size=4, sequence_length=2)
    eager, graphed = make_agent(**settings), make_agent(**settings)
    graphed.stack.compiler.use_cuda_graphs, completion_order = True, []

    def delay_recv(envs, delay):
        recv = envs.simulator.recv
        envs.simulator.recv = lambda: (time.sleep(delay), completion_order.append(delay), recv())[-1]
        envs.simulator = HostDeviceBridge(envs.simulator, envs.obs.device)

    for envs, delay in zip(graphed.stack.env_groups, (0.03, 0), strict=True):
        delay_recv(envs, delay)
    assert_close(graphed.train(8).copy_checkpoint(), eager.train(8).copy_checkpoint(), **EXACT)
    assert completion_order != [0.03, 0] * 32


@pytest.mark.parametrize("group_count", [1, 2])
def test_cuda_host_collector_stores_frames_like_eager(make_agent, simulated_graphs, monkeypatch, group_count):
    def make_groups(job, num_envs, _):
        keys = derive_environment_keys(job.seeds, num_envs, evaluation=False).tensor_split(group_count, 1)
        return [make_envs(job.training_spec.task, "envpool", part.contiguous()) for part in keys]

    monkeypatch.setattr("curiobench.bench.training.agent._make_env_groups", make_groups)
    settings = dict(
        env="Breakout-v5", backend="envpool", seeds=(0,), num_envs=2, frame_size=36, encoder="small"
    )
    assert_replay_equals_eager(make_agent, 6, algo="a2c", bonus="rnd", **settings)


@pytest.mark.parametrize("backend", ["tensor", "envpool"])
@pytest.mark.parametrize("use_cuda_graphs", [False, True])
def test_every_collector_stores_policy_outputs(make_agent, simulated_graphs, backend, use_cuda_graphs):
    agent = make_agent("a2c", backend=backend)
    policy, stack = agent.policy, agent.stack
    stack.compiler.use_cuda_graphs, (envs,) = use_cuda_graphs, stack.env_groups
    if use_cuda_graphs and backend == "envpool":
        envs.simulator = HostDeviceBridge(envs.simulator, envs.obs.device)

    def act(obs, noise):
        action = policy.sample(obs, noise)
        log_prob, _, values = policy.assess_heads(obs, action)
        return action, {"log_prob": log_prob, "values": values}

    collect = stack.rollout(act, 6, outputs={"log_prob": (), "values": (1,)})
    for _ in range(compiler.WARMUP_CALLS + 3):
        batch = collect()
        log_prob, _, values = policy.assess_heads(batch.obs, batch.action)
        assert_close(batch.outputs, {"log_prob": log_prob, "values": values})
