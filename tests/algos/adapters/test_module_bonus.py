"""Bonuses that users write as ordinary single-seed modules."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.adapters.module_bonus import ModuleBonus
from curiobench.algos.adapters.vmapped_bonus import VmappedBonus
from curiobench.algos.runtime import module_bonus_selection
from curiobench.bench.training.loop import train_stack

FORWARD_MODEL_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(spaces.obs_shape[0], 8), nn.Dropout(0.1), nn.Linear(8, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, obs, action, next_obs):
        self.calls += 1
        error = (self.model(obs) - next_obs - 1).square().mean(-1)
        return error, error.mean()
"""
DISTILLATION_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.target, self.model = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, obs, action, next_obs):
        with torch.no_grad():
            target_features = self.target(next_obs)
        error = (self.model(next_obs) - target_features).square().mean(-1)
        return error, error.mean()
"""
ACTION_COUNT_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.counts = {}

    def forward(self, obs, action, next_obs):
        for index in action.tolist():
            self.counts[index] = self.counts.get(index, 0) + 1
        return torch.tensor([self.counts[index] ** -0.5 for index in action.tolist()])
"""
COUNTER_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.calls = {initial}

    def forward(self, obs, action, next_obs):
        self.calls += 1
        return obs[:, 0].abs() / self.calls
"""
EPISODE_LENGTH_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.register_buffer("length", torch.zeros(spaces.num_envs))

    def forward(self, obs, action, next_obs, first):
        lengths = [self.length.copy_(self.length * ~is_first + 1).clone() for is_first in first]
        return torch.stack(lengths), {"starts": first.sum(), "envs": obs.shape[1]}
"""
REMEMBER_BODY = """
    def __init__(self, config, spaces):
        super().__init__()
        self.register_buffer("step_count", torch.zeros(()))

    def remember(self, next_obs):
        self.step_count += next_obs.shape[0] * next_obs.shape[1]

    def forward(self, obs, action, next_obs):
        return self.step_count.expand(len(obs))
"""


@pytest.fixture
def write_bonus_file(tmp_path):
    def write_bonus_file(body, declarations=""):
        path = tmp_path / "user_bonus.py"
        header = f"import torch\nfrom torch import nn\n{declarations}\nclass Bonus(nn.Module):\n"
        path.write_text(header + textwrap.indent(textwrap.dedent(body), "    "))
        return str(path)

    return write_bonus_file


@pytest.mark.parametrize("algo", ["a2c", "ppo", "reinforce", "dqn"])
def test_module_trains_with_every_learner(make_agent, write_bonus_file, algo):
    agent = make_agent(algo, bonus=write_bonus_file(FORWARD_MODEL_BODY))
    before = [module.model[2].bias.clone() for module in agent.stack.rewards.bonus.modules]
    assert agent.train(6).metrics[-1]["bonus_loss"].shape == (3,)
    for module, bias in zip(agent.stack.rewards.bonus.modules, before, strict=True):
        assert (module.model[2].bias > bias).all()


def test_unused_weights_are_unchanged(make_agent, write_bonus_file):
    agent = make_agent("a2c", bonus=write_bonus_file(DISTILLATION_BODY))
    tensors = agent.stack.rewards.bonus.tensors
    target, model = tensors["bonus.target.weight"].clone(), tensors["bonus.model.weight"].clone()
    agent.train(2)
    assert torch.equal(tensors["bonus.target.weight"], target)
    assert not torch.equal(tensors["bonus.model.weight"], model)


@pytest.fixture(params=["distillation", "remember", "episodic", "assigned buffer"])
def vmappable_bonus(request, write_bonus_file):
    assigning_body = REMEMBER_BODY.replace("self.step_count +=", "self.step_count = self.step_count +")
    arguments = {
        "distillation": [DISTILLATION_BODY],
        "remember": [REMEMBER_BODY],
        "episodic": [EPISODE_LENGTH_BODY, "EPISODIC = True"],
        "assigned buffer": [assigning_body],
    }
    return write_bonus_file(*arguments[request.param])


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_vmapped_module_matches_sequential(make_agent, vmappable_bonus, monkeypatch, algo):
    vmapped = make_agent(algo, bonus=vmappable_bonus).train(5)
    monkeypatch.setattr(module_bonus_selection, "_try_vmap", lambda *_: "it is disabled")
    sequential = make_agent(algo, bonus=vmappable_bonus).train(5)
    assert (type(vmapped.stack.rewards.bonus), type(sequential.stack.rewards.bonus)) == (
        VmappedBonus,
        ModuleBonus,
    )
    assert_close(vmapped.metrics, sequential.metrics, rtol=1e-3, atol=1e-5)


@pytest.mark.integration
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_vmapped_module_compiles(make_agent, vmappable_bonus, traced_graphs, algo):
    eager, compiled = (
        make_agent(algo, bonus=vmappable_bonus, compile=mode).train(5) for mode in ("off", "on")
    )
    assert traced_graphs and compiled.stack.compiler.eager_notes == []
    assert_close(compiled.copy_checkpoint(), eager.copy_checkpoint(), rtol=1e-3, atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (FORWARD_MODEL_BODY, "random"),
        (ACTION_COUNT_BODY, "vmap fails"),
        (COUNTER_BODY.format(initial="0"), "bonus.calls, which is not a buffer"),
        (COUNTER_BODY.format(initial="torch.zeros(())"), "neither a parameter nor a buffer"),
    ],
    ids=["dropout", "dict", "counter", "plain tensor"],
)
def test_only_the_function_with_a_sequential_module_runs_eagerly(
    make_agent, write_bonus_file, traced_graphs, tmp_path, body, reason
):
    def train(mode):
        job = make_agent("ppo", bonus=write_bonus_file(body), steps=64, compile=mode).job
        (results_directory := tmp_path / mode).mkdir()
        events = list(train_stack(job, results_directory, lambda: False))
        bonuses = [row["raw_bonus"] for event in events for _, row in event.rows if "raw_bonus" in row]
        return bonuses, [event.note for event in events if event.note]

    (expected, _), (actual, (note,)) = train("off"), train("on")
    assert expected and actual == pytest.approx(expected, rel=1e-3)
    assert note.startswith("compute_targets runs eagerly") and reason in note
    assert len(traced_graphs) == 2  # the rollout and the update


def test_module_rng_depends_only_on_seed(make_agent, write_bonus_file):
    def train_weights(seeds):
        before = torch.get_rng_state()
        agent = make_agent("a2c", seeds=seeds, bonus=write_bonus_file(FORWARD_MODEL_BODY)).train(3)
        assert torch.equal(torch.get_rng_state(), before)
        torch.rand(1)
        return [module.model[0].weight for module in agent.stack.rewards.bonus.modules]

    first, second = train_weights((0, 1)), train_weights((5, 1))
    assert torch.equal(first[1], second[1])
    assert not torch.equal(first[0], second[0])


def test_weights_and_buffers_resume(make_agent, assert_resumes, write_bonus_file):
    agent = make_agent("a2c", bonus=write_bonus_file(FORWARD_MODEL_BODY)).train(3)
    assert agent.stack.checkpoint_registry.find_unsaved_state() is None
    assert_resumes(algo="a2c", bonus=write_bonus_file(FORWARD_MODEL_BODY))


def test_dict_state_is_per_seed_and_reported_as_unsaved(make_agent, write_bonus_file):
    stack = make_agent("a2c", bonus=write_bonus_file(ACTION_COUNT_BODY)).train(3).stack
    bonus = stack.rewards.bonus
    assert [sum(module.counts.values()) for module in bonus.modules] == [48] * 3
    assert stack.checkpoint_registry.find_unsaved_state().startswith("rewards.bonus.modules.0.")


def test_wrong_bonus_shape_is_rejected(make_agent, write_bonus_file):
    agent = make_agent(
        "a2c", bonus=write_bonus_file(FORWARD_MODEL_BODY.replace("return error,", "return error[:, None],"))
    )
    with pytest.raises(ValueError, match=r"shape \[16\]"):
        agent.train(1)


@pytest.mark.parametrize("step_count", [1, 7])
def test_episodic_module_receives_episode_starts(make_agent, write_bonus_file, step_count):
    agent = make_agent("a2c", bonus=write_bonus_file(EPISODE_LENGTH_BODY, "EPISODIC = True"), time_limit=15)
    collect, end_counts = agent.stack.rollout(agent.policy.sample, step_count), torch.zeros(2)
    for _ in range(28 // step_count):
        batch = collect()
        assert torch.equal(batch.bonus, batch.length)
        assert torch.equal(agent.stack.bonus_metrics["starts"], (batch.length == 1).sum((1, 2)).float())
        end_counts += torch.stack([batch.terminated.sum(), batch.truncated.sum()])
    assert end_counts.all()


@pytest.mark.parametrize("algo", ["a2c", "ppo", "reinforce", "dqn"])
def test_episodic_module_logs_metrics_and_resumes(make_agent, assert_resumes, write_bonus_file, algo):
    settings = dict(algo=algo, bonus=write_bonus_file(EPISODE_LENGTH_BODY, "EPISODIC = True"))
    assert make_agent(**settings).train(3).metrics[-1]["envs"].tolist() == [4, 4, 4]
    assert_resumes(**settings)


def test_module_may_return_loss_and_metrics(make_agent, write_bonus_file):
    body = FORWARD_MODEL_BODY.replace(
        "error.mean()", "error.mean(), {'errors': error, 'calls': int(self.calls)}"
    )
    metrics = make_agent("a2c", bonus=write_bonus_file(body)).train(2).metrics[-1]
    assert metrics["calls"].tolist() == [2, 2, 2]
    assert_close([metrics["errors"], metrics["bonus_loss"]], [metrics["raw_bonus"]] * 2)
    assert not metrics["errors"].requires_grad


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_remember_is_called_once_per_rollout(make_agent, assert_resumes, write_bonus_file, algo):
    agent = make_agent(algo, bonus=write_bonus_file(REMEMBER_BODY), updates_per_step=3.0).train(5)
    assert agent.metrics[-1]["raw_bonus"].tolist() == [agent.stack.steps] * 3
    assert_resumes(algo=algo, bonus=write_bonus_file(REMEMBER_BODY))


@pytest.mark.parametrize(("coded_obs", "width"), [(False, 16), (True, 4)])
def test_module_receives_codes_only_with_coded_obs(make_agent, write_bonus_file, coded_obs, width):
    body = """
    def __init__(self, config, spaces):
        super().__init__()
        self.spaces = spaces

    def forward(self, obs, action, next_obs):
        return self.spaces.features(obs).sum(1), {"width": obs.shape[1]}
    """
    (metrics,) = (
        make_agent("a2c", "DeepSea-4", bonus=write_bonus_file(body, f"CODED_OBS = {coded_obs}"))
        .train(1)
        .metrics
    )
    assert (metrics["width"].tolist(), metrics["raw_bonus"].tolist()) == ([width] * 3, [1] * 3)


def test_shuffle_bonus_permutes_module_bonus(make_agent, write_bonus_file):
    settings = dict(reward="intrinsic", normalize_bonus=False, shuffle_bonus=True)
    agent = make_agent("a2c", bonus=write_bonus_file(EPISODE_LENGTH_BODY, "EPISODIC = True"), **settings)
    batch = agent.stack.rollout(agent.policy.sample, 20)()
    unshuffled, shuffled = batch.length.flatten(1), agent.stack.rewards(batch)[0].reward.flatten(1)
    assert torch.equal(shuffled.sort().values, unshuffled.sort().values)
    assert (shuffled == unshuffled).float().mean() < 0.35  # a fifth by chance
    assert not torch.equal(shuffled[0], shuffled[1])


def test_documented_e3b_matches_builtin(make_agent, tmp_path):
    manual_text = (Path(__file__).parents[3] / "docs/extending.md").read_text()
    (path := tmp_path / "user_bonus.py").write_text(
        re.search(r"file=my_e3b.py\n(.*?)```", manual_text, re.DOTALL)[1]
    )
    documented, builtin = (make_agent("a2c", seeds=(0,), bonus=name) for name in (str(path), "e3b"))
    encoder = documented.stack.rewards.bonus.caller.bonus.encoder  # the first seed's initial weights
    documented.stack.rewards.bonus.learning_rate = 0.0
    builtin.stack.rewards.bonus.features = lambda obs, _, next_obs: (encoder(obs), encoder(next_obs), {})
    collectors = [agent.stack.rollout(agent.policy.sample, 3) for agent in (documented, builtin)]
    for _ in range(4):
        assert_close(*(collect().bonus for collect in collectors), rtol=1e-3, atol=0)
