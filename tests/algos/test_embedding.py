"""The observation encoder of the bonuses."""

import math

from curiobench.algos.embedding import Embedding


def test_frame_embedding_has_288_features(make_agent):
    agent = make_agent("random", "Pong-v5", seeds=(0,), backend="envpool", num_envs=1)
    frames = agent.stack.rollout(agent.policy, 30)().obs.flatten(1, 2)
    embedding = Embedding(agent.stack, agent.stack.random("test"), 8, 8)
    embedding.observe(frames)
    features = embedding(frames)
    assert features.shape == (1, 30, 288)
    assert 0 < features.abs().max() < math.sqrt(288)
