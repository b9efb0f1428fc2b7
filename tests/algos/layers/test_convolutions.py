"""Convolutions against torch's, and bfloat16 against float32 on a small task with pixel observations."""

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import curiobench
from curiobench.algos.layers.convolutions import CONVOLUTIONS, Convolutions
from curiobench.algos.layers.flat_parameters import split_layers

CATCH_SOURCE = '''
import gymnasium
import numpy as np


class Catch(gymnasium.Env):
    """A ball falls down one of five columns, and the paddle must be under it."""

    observation_space = gymnasium.spaces.Box(0, 255, (1, 36, 36), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.ball, self.paddle = 0, self.np_random.integers(5), 2
        return self.render_frame(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + action - 1, 0, 4)
        landed = self.row == 4
        return self.render_frame(), float(landed and self.paddle == self.ball), landed, False, {}

    def render_frame(self):
        grid = np.zeros((6, 6), np.uint8)
        grid[self.row, self.ball] = grid[5, self.paddle] = 255
        return grid.repeat(6, 0).repeat(6, 1)[None]


gymnasium.register("Catch-v0", Catch, max_episode_steps=5)
'''
SETTINGS = dict(
    backend="gymnasium", seeds=24, steps=4000, rollout_steps=4, learning_rate=1e-3, hidden=(), reward_scale=1.0,
    eval_episodes=100, report=False,
)  # fmt: skip


@pytest.mark.slow
def test_bfloat16_learns_as_well_as_float32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "catch.py").write_text(CATCH_SOURCE)
    float32_runs, bfloat16_runs = (
        curiobench.load(
            curiobench.train("a2c", "catch:Catch-v0", out=name, precision=name, **SETTINGS).folder
        ).runs
        for name in ("float32", "bfloat16")
    )
    assert not np.array_equal(float32_runs.mean_return, bfloat16_runs.mean_return)
    for column in ("final_return", "mean_return"):
        low, high = scipy.stats.ttest_rel(bfloat16_runs[column], float32_runs[column]).confidence_interval()
        means = f"{float32_runs[column].mean():.3f} to {bfloat16_runs[column].mean():.3f}"
        print(f"{column}: {means}, [{low:.3f}, {high:.3f}]")
        assert low > -0.05
    assert float32_runs.final_return.mean() > 0.8  # a random policy scores 0.2


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_convolutions_match_torch_for_each_seed(random_stream, precision, tolerance):
    network = Convolutions(random_stream, (4, 84, 84), CONVOLUTIONS["nature"], precision)
    network.weights = network.weights + 0.01 * random_stream.normal(network.weights.shape[1])
    frames, expected = (random_stream.uniform(2, 3, 4, 84, 84) * 256).to(torch.uint8), []
    for seed, x in enumerate(frames.flatten(1, 2) / 255):
        stacked = split_layers(network.weights, network.shapes)
        for (matrix, bias), (filters, kernel, stride) in zip(stacked, CONVOLUTIONS["nature"], strict=True):
            weight = matrix[seed].view(filters, kernel, kernel, -1).movedim(-1, 1)
            x = F.conv2d(x, weight, bias[seed, :, 0], stride).relu()
        expected.append(x.movedim(1, -1).reshape(2, 3, 3136))
    assert_close(network(frames).float(), torch.stack(expected), rtol=tolerance, atol=tolerance)
