"""Runs the GPU tests and benchmarks: `python tests/benchmarks/gpu.py [PART ...]`, writing under `results/gpu`.

It prints the GPU's name and a line for each measurement, and exits with 1 if a test fails or a target is missed.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import curiobench
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.speed.matrix import Matrix
from curiobench.bench.speed.measure import measure_speed
from curiobench.bench.training.agent import Agent
from curiobench.bench.training.jobs import Job
from curiobench.reports.data import records, storage

OUTPUT_DIRECTORY = Path("results/gpu")
LEANRL_BREAKOUT = 6_809  # steps per second, as LeanRL publishes for PPO on an H100
KEY_CORRIDOR = "MiniGrid-KeyCorridorS3R3-v0"
PONG_SETTINGS = {
    "steps": "600k", "num_envs": 32, "rollout_steps": 32, "learning_rate": 6e-4, "final_rate": 0.3, "clip": 0.2,
    "standardize_frames": True,
}  # fmt: skip
CUDA_CALLS = {
    "graphs": "GraphLaunch",
    "kernels": "LaunchKernel",
    "copies": "Memcpy",
    "waits": "StreamSynchronize",
}


def measure_training_speeds(
    algo, env, seeds, num_envs=(), device="cuda", compile="off", backend=(), seconds=1.0, **settings
):
    """Return training steps per second after warm-up, for each combination of `seeds` and `num_envs`."""
    axes = {"algo": (algo,), "env": (env,), "seeds": seeds, "num_envs": num_envs, "backend": backend}
    matrix = Matrix(**axes, work=("training",), device=device, compile=compile, repeats=3, seconds=seconds)
    print(f"On {device}, with --compile {compile}:", flush=True)
    rows = measure_speed(matrix, settings, OUTPUT_DIRECTORY, "python tests/benchmarks/gpu.py").rows
    return [statistics.median(row.repeats) for row in rows]


def check_target(name, measured, minimum):
    is_met = measured >= minimum
    print(f"{name}: {measured:,.1f}, target {minimum:,}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def run_gpu_tests():
    return not subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests"]).returncode


def run_check_command():
    return not subprocess.run([sys.executable, "-m", "curiobench", "check"]).returncode


def count_cuda_calls():
    """Print the number of CUDA API calls per vector step, including those of learning."""
    tasks = [
        ("CartPole-v1", "envpool"),
        ("CartPole-v1", "tensor"),
        (KEY_CORRIDOR, "tensor"),
        ("Pong-v5", "envpool"),
    ]
    for (env, backend), algo in itertools.product(tasks, ("a2c", "ppo", "dqn")):
        training_spec = resolve_cell(
            algo, env, {"backend": backend, "learning_starts": 0, "buffer_size": 10_000}
        )
        agent = Agent(Job(training_spec, (0,), "cuda", threads=4))
        stack, updates = agent.stack, agent.iterate_updates()
        next(updates)
        while stack.compiler.warmup_calls_left:
            next(updates)
        start_steps = stack.steps
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            while stack.steps - start_steps < 32 * training_spec.num_envs:
                next(updates)
        names = [event.name for event in profile.events() if event.name.startswith("cu")]
        steps = (stack.steps - start_steps) / training_spec.num_envs
        counts = (
            f"{sum(call in name for name in names) / steps:.2f} {kind}" for kind, call in CUDA_CALLS.items()
        )
        print(f"{algo} on {env}, {backend}: {', '.join(counts)}", flush=True)
    return True


def benchmark_breakout():
    """Check PPO's speed on Breakout against LeanRL, whose settings are the preset's with 8 environments."""
    (speed_8_envs,) = measure_training_speeds("ppo", "Breakout-v5", (1,), compile="on", seconds=2.0)
    (speed_64_envs,) = measure_training_speeds("ppo", "Breakout-v5", (1,), (64,), seconds=2.0)
    return all(
        [
            check_target("PPO on Breakout, 8 environments, steps/s", speed_8_envs, LEANRL_BREAKOUT),
            check_target("PPO on Breakout, 64 environments, steps/s", speed_64_envs, 2 * LEANRL_BREAKOUT),
        ]
    )


def benchmark_pong():
    """Check that PPO learns Pong within 60 s from worker start to the end of training, one seed at a time."""
    targets_met = []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as output_directory:
            curiobench.train(
                "ppo", "Pong-v5", out=output_directory, seeds=[seed], report=False, **PONG_SETTINGS
            )
            (record,) = (
                storage.read_record(path, records.StackRecord)
                for path in Path(output_directory).glob("cells/*/*.json")
            )
        seconds = record.timings.total - record.timings.evaluation
        name = f"Pong, seed {seed}, evaluated after {seconds:.1f} s of at most 60"
        targets_met.append(check_target(name, record.runs[0].final_return, 18) and seconds <= 60)
    return all(targets_met)


def benchmark_cartpole():
    """Check PPO's speed on tensor CartPole with PureJaxRL's batch sizes."""
    batch_settings = {"rollout_steps": 128, "epochs": 4, "minibatches": 4}
    (speed,) = measure_training_speeds(
        "ppo", "CartPole-v1", (2048,), (4,), compile="on", backend=("tensor",), **batch_settings
    )
    return check_target("PPO on tensor CartPole, 2,048 seeds, steps/s", speed, 20_000_000)


def benchmark_minigrid():
    """Check PPO's speed on tensor MiniGrid with NAVIX's batch sizes and the preset's network."""
    batch_settings = {"rollout_steps": 128, "epochs": 1, "minibatches": 8}
    (speed,) = measure_training_speeds(
        "ppo", "MiniGrid-DoorKey-8x8-v0", (768,), (16,), compile="on", **batch_settings
    )
    return check_target("PPO on tensor MiniGrid, 768 seeds, steps/s", speed, 42_000_000)


def compare_devices():
    """Print the CPU and GPU speeds on which `--device auto` is based."""
    for device in ("cuda", "cpu"):
        measure_training_speeds("a2c", "CartPole-v1", (16, 64), device=device, seconds=0.4)
        measure_training_speeds(
            "a2c", "CartPole-v1", (16, 64), device=device, seconds=0.4, backend=("tensor",)
        )
        measure_training_speeds("ppo", KEY_CORRIDOR, (8, 64), device=device, seconds=0.4, bonus="noveld")
        measure_training_speeds("a2c", "Pong-v5", (1,), device=device, seconds=0.4)
    return True


PARTS = {
    "tests": run_gpu_tests,
    "check": run_check_command,
    "launches": count_cuda_calls,
    "breakout": benchmark_breakout,
    "pong": benchmark_pong,
    "cartpole": benchmark_cartpole,
    "minigrid": benchmark_minigrid,
    "devices": compare_devices,
}

if __name__ == "__main__":
    names = sys.argv[1:] or PARTS
    if not torch.cuda.is_available() or set(names) - set(PARTS):
        sys.exit(f"This needs a CUDA GPU, and takes any of these parts: {', '.join(PARTS)}")
    print(torch.cuda.get_device_name(), flush=True)
    sys.exit(0 if all([PARTS[name]() for name in names]) else 1)
