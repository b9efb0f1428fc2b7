"""Compiled training against eager. Inductor is slow to start, so most quick tests only trace."""

import functools
import os
import tempfile
from pathlib import Path

import filelock
import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.layers import embedding_bag_linear
from curiobench.algos.runtime import collector, onednn_matmul, torch_internals
from curiobench.algos.runtime.aot_function import AotFunction
from curiobench.bench.execution.worker import TRAIN, run_job
from curiobench.bench.plugins import loader
from curiobench.bench.training import compile_cache
from curiobench.bench.training.precompilation import build_programs
from curiobench.reports.data import records, storage

pytestmark = pytest.mark.integration

UPDATE_COUNT = 5
TINY_SETTINGS = dict(rollout_steps=2, time_limit=3, learning_rate=1e-3)


def list_cache_files(pattern):
    return sorted(Path(os.environ["CURIOBENCH_CACHE"]).rglob(pattern))


def assert_compiled_matches_eager(make_agent, **settings):
    eager, compiled = (
        make_agent(**TINY_SETTINGS | settings, compile=mode).train(UPDATE_COUNT) for mode in ("off", "on")
    )
    assert compiled.stack.compiler.is_compiling and compiled.stack.compiler.eager_notes == []
    assert_close(compiled.metrics, eager.metrics, rtol=1e-3, atol=1e-4)
    assert_close(compiled.copy_checkpoint(), eager.copy_checkpoint(), rtol=1e-3, atol=1e-4)


def test_programs_are_reused_across_seeds_rates_and_budgets(
    make_agent, traced_graphs, variant_settings, backend
):
    common_settings = TINY_SETTINGS | variant_settings | dict(backend=backend, compile="on")
    per_seed_settings = {
        name: 1.3 if name == "max_factor" else 0.3
        for name in make_agent(**common_settings).job.training_spec.per_seed_settings
    }
    make_agent(**common_settings | per_seed_settings, seeds=(7, 8, 9), steps=90).train(UPDATE_COUNT)
    graph_count = len(traced_graphs)
    assert_compiled_matches_eager(make_agent, **variant_settings, backend=backend)
    assert len(traced_graphs) == graph_count > 0


@pytest.mark.slow
def test_every_bonus_traces(make_agent, traced_graphs, combination_settings):
    assert_compiled_matches_eager(make_agent, **combination_settings)
    assert len(traced_graphs) >= 2


@pytest.mark.parametrize(
    "override",
    [dict(hidden=(9,)), dict(activation="tanh"), dict(time_limit=4), dict(seeds=(0, 1)), dict(bonus="rnd")],
)
def test_static_setting_change_builds_new_program(make_agent, traced_graphs, override):
    make_agent("a2c", **TINY_SETTINGS, compile="on").train(1)
    assert_compiled_matches_eager(make_agent, algo="a2c", **override)
    assert len(list_cache_files("*.program")) == 4 and len(traced_graphs) > 2


def test_identical_graphs_are_compiled_once(make_agent, traced_graphs):
    """A lifelong bonus changes only PPO's `compute_targets`, and a task of the same shape only its rollout."""
    common_settings = dict(algo="ppo", standardize_obs=False)
    assert_compiled_matches_eager(make_agent, **common_settings, env="MiniGrid-DoorKey-5x5-v0", bonus="rnd")
    assert len(traced_graphs) == 3
    assert_compiled_matches_eager(make_agent, **common_settings, env="MiniGrid-DoorKey-5x5-v0", bonus="icm")
    assert len(traced_graphs) == 4
    assert_compiled_matches_eager(
        make_agent, **common_settings, env="MiniGrid-KeyCorridorS3R1-v0", bonus="icm"
    )
    assert len(traced_graphs) == 5


@pytest.mark.parametrize("backend", ["tensor", "envpool", "gymnasium"])
def test_copied_files_reuse_the_built_in_libraries(make_agent, traced_graphs, tmp_path, backend):
    settings = dict(algo="ppo", bonus="rnd", backend=backend)
    assert_compiled_matches_eager(make_agent, **settings)
    graph_count = len(traced_graphs)
    (algorithm := tmp_path / "learner.py").write_text(loader.find_plugin("algorithm", "ppo").source.text)
    (bonus := tmp_path / "bonus.py").write_text(loader.find_plugin("bonus", "rnd").source.text)
    assert_compiled_matches_eager(make_agent, **settings | dict(algo=str(algorithm), bonus=str(bonus)))
    assert len(traced_graphs) == graph_count


def test_graphs_with_different_constants_use_different_libraries(traced_graphs, tmp_path):
    for index, constant in enumerate([1.0, 1.0 + 2**-23]):
        program = AotFunction(
            lambda x, constant=constant: x * torch.tensor([constant]), tmp_path / str(index)
        )
        assert program(torch.ones(1)).item() == constant


@pytest.mark.parametrize("corruption", ["none", "truncated", "flipped", "swapped", "deleted"])
@pytest.mark.parametrize("suffix", ["program", "library"])
def test_corrupt_cache_does_not_change_results(make_agent, traced_graphs, suffix, corruption):
    cold_cache_tensors = make_agent("dqn", compile="on").train(UPDATE_COUNT).copy_checkpoint()
    paths = list_cache_files(f"*.{suffix}")
    contents = [path.read_bytes() for path in paths]
    for path, content, other_content in zip(paths, contents, contents[::-1], strict=True):
        flipped = content[:-1] + bytes([content[-1] ^ 1])  # a valid library, but the wrong one
        versions = dict(
            none=content, truncated=content[:-9], flipped=flipped, swapped=other_content, deleted=b""
        )
        path.write_bytes(versions[corruption])
    actual = make_agent("dqn", compile="on").train(UPDATE_COUNT).copy_checkpoint()
    assert_close(actual, cold_cache_tensors, rtol=0, atol=0)
    assert len(traced_graphs) == (4 if suffix == "library" and corruption != "none" else 2)


def test_unwritable_cache_still_compiles(make_agent, traced_graphs, monkeypatch):
    monkeypatch.setenv("CURIOBENCH_CACHE", f"{__file__}/cache")
    monkeypatch.setattr(
        compile_cache, "_get_temporary_directory", functools.cache(tempfile.TemporaryDirectory)
    )
    assert_compiled_matches_eager(make_agent, algo="a2c")
    assert len(traced_graphs) == 2


def test_precompilation_skips_locked_program(make_agent, traced_graphs):
    job = make_agent("dqn", compile="on").job
    with filelock.FileLock(f"{compile_cache.get_program_prefix(job)}-1.lock"):
        build_programs(job)
    assert [path.stem.split("-")[-2] for path in list_cache_files("*.program")] == ["2"]


@pytest.fixture
def force_dynamo(monkeypatch):
    """Compile with `torch.compile`, as on CUDA."""
    monkeypatch.setattr("curiobench.bench.training.agent.get_program_prefix", lambda job: None)


@pytest.fixture
def dynamo_graphs(monkeypatch, force_dynamo):
    """Stub the back end of `torch.compile`, and return its graphs. Recompiling is an error."""
    recorded_graphs = []
    compile = functools.partial(
        torch.compile, backend=lambda graph, _: recorded_graphs.append(graph) or graph.forward
    )
    monkeypatch.setattr(torch, "compile", lambda function, options, **kwargs: compile(function, **kwargs))
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield recorded_graphs
    torch.compiler.reset()


def test_user_file_is_traced_once_by_dynamo(make_agent, dynamo_graphs, tmp_path):
    (path := tmp_path / "user_file.py").write_text(loader.find_plugin("algorithm", "dqn").source.text)
    assert_compiled_matches_eager(make_agent, algo=str(path), bonus="icm")
    assert len(dynamo_graphs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_copied_bonus_is_traced_by_dynamo(make_agent, dynamo_graphs, bonus_settings, algo, tmp_path):
    source = loader.find_plugin("bonus", bonus_settings["bonus"]).source.text
    (path := tmp_path / "user_file.py").write_text(source)
    settings = dict(value_heads=2, recurrent=True, lstm_size=4, sequence_length=2, shuffle_bonus=True)
    assert_compiled_matches_eager(make_agent, algo=algo, **settings, **bonus_settings | dict(bonus=str(path)))
    assert len(dynamo_graphs) >= 2


@pytest.fixture
def embedding_bag_settings(monkeypatch):
    """Settings with enough samples for `embedding_bag` on a grid, and enough weights for blocked gradient norms."""
    monkeypatch.setattr(embedding_bag_linear, "MIN_SAMPLE_COUNT", 8)
    return dict(
        algo="ppo",
        env="MiniGrid-DoorKey-5x5-v0",
        bonus="noveld",
        shared=(8,),
        standardize_obs=False,
        num_envs=8,
    )


def test_traced_embedding_bag_agrees_with_eager(make_agent, traced_graphs, embedding_bag_settings):
    assert_compiled_matches_eager(make_agent, **embedding_bag_settings)
    assert sum("embedding_bag" in graph.code for graph in traced_graphs) == 4


def test_user_file_uses_embedding_bag(make_agent, dynamo_graphs, embedding_bag_settings, tmp_path):
    (path := tmp_path / "user_file.py").write_text(loader.find_plugin("algorithm", "ppo").source.text)
    assert_compiled_matches_eager(make_agent, **embedding_bag_settings | dict(algo=str(path)))
    assert any("embedding_bag" in graph.print_readable(print_output=False) for graph in dynamo_graphs)


@pytest.mark.slow
@pytest.mark.parametrize("is_user_file", [False, True])
def test_inductor_agrees_with_eager_on_embedding_bag(
    make_agent, embedding_bag_settings, tmp_path, is_user_file, request
):
    if is_user_file:
        request.getfixturevalue("force_dynamo")
    (path := tmp_path / "user_file.py").write_text(loader.find_plugin("algorithm", "ppo").source.text)
    assert_compiled_matches_eager(
        make_agent, **embedding_bag_settings | dict(algo=str(path) if is_user_file else "ppo")
    )


def test_onednn_matmul_has_float32_accuracy():
    x = torch.randn(8, 64, 256, generator=torch.Generator().manual_seed(0))
    multiply = onednn_matmul.wrap_with_onednn(torch.bmm) if onednn_matmul.is_onednn_faster() else torch.bmm
    assert_close(multiply(x, x.mT).double(), x.double() @ x.double().mT, rtol=1e-5, atol=1e-4)
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


def test_inductor_agrees_with_eager(make_agent):
    assert_compiled_matches_eager(make_agent, algo="a2c", bonus="icm")


@pytest.mark.slow
def test_inductor_agrees_with_eager_for_every_algorithm(make_agent, variant_settings, backend):
    assert_compiled_matches_eager(make_agent, **variant_settings, backend=backend)


@pytest.mark.slow
def test_inductor_agrees_with_eager_without_unrolling(make_agent):
    assert_compiled_matches_eager(make_agent, algo="a2c", num_envs=collector.UNROLL_ENV_LIMIT)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["a2c", "ppo", "dqn"])
def test_inductor_agrees_with_eager_on_frames(make_agent, algo):
    settings = dict(backend="envpool", precision="float32", num_envs=2, batch_size=2, learning_rate=1e-5)
    assert_compiled_matches_eager(make_agent, algo=algo, env="Pong-v5", seeds=(0,), bonus="icm", **settings)


@pytest.mark.parametrize("mode", ["try", "on"])
def test_missing_compiler_falls_back_to_eager_unless_required(make_agent, monkeypatch, tmp_path, mode):
    def raise_missing_compiler(*_):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch_internals, "build_library", raise_missing_compiler)
    job = make_agent("random", steps=32, compile=mode).job
    *progress_events, final_event = run_job(TRAIN, job, tmp_path, lambda: False)
    if mode == "on":
        assert "no C++ compiler" in final_event.error
    else:
        assert any("running eagerly" in (event.note or "") for event in progress_events)
        record = storage.read_record(job.get_files(tmp_path).record, records.StackRecord)
        assert (final_event.error, record.compiled, record.runs[0].status) == (None, False, "finished")


@pytest.mark.parametrize("backend", ["tensor", "envpool"])
def test_compiled_collector_stores_policy_outputs(make_agent, traced_graphs, backend):
    agent = make_agent("a2c", backend=backend, compile="on")

    def act(obs, noise):
        return agent.policy.sample(obs, noise), {"value": agent.policy.value(obs)}

    batch = agent.stack.rollout(act, 6, outputs={"value": ()})()
    assert_close(batch.outputs, {"value": agent.policy.value(batch.obs)})
