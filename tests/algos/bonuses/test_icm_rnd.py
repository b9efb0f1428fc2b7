"""ICM and RND: their formulae, and which networks they train."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from curiobench.algos import state
from curiobench.algos.bonuses import icm, rnd


@pytest.fixture
def transitions(stack):
    """Transitions in which the action moves the first feature up or down."""
    random = stack.random("test")
    obs, action = random.normal(64, 3), (random.uniform(64) < 0.5).long()
    return obs, action, obs + F.pad(2.0 * action[..., None] - 1, (0, 2))


@pytest.mark.parametrize("features", ["raw", "inverse-dynamics"])
def test_icm_matches_formula(stack, transitions, features):
    obs, action, next_obs = transitions
    bonus = icm.Bonus(icm.Config(features=features), stack)
    mean, std = next_obs.mean(1, keepdim=True), next_obs.std(1, correction=0, keepdim=True)
    phi, next_phi = (obs - mean) / std, (next_obs - mean) / std
    expected = {}
    if features != "raw":
        phi, next_phi = bonus.encoder.network(phi), bonus.encoder.network(next_phi)
        logits = bonus.inverse.network(torch.cat([phi, next_phi], -1))
        expected["inverse_loss"] = F.cross_entropy(logits.mT, action, reduction="none").mean(1)
        expected["inverse_accuracy"] = (logits.argmax(-1) == action).float().mean(1)
    error = (bonus.forward.network(torch.cat([phi, F.one_hot(action)], -1)) - next_phi).square().sum(-1) / 2
    expected |= dict(forward_loss=error.mean(1), feature_spread=phi.var(1, correction=0).mean(1).sqrt())
    assert_close(bonus(*transitions), (error, expected))


@pytest.mark.parametrize(
    ("settings", "expected_trained"),
    [
        (dict(beta=1.0), {"forward"}),
        (dict(beta=0.0), {"inverse", "encoder"}),
        (dict(beta=1.0, forward_trains_encoder=True), {"forward", "encoder"}),
        (dict(beta=0.2, features="random"), {"forward"}),
    ],
)
def test_icm_losses_train_expected_networks(stack, transitions, settings, expected_trained):
    bonus = icm.Bonus(icm.Config(**settings), stack)
    names = ("forward", "inverse", "encoder")
    weights_by_network = {
        name: weights for name in names for weights in state.list_parameters(getattr(bonus, name))
    }
    before = {name: weights.clone() for name, weights in weights_by_network.items()}
    bonus(*transitions)
    assert {
        name for name in weights_by_network if not torch.equal(weights_by_network[name], before[name])
    } == expected_trained


@pytest.mark.parametrize("bonus_module", [icm, rnd])
def test_bonus_is_lower_on_familiar_transitions(stack, transitions, bonus_module):
    obs, action, next_obs = transitions
    bonus = bonus_module.Bonus(bonus_module.Config(learning_rate=0.01, width=32, feature_size=8), stack)
    first_bonus, _ = bonus(*transitions)
    for _ in range(200):
        last_bonus, metrics = bonus(*transitions)
    assert (last_bonus.mean(1) < 0.2 * first_bonus.mean(1)).all()
    assert (bonus(obs, action, next_obs + 4)[0].mean(1) > 5 * last_bonus.mean(1)).all()
    if bonus_module is icm:
        assert (metrics["inverse_accuracy"] > 0.95).all()
        assert (metrics["feature_spread"] > 0.1).all()


def test_rnd_target_is_frozen(stack, transitions):
    bonus = rnd.Bonus(rnd.Config(), stack)
    before = state.list_parameters(bonus.novelty.target)[0].clone()
    bonus(*transitions)
    assert torch.equal(state.list_parameters(bonus.novelty.target)[0], before)
