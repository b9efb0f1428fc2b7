"""Compares curiobench's speed with other libraries, with the same settings: `tox -e peers [-- ROW ...]`.

Each peer runs as one pinned, single-threaded process per core, which is its fastest configuration. Linux only.
"""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

from curiobench.algos.runtime import onednn_matmul
from curiobench.bench import machine
from curiobench.bench.api import format_command_line
from curiobench.bench.speed.matrix import Matrix
from curiobench.bench.speed.measure import measure_speed

CORES = sorted(os.sched_getaffinity(0))
REPEATS = 3
MLP = {"hidden": "64,64", "activation": "relu"}
A2C = {"num_envs": 16, "rollout_steps": 16, **MLP}
EPOCH_SETTINGS = {"epochs": 4, "minibatches": 4}
DQN = {"double": True, "updates_per_step": 1, "n_step": 1, "buffer_size": 10_000, "target_interval": 50}
REJAX, SB3 = "Rejax", "Stable-Baselines3"

PPO = {"num_envs": 8, "rollout_steps": 32, **EPOCH_SETTINGS, **MLP}
SMALL_DQN = {"num_envs": 8, "batch_size": 128, **DQN, **MLP}
MUJOCO = {
    "num_envs": 16,
    "rollout_steps": 64,
    "epochs": 5,
    "minibatches": 4,
    "activation": "relu",
}  # the preset's settings
E3B = {
    "num_envs": 32, "rollout_steps": 32, "epochs": 3, "minibatches": 2, "shared": "64,128", "hidden": "none",
    "activation": "relu", "value_heads": 1, "bonus": "e3b", "width": 32, "feature_size": 16,
}  # fmt: skip

# After warm-up. Peer, algorithm, task, seeds, settings, and the steps of each seed in one of the peer's measurements.
ROWS = {
    "a2c-tensor": (REJAX, "a2c", "CartPole-v1", 16, A2C, 102_400),
    "a2c-tensor-one-seed": (REJAX, "a2c", "CartPole-v1", 1, A2C, 512_000),
    "ppo-tensor": (REJAX, "ppo", "CartPole-v1", 16, PPO, 51_200),
    "dqn-tensor": (REJAX, "dqn", "CartPole-v1", 16, SMALL_DQN, 8_000),
    "a2c-envpool": (SB3, "a2c", "CartPole-v1", 16, A2C, 25_600),
    "a2c-pong": (SB3, "a2c", "Pong-v5", 2, {"num_envs": 16, "rollout_steps": 5}, 800),
    "dqn-pong": (SB3, "dqn", "Pong-v5", 2, {"num_envs": 4, "batch_size": 32, **DQN, "double": False}, 160),
    "ppo-pong": (SB3, "ppo", "Pong-v5", 2, {"num_envs": 8, "rollout_steps": 128, **EPOCH_SETTINGS}, 1024),
    "ppo-halfcheetah": (SB3, "ppo", "HalfCheetah-v4", 6, MUJOCO, 8192),
    "ppo-e3b": (SB3, "ppo", "MiniGrid-KeyCorridorS3R3-v0", 8, E3B, 8192),
}  # fmt: skip
# Whole commands: a row above, and the steps of each seed.
COMMANDS = {
    "a2c-100k": ("a2c-tensor", 100_000),
    "a2c-1M": ("a2c-tensor", 1_000_000),
    "ppo-256k": ("ppo-tensor", 256_000),
    "ppo-2M": ("ppo-tensor", 2_000_000),
    "dqn-100k": ("dqn-tensor", 100_000),
    "a2c-envpool-500k": ("a2c-envpool", 500_000),
    "ppo-e3b-2M": ("ppo-e3b", 2_000_000),
}
# Passes through a 64x64 layer that one step needs, forward and backward. They are nearly all of the arithmetic.
MATMULS_PER_STEP = {"a2c": 1 + 1 + 2 * 2, "ppo": 1 + 1 + 4 * 2 * 3, "dqn": 1 + 128 // 8 * (2 + 3)}


def measure_peer_speed(peer, algo, env, seeds, settings, block_steps, end_to_end):
    """Return the total steps per second of `peer`. With `end_to_end`, the time includes start-up."""
    cores = CORES[:seeds]
    workload = {"peer": peer, "algo": algo, "env": env, "settings": settings, "block": block_steps}
    workload |= {"seeds": -(-seeds // len(cores)), "repeats": 1 if end_to_end else REPEATS}
    start_time = time.perf_counter()
    processes = [
        subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("peer.py")), str(core), json.dumps(workload)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu", "PYTHONWARNINGS": "ignore"},
        )
        for core in cores
    ]
    for process in processes:
        assert "ready\n" in process.stdout, "the peer did not start"
    for process in processes:
        print(file=process.stdin, flush=True)
    speeds = [json.loads(process.stdout.readline()) for process in processes]
    for process in processes:
        process.wait()
    if end_to_end:
        return len(cores) * workload["seeds"] * block_steps / (time.perf_counter() - start_time)
    return statistics.median(map(sum, zip(*speeds, strict=True)))


def measure_training_speed(row, precision, output_directory):
    """Return curiobench's steps per second for `row`, compiled and after warm-up, as in a long run."""
    peer, algo, env, seeds, settings, _ = ROWS[row]
    axes = {
        "algo": (algo,),
        "env": (env,),
        "backend": (select_backend(peer, settings),),
        "seeds": (seeds,),
        "work": ("training",),
    }
    matrix = Matrix(**axes, device="cpu", compile="on", precision=precision, repeats=REPEATS, seconds=2.0)
    (measured,) = measure_speed(matrix, settings, output_directory, "tox -e peers").rows
    return statistics.median(measured.repeats)


def measure_command_speed(row, output_directory, **flags):
    """Return the steps per second of a whole command, including evaluation, cached in `output_directory`."""
    peer, algo, env, seeds, settings, _ = ROWS[row]
    flags = {
        "backend": select_backend(peer, settings),
        "seeds": seeds,
        **settings,
        "device": "cpu",
        "report": False,
    } | flags
    command = (
        f"{sys.executable} -m {format_command_line('train', [algo, env], flags | {'out': output_directory})}"
    )
    caches = dict.fromkeys(["CURIOBENCH_CACHE", "TORCHINDUCTOR_CACHE_DIR"], str(output_directory / "cache"))
    start_time = time.perf_counter()
    subprocess.run(command.split(), check=True, env=os.environ | caches, stderr=subprocess.DEVNULL)
    return seeds * flags["steps"] / (time.perf_counter() - start_time)


def select_backend(peer, settings):
    return "tensor" if peer == REJAX or "bonus" in settings else "envpool"


@functools.cache
def measure_matmuls_per_second():
    """Return one core's peak samples per second through a 64x64 layer, with the faster of torch's libraries."""
    torch.set_num_threads(1)
    weights, x, out = torch.randn(8, 64, 64), torch.randn(8, 64, 256), torch.empty(8, 64, 256)

    def multiply():
        return torch.bmm(weights, x, out=out)

    implementations = [
        multiply,
        *[onednn_matmul.wrap_with_onednn(multiply)] * onednn_matmul.is_onednn_faster(),
    ]
    return (
        8
        * 256
        * 100
        / min(min(timeit.repeat(function, number=100, repeat=20)) for function in implementations)
    )


def iterate_measurements(name, output_directory):
    """Yield the row, the variant, the peer's steps per second and curiobench's, for each measurement of `name`."""
    if name in ROWS:
        peer_speed = measure_peer_speed(*ROWS[name], whole=False)
        for precision in ["float32", *["bfloat16"] * (name.endswith("pong") and machine.has_bfloat16("cpu"))]:
            yield name, precision, peer_speed, measure_training_speed(name, precision, output_directory)
        return
    row, steps = COMMANDS[name]
    # Stable-Baselines3 would need minutes for the whole job, so its speed after start-up is used instead.
    end_to_end = ROWS[row][0] == REJAX
    peer_speed = measure_peer_speed(*ROWS[row][:5], steps if end_to_end else ROWS[row][5], whole=end_to_end)
    yield row, "first use", peer_speed, measure_command_speed(row, output_directory, steps=steps)
    changed_flags = {"seeds": "100-115", "learning_rate": 1.5e-3, "steps": steps + 1024}
    yield (
        row,
        "again, with other seeds, rate and budget",
        peer_speed,
        measure_command_speed(row, output_directory, **changed_flags),
    )


def main():
    print("| Row | Ours | Peer (float32) | Its steps/s | Our steps/s | Ratio | Of the limit |")
    print("|---" * 7 + "|")
    for name in sys.argv[1:] or [*ROWS, *COMMANDS]:
        with tempfile.TemporaryDirectory() as output_directory:
            for row, variant, peer_speed, curiobench_speed in iterate_measurements(
                name, Path(output_directory)
            ):
                peer, algo, env, seeds, *_ = ROWS[row]
                max_speed = len(CORES[:seeds]) * measure_matmuls_per_second() / MATMULS_PER_STEP[algo]
                utilization = f"{curiobench_speed / max_speed:.0%}" if env == "CartPole-v1" else ""
                speeds = f"{peer_speed:,.0f} | {curiobench_speed:,.0f} | {curiobench_speed / peer_speed:.2f}"
                print(f"| {name} | {variant} | {peer} | {speeds} | {utilization} |", flush=True)


if __name__ == "__main__":
    main()
