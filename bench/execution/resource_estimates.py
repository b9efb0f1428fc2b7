"""Estimates a cell's memory and compute from its declared `Workload`, so that plans never depend on timing."""

import math
from dataclasses import dataclass
from itertools import pairwise

from curiobench.bench.experiment.training_spec import TrainingSpec

AOT_COMPILE_SECONDS = 16
DYNAMO_COMPILE_SECONDS = 45
CUDA_COMPILE_SECONDS = 35
FRAME_FEATURES = 288  # the size of a bonus's embedding of a frame
TYPICAL_EPISODE_STEPS = 4096  # episodes seldom exceed it, even under a longer time limit
SCAN_SECONDS = 4e-9  # for each element of an episodic memory
WORKER_BYTES = 500 * 2**20  # Python, torch and EnvPool


@dataclass(frozen=True)
class Estimate:
    """The estimated resource use of one seed."""

    memory: int
    dominant_settings: str  # the settings that account for most of `memory`
    checkpoint_bytes: int  # on disk during training
    policy_bytes: int  # on disk after training
    samples: int  # in one gradient step, or in one rollout if there is none
    vector_steps: int
    updates: float


def estimate_resources(training_spec: TrainingSpec) -> Estimate:
    """Estimate the memory, disk space and amount of computation for one seed of `training_spec`."""
    cell, task = training_spec.cell, training_spec.task
    workload, num_envs = training_spec.workload, training_spec.num_envs
    obs_size = math.prod(task.obs_shape) + task.options.noisy_tv
    frame_area = math.prod(task.obs_shape[1:]) * task.pixels
    uses_nature_cnn = task.pixels and workload.encoder == "nature"
    widths = [
        512 if uses_nature_cnn else obs_size,
        *[4 * workload.lstm_size] * (2 * bool(workload.lstm_size)),
        *workload.hidden,
        8,
    ]
    mlp_weight_count = sum(a * b for a, b in pairwise(widths))
    # The Nature network's last convolution has about one feature for every two pixels.
    weight_count = 2 * mlp_weight_count + 512 * frame_area / 2 * uses_nature_cnn
    activation_count = 2 * sum(widths) + (3 * frame_area + obs_size) * uses_nature_cnn
    bonus_memory_bytes = 0
    if bonus := training_spec.bonus_workload:
        width = max(bonus.hidden, default=0)
        samples = max(num_envs * workload.rollout_steps, workload.replayed)
        item_size = FRAME_FEATURES if task.pixels and bonus.item_size else max(bonus.item_size, 1)
        bonus_memory_bytes = 12 * (
            num_envs * max(bonus.remembered, item_size) * item_size + samples * bonus.compared
        )
        weight_count += width * (2 * widths[0] + 7 * width)
        activation_count += 8 * width + 70_000 * task.pixels

    rollout_size = num_envs * workload.rollout_steps
    frame_bytes = task.obs_bytes // task.frame_stack * (1 if task.pixels else 2)
    replay_bytes = min(workload.buffer_size, cell.steps + 2 * num_envs) * (frame_bytes + 32)
    snapshot_count = 0 if task.pixels else 20
    bytes_by_setting = {
        "buffer_size": replay_bytes,
        "num_envs or rollout_steps": rollout_size * (5 * task.obs_bytes + 200 + 8 * activation_count)
        + num_envs * (task.simulator_bytes + 24 * mlp_weight_count * workload.population),
        "batch_size": workload.replayed * (4 * task.obs_bytes + 8 * activation_count),
        "memory_size": bonus_memory_bytes,
        "hidden": 4 * weight_count * (10 + 2 * snapshot_count),
        "eval_episodes": cell.protocol["eval_episodes"] * task.simulator_bytes,
    }
    vector_steps = math.ceil(cell.steps / max(num_envs, 1))
    return Estimate(
        memory=int(sum(bytes_by_setting.values())),
        dominant_settings=max(bytes_by_setting, key=bytes_by_setting.__getitem__),
        checkpoint_bytes=int(replay_bytes + bonus_memory_bytes / 3 + 4 * weight_count * (4 + snapshot_count)),
        policy_bytes=int(4 * weight_count) + 20_000,
        samples=max(workload.batch_size or rollout_size, 1),
        vector_steps=vector_steps,
        updates=vector_steps * workload.updates / workload.rollout_steps,
    )


def should_compile(training_spec: TrainingSpec, device: str, run_count: int) -> bool:
    """Return whether compiling a stack of `run_count` runs should save more time than a cold compile takes."""
    estimate, workload = estimate_resources(training_spec), training_spec.workload
    if device == "cuda" and training_spec.built_in:
        # CUDA graphs already remove launch overhead, so compiling saves only kernels and their memory traffic.
        is_tensor_backend = training_spec.cell.backend == "tensor"
        step_seconds = training_spec.task.eager_seconds / 4 if is_tensor_backend else 40e-6
        saved_seconds = (
            estimate.vector_steps * step_seconds
            + estimate.updates * 0.7e-3
            + is_tensor_backend * run_count * training_spec.cell.steps * 60e-9
        )
        return saved_seconds > CUDA_COMPILE_SECONDS
    ahead_of_time = device == "cpu"
    if training_spec.task.pixels and device == "cpu":
        # Most of the time goes to convolutions and the emulator. A flat encoder's sparse sums do not compile.
        is_compilable = workload.encoder != "flat"
        saved_seconds = (training_spec.cell.steps * 100e-6 + estimate.updates * 4e-3) * is_compilable
    else:
        step_seconds = training_spec.task.eager_seconds if training_spec.cell.backend == "tensor" else 40e-6
        saved_seconds = estimate.vector_steps * step_seconds + estimate.updates * 1.6e-3
    saved_seconds -= run_count * _estimate_memory_scan_seconds(training_spec)
    return saved_seconds > (AOT_COMPILE_SECONDS if ahead_of_time else DYNAMO_COMPILE_SECONDS)


def _estimate_memory_scan_seconds(training_spec: TrainingSpec) -> float:
    """Return one run's time spent scanning unused episodic memory, which only compiled code does."""
    bonus = training_spec.bonus_workload
    if not bonus or (unused_size := bonus.remembered - TYPICAL_EPISODE_STEPS) <= 0:
        return 0.0
    item_size = FRAME_FEATURES if training_spec.task.pixels and bonus.item_size else max(bonus.item_size, 1)
    elements_per_step = item_size / training_spec.workload.rollout_steps + bonus.compared / bonus.remembered
    return training_spec.cell.steps * unused_size * elements_per_step * SCAN_SECONDS


def format_bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
