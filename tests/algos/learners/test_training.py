"""Properties of every algorithm."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.runtime import bonus_rewards
from curiobench.bench.experiment.options import CELL_OPTIONS
from curiobench.bench.experiment.settings import get_field_types
from curiobench.bench.experiment.task_lookup import find_task
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.metadata import extract_metadata
from curiobench.bench.training.evaluation import evaluate_snapshots
from curiobench.envs.tasks.registry import TASKS

ALGORITHMS = sorted(set(loader.ALGORITHMS) - {"icm"})
LEARNERS = ("a2c", "ppo", "reinforce", "dqn")
TASKS_BY_FAMILY = {
    "classic": "Acrobot-v1",
    "atari": "Pong-v5",
    "minigrid": "MiniGrid-DoorKey-5x5-v0",
    "gymnasium": "FrozenLake-v1",
    "mujoco": "Hopper-v4",
    "deep_sea": "DeepSea-4",
    "general": "Blackjack-v1",
    "general.continuous": "LunarLanderContinuous-v3",
    "general.binary": "Taxi-v3",
    "general.frames": "CarRacing-v3",
}
EXACT = dict(rtol=0, atol=0)


def load_builtin_module(kind, name):
    return loader.load_plugin(loader.find_plugin(kind, name))


def assert_weights_are_trained(agent, update_count):
    before, seed_count = agent.take_snapshot(), len(agent.stack.seeds)
    after = agent.train(update_count).take_snapshot()
    assert all(tensor.isfinite().all() and len(tensor) == seed_count for tensor in after.values())
    assert all(not torch.equal(before[name], after[name]) for name in after if name.endswith("weights"))
    for name, value in agent.metrics[-1].items():
        assert value.isfinite().all() and value.shape in ((), (seed_count,)) and not value.requires_grad, name
    assert agent.stack.steps == agent.stack.episode_statistics.steps > 0


def test_all_weights_are_trained(make_agent, variant_settings):
    assert_weights_are_trained(make_agent(**variant_settings), 12)


def test_diverged_seed_leaves_other_seeds_bit_identical(make_agent, variant_settings, backend):
    def inject_nan_score(raw_step):
        return raw_step._replace(score=raw_step.score * torch.tensor([[1], [torch.nan], [1]]))

    reference = make_agent(**variant_settings, backend=backend).train(12)
    diverged = (
        make_agent(**variant_settings, backend=backend, seeds=(0, 7, 2))
        .patch_steps(inject_nan_score)
        .train(12)
    )
    outer_seed_tensors = [
        {path: x[::2] for path, x in agent.copy_checkpoint().items() if x.shape[:1] == (3,)}
        for agent in (reference, diverged)
    ]
    assert_close(*outer_seed_tensors, **EXACT)
    assert not torch.equal(reference.stack.env_groups[0].obs[1], diverged.stack.env_groups[0].obs[1])


def test_training_is_independent_of_stack_size(make_agent, variant_settings):
    stacked, single_seed = (
        make_agent(**variant_settings, seeds=seeds).train(6).take_snapshot() for seeds in [(0, 1, 2), (2,)]
    )
    assert_close({name: tensor[2:] for name, tensor in stacked.items()}, single_seed, rtol=1e-3, atol=1e-4)


def test_training_resumes_from_checkpoint(assert_resumes, variant_settings):
    assert_resumes(**variant_settings)


def test_evaluation_is_repeatable_and_preserves_training_state(make_agent, variant_settings):
    agent = make_agent(**variant_settings, time_limit=12)
    snapshots = {0: agent.take_snapshot(), 1: agent.train(14).take_snapshot()}
    before, batched_scores, single_scores = agent.copy_checkpoint(), {}, {}
    list(evaluate_snapshots(agent.job, agent.policy, snapshots, 3, batched_scores))
    list(evaluate_snapshots(agent.job, agent.policy, {1: snapshots[1]}, 3, single_scores))
    assert batched_scores[1] == pytest.approx(single_scores[1], rel=1e-4)
    assert_close(agent.copy_checkpoint(), before, **EXACT)


@pytest.mark.parametrize("algo", LEARNERS)
def test_learning_rate_is_zero_after_budget(make_agent, algo):
    agent = make_agent(algo, steps=64, final_rate=0.0, standardize_obs=False, center_values=False)
    agent.train(16 if algo == "dqn" else 4)
    assert_close(agent.take_snapshot(), agent.train(2).take_snapshot(), **EXACT)


def test_presets_use_valid_tasks_and_settings():
    learners = [load_builtin_module("algorithm", name) for name in ALGORITHMS]
    for module in [
        *learners,
        *(load_builtin_module("bonus", name) for name in loader.BONUSES),
        bonus_rewards,
    ]:
        valid_settings = {*CELL_OPTIONS, *get_field_types(extract_metadata(module).config)}
        # A learner's presets may also set the bonus's weight and normalisation.
        if module in learners and extract_metadata(module).takes_bonus:
            valid_settings |= set(get_field_types(bonus_rewards.Config))
        for name, preset in getattr(module, "PRESETS", {}).items():
            assert name in TASKS_BY_FAMILY or name in TASKS, (module, name)
            assert set(preset) <= valid_settings, (module, name)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_preset_builds(make_agent, algo):
    for name in {*TASKS_BY_FAMILY.values(), *load_builtin_module("algorithm", algo).PRESETS} - set(
        TASKS_BY_FAMILY
    ):
        task = find_task(name, None).task
        if algo == "dqn" and task.continuous:
            continue
        settings = dict(backend=task.backends[0]) | (dict(reward="hybrid") if algo in LEARNERS else {})
        if task.pixels:  # emulators are slow to start
            settings |= dict(num_envs=2, rollout_steps=8, minibatches=2, buffer_size=100)
        assert make_agent(algo, name, seeds=(0,), small=False, **settings).train(1).stack.steps > 0


@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("random_search", "Pong-v5", dict(mode="blind")),
        ("random_search", "Pong-v5", dict(mode="refine")),
        ("a2c", "Pong-v5", dict(bonus="rnd", precision="bfloat16")),
        ("a2c", "Pong-v5", dict(bonus="shuffled", features="raw", precision="float32")),
        ("a2c", "MsPacman-v5", dict(bonus="icm", recurrent=True, lstm_size=4, frame_size=64)),
        ("a2c", "MsPacman-v5", dict(standardize_frames=True, encoder="flat", frame_size=36)),
        ("dqn", "Pong-v5", dict(preprocessing="difference", encoder="flat", action_subset=(2, 3))),
        ("ppo", "Pong-v5", dict(encoder="small", frame_size=36)),
        ("reinforce", "Pong-v5", dict(encoder="small", optimizer="rmsprop")),
        ("reinforce", "Pong-v5", dict(preprocessing="stack", encoder="nature", baseline="value")),
        *(
            (algo, "MsPacman-v5" if algo == "a2c" else "Pong-v5", dict(reward=reward))
            for algo, reward in itertools.product(LEARNERS, ["extrinsic", "intrinsic", "hybrid"])
        ),
    ],
)
def test_short_training_on_atari(make_agent, algo, env, settings):
    settings |= dict(backend="envpool", num_envs=2, rollout_steps=2, batch_size=2, epochs=1, hidden=())
    agent = make_agent(algo, env, seeds=(0,), time_limit=3, **settings)
    if algo == "random_search":  # in three steps, all candidates would score 0
        agent.patch_steps(lambda raw_step: raw_step._replace(score=torch.tensor([[1.0, 0]])))
    assert_weights_are_trained(agent, 2 if algo in ("a2c", "ppo", "reinforce") else 4)
