"""Encoders that users write as ordinary single-seed modules."""

import pytest
from torch.testing import assert_close

from curiobench.algos.adapters.module_encoder import ModuleEncoder

ENCODER = """
from torch import nn


class Encoder(nn.Module):
    def __init__(self, spaces):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(spaces.obs_shape[0], 6), nn.LayerNorm(6), nn.BatchNorm1d(6))

    def forward(self, obs):
        return self.network(obs)
"""
# vmap cannot branch on a tensor's values.
BRANCHING_ENCODER = ENCODER.replace("(obs)\n", "(obs if obs.isfinite().all() else -obs)\n")


@pytest.fixture
def train_with_encoder(make_agent, tmp_path):
    def train_with_encoder(text, **settings):
        (path := tmp_path / "user_encoder.py").write_text(text)
        return make_agent("a2c", encoder=str(path), bonus="rnd", learning_rate=1e-3, **settings).train(3)

    return train_with_encoder


def test_vmapped_encoder_matches_sequential(train_with_encoder):
    agents = [train_with_encoder(text) for text in (ENCODER, BRANCHING_ENCODER)]
    encoders = [agent.stack.rewards.bonus.novelty.target.network for agent in agents]
    assert [(type(encoder), encoder.uses_vmap) for encoder in encoders] == [
        (ModuleEncoder, True),
        (ModuleEncoder, False),
    ]
    assert_close(agents[0].metrics, agents[1].metrics, rtol=1e-3, atol=1e-4)


@pytest.mark.integration
def test_encoder_compiles_with_the_learner(train_with_encoder, traced_graphs):
    eager, compiled = (train_with_encoder(ENCODER, compile=mode) for mode in ("off", "on"))
    assert len(traced_graphs) == 2 and compiled.stack.compiler.eager_notes == []
    assert_close(compiled.metrics, eager.metrics, rtol=1e-3, atol=1e-4)
