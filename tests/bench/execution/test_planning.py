from collections import deque
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curiobench.bench.execution import local, planning
from curiobench.bench.execution.resource_estimates import estimate_resources, should_compile
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.expansion import read_experiment
from curiobench.bench.experiment.options import Hardware
from curiobench.bench.input_errors import InputError
from curiobench.bench.training.jobs import Job, JobEnded

TRAINING_SPEC = resolve_cell("a2c", "CartPole-v1", {})


@given(st.integers(1, 40), st.integers(0, 20), st.integers(1, 12))
def test_shards_partition_seeds_evenly(seed_count, cell_index, shard_count):
    seed_blocks = [
        planning.select_shard_seeds(range(seed_count), cell_index, (index + 1, shard_count))
        for index in range(shard_count)
    ]
    assert sorted(seed for block in seed_blocks for seed in block) == list(range(seed_count))
    assert max(map(len, seed_blocks)) - min(map(len, seed_blocks)) <= 1


@given(st.integers(1, 300), st.integers(1, 5), st.integers(1, 16), st.none() | st.integers(1, 20))
def test_stacks_partition_seeds_and_fill_slots(seed_count, cell_count, slots, stack_size):
    resources = planning.Resources("cpu", slots, slots, 10**11)
    stacks = planning.split_seeds(
        TRAINING_SPEC, range(seed_count), cell_count, Hardware(stack_size=stack_size), resources
    )
    assert [seed for stack in stacks for seed in stack] == list(range(seed_count)) and all(stacks)
    if stack_size:
        assert max(map(len, stacks)) <= stack_size
    else:
        assert len(stacks) * cell_count >= min(slots, seed_count * cell_count)


def test_memory_error_names_estimate_and_setting():
    training_spec = resolve_cell("dqn", "Pong-v5", {"steps": "10M", "buffer_size": "1M"})
    with pytest.raises(InputError, match=r"needs about [78]\.\d GB .* 4\.0 GB is free: lower buffer_size"):
        planning.split_seeds(training_spec, [0], 1, Hardware(), planning.Resources("cpu", 2, 2, 4 * 10**9))
    with pytest.raises(InputError, match="lower stack_size"):
        planning.split_seeds(
            training_spec, [0, 1], 1, Hardware(stack_size=2), planning.Resources("cpu", 2, 2, 10**10)
        )


@pytest.mark.parametrize(("memory", "expected_concurrency"), [(10, 1), (12, 2), (100, 3)])
def test_concurrency_is_limited_by_memory(monkeypatch, memory, expected_concurrency):
    class FakeWorker:
        job = connection = None

        def __init__(self, *_):
            self.send = lambda message: None

    executor, busy_counts = local.LocalExecutor(planning.Resources("cpu", 3, 3, memory), 1), []
    monkeypatch.setattr(local, "Worker", FakeWorker)
    monkeypatch.setattr(local, "wait", lambda busy, timeout: busy_counts.append(len(busy)) or [])
    monkeypatch.setattr(executor, "_poll_worker", lambda *_: JobEnded())
    jobs = deque(Job(TRAINING_SPEC, (seed,), concurrency=3, memory=6) for seed in range(6))
    assert len(list(executor.run(jobs, Path(), lambda: False))) == 6
    assert max(busy_counts) == expected_concurrency


@pytest.mark.parametrize("suite", ["quickstart", "ci"])
def test_short_suites_are_not_compiled(suite):
    assert not any(should_compile(item.training_spec, "cpu", 8) for item in read_experiment(suite, {}).items)


def test_device_is_chosen_per_cell(monkeypatch):
    monkeypatch.setattr(planning.gpus, "detect_gpus", lambda: planning.gpus.GpuInfo([80 * 10**9]))
    monkeypatch.setattr(planning.machine, "count_cores", lambda: 4)
    monkeypatch.setattr(planning.machine, "get_free_memory", lambda: 64 * 10**9)
    requested_runs = [
        (resolve_cell("ppo", "Pong-v5", {}), range(1)),
        (resolve_cell("a2c", "CartPole-v1", {"backend": "gymnasium"}), range(2048)),
        (resolve_cell("a2c", "CartPole-v1", {"backend": "tensor"}), range(2048)),
        (resolve_cell("a2c", "Acrobot-v1", {"backend": "tensor"}), range(8)),
    ]
    partitions = planning.partition_by_device(
        requested_runs, Hardware(), planning.detect_local_resources(Hardware())
    )
    assert [(resources.device, resources.slots, runs) for runs, resources in partitions] == [
        ("cpu", 4, requested_runs[1::2]),
        ("cuda", 1, requested_runs[::2]),
    ]
    cuda_hardware = Hardware(device="cuda")
    partitions = planning.partition_by_device(
        requested_runs, cuda_hardware, planning.detect_local_resources(cuda_hardware)
    )
    assert [(resources.device, runs) for runs, resources in partitions] == [
        ("cuda", [requested_runs[0], *requested_runs[2:]]),
        ("cuda", [requested_runs[1]]),
    ]
    assert [
        len(stack) for stack in planning.group_into_stacks(partitions[1][0], cuda_hardware, partitions[1][1])
    ] == [512] * 4


def test_cluster_partitions_by_device_without_sharing_gpus():
    pong = resolve_cell("a2c", "Pong-v5", {})
    pixel_runs = replace(pong, cell=msgspec.structs.replace(pong.cell, backend="gymnasium")), range(8)
    small_runs = resolve_cell("a2c", "CartPole-v1", {}), range(8)
    resources = planning.compute_resources(Hardware(), 16, 64 * 10**9, [80 * 10**9] * 2)
    partitions = planning.partition_by_device([pixel_runs, small_runs], Hardware(), resources)
    assert [
        (device_resources.device, device_resources.slots, runs) for runs, device_resources in partitions
    ] == [
        ("cpu", 16, [small_runs]),
        ("cuda", 2, [pixel_runs]),
    ]


@pytest.mark.parametrize(
    ("gpu_gb", "host_gb", "flags", "slots"),
    [
        (80, 64, {}, 4),
        (6, 64, {}, 2),
        (80, 5, {}, 2),
        (80, 64, dict(workers=3), 3),
        (10, 64, dict(stack_size=32), 1),
    ],
)
def test_gymnasium_pixel_workers_share_gpu(monkeypatch, gpu_gb, host_gb, flags, slots):
    monkeypatch.setattr(planning.gpus, "detect_gpus", lambda: planning.gpus.GpuInfo([gpu_gb * 10**9]))
    monkeypatch.setattr(planning.machine, "count_cores", lambda: 4)
    monkeypatch.setattr(planning.machine, "get_free_memory", lambda: host_gb * 10**9)
    pong, hardware = resolve_cell("a2c", "Pong-v5", {}), Hardware(**flags)
    training_spec = replace(pong, cell=msgspec.structs.replace(pong.cell, backend="gymnasium"))
    ((runs, resources),) = planning.partition_by_device(
        [(training_spec, range(64))], hardware, planning.detect_local_resources(hardware)
    )
    stacks = planning.group_into_stacks(runs, hardware, resources)
    assert (resources.device, resources.slots) == ("cuda", slots) and len(stacks) >= slots
    max_worker_memory = (
        planning.CONTEXT_BYTES + max(map(len, stacks)) * estimate_resources(training_spec).memory
    )
    assert slots * max_worker_memory < gpu_gb * 10**9


@pytest.mark.parametrize(
    ("env", "steps", "run_count", "expected"),
    [
        ("Pong-v5", "600k", 1, False),
        ("Pong-v5", "10M", 1, True),
        ("MiniGrid-KeyCorridorS3R3-v0", "400k", 8, False),
        ("MiniGrid-KeyCorridorS3R3-v0", "400k", 2048, True),
    ],
)
def test_cuda_compiles_only_long_or_wide_stacks(env, steps, run_count, expected):
    assert should_compile(resolve_cell("ppo", env, {"steps": steps}), "cuda", run_count) == expected
