"""Tests on real Ray clusters that listen on loopback only."""

import ipaddress
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from pandas.testing import assert_frame_equal

import curiobench
from curiobench.bench.execution import cluster
from curiobench.bench.experiment.options import Execution
from curiobench.bench.training import loop

pytestmark = pytest.mark.slow

SWEEP = """
envs = ["CartPole-v0"]
backend = "tensor"
seeds = 4
steps = "3k"
num_envs = 4
rollout_steps = 8
hidden = [8]
[[arm]]
label = "First"
algo = "throttled_a2c.py"
sweep = { reward = ["extrinsic", "hybrid"] }
[[arm]]
algo = "a2c"
label = "Built in"
[[arm]]
algo = "a2c"
init_from = "Built in"
"""
THROTTLED_A2C = """
import time
from pathlib import Path

from curiobench.algos.learners import a2c
from curiobench.algos.learners.a2c import Config, Policy
from curiobench.bench.training import loop

THROTTLE_FILE = Path({throttle_file!r})


def train(config, stack, policy):
    for metrics in a2c.train(config, stack, policy):
        if THROTTLE_FILE.exists():
            time.sleep(0.5)
        yield metrics


if THROTTLE_FILE.exists():
    loop.CHECKPOINT_SECONDS = 0.0
"""
FIXED_OPTIONS = {"stack_size": 2, "compile": "off", "device": "cpu", "report": False}


@pytest.fixture
def ray(tmp_path, tmp_path_factory, monkeypatch):
    # Ray writes a token there, once in a process.
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", loop.CHECKPOINT_SECONDS)  # throttled_a2c.py sets it
    Path("sweep.toml").write_text(SWEEP)
    Path("throttled_a2c.py").write_text(THROTTLED_A2C.format(throttle_file=str(tmp_path / "throttle")))
    module = pytest.importorskip("ray")
    yield module
    module.shutdown()


@pytest.fixture
def nodes(ray):
    """A cluster that is already running, with two nodes of one core."""
    from ray.cluster_utils import Cluster

    with cluster.restrict_to_loopback():
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, memory=2**31, node_ip_address="127.0.0.1", include_dashboard=False)
            nodes.wait_for_nodes()
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_ray_address_connects_and_leaves_cluster_running(nodes, spawn, curves):
    curiobench.run("sweep.toml", out="local", **FIXED_OPTIONS)
    for out in ("first", "second"):
        line = f"run sweep.toml --ray-address {nodes.address} --stack-size 2 --compile off --no-report"
        command = spawn(f"{line} --out {out}")
        assert command.wait() == 0, command.stderr.read()
        assert_frame_equal(curves(out), curves("local"), check_exact=True)
    logs = Path(nodes.head_node.get_logs_dir_path())
    assert len(list(logs.glob("python-core-driver-*"))) == 2  # both commands connected to the cluster


def test_node_loss_preserves_runs_and_curves(ray, nodes, wait_until, curves, stacks, capsys):
    curiobench.run("sweep.toml", out="local", **FIXED_OPTIONS)
    Path("throttle").touch()
    ray.init(nodes.address, logging_level="error")
    with ThreadPoolExecutor() as pool:
        future = pool.submit(curiobench.run, "sweep.toml", out="out", executor="ray", **FIXED_OPTIONS)
        try:
            wait_until(lambda: len(list(Path("out").glob("cells/*/*.checkpoint.npz"))) == 2)
            nodes.remove_node(*nodes.worker_nodes, allow_graceful=False)
        finally:
            Path("throttle").unlink()
        assert future.result().failures == []
    assert "a Ray task was lost" in capsys.readouterr().err
    assert [len(stack.resumed_at) for stack in stacks() if stack.resumed_at] == [1]
    assert [run.status for stack in stacks() for run in stack.runs] == ["finished"] * 16
    assert_frame_equal(curves("out"), curves("local"), check_exact=True)
    assert not list(Path("out").rglob("*.checkpoint.npz"))


def test_small_cells_use_cpus_of_gpu_cluster(ray, wait_until, stacks, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Ray does not check that the GPU exists
    with cluster.restrict_to_loopback():
        ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, logging_level="error")
    Path("throttle").touch()
    with ThreadPoolExecutor() as pool:
        options = FIXED_OPTIONS | {"device": "auto"}
        future = pool.submit(curiobench.run, "sweep.toml", out="out", executor="ray", **options)
        try:
            wait_until(lambda: len(list(Path("out").glob("cells/*/*.checkpoint.npz"))) == 2)  # concurrent
        finally:
            Path("throttle").unlink()
        assert future.result().failures == []
    assert {stack.device for stack in stacks()} == {"cpu"}


def test_default_cluster_is_loopback_only_without_usage_reporter(ray):
    executor = cluster.RayExecutor(Execution(device="cpu"))
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    commands = [" ".join(process.cmdline()) for process in processes]
    sockets = [socket for process in processes for socket in process.net_connections()]
    executor.close()
    assert len(sockets) > 4 and not [command for command in commands if "dashboard/dashboard.py" in command]
    addresses = {
        endpoint.ip.removeprefix("::ffff:")
        for sock in sockets
        for endpoint in (sock.laddr, sock.raddr)
        if endpoint
    }
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses


def test_sigint_checkpoints_ray_tasks(ray, spawn, wait_until, is_process_alive, stacks):
    Path("throttle").touch()
    command = spawn("run sweep.toml --executor ray --workers 1 --stack-size 2 --out out")
    (before,) = wait_until(stacks)
    pids = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait() == 130
    (after,) = stacks()
    assert after.runs[0].status == "interrupted" and after.runs[0].steps > before.runs[0].steps
    wait_until(lambda: not any(map(is_process_alive, pids)))
