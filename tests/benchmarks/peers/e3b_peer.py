"""Stable-Baselines3's PPO with RLeXplore's E3B on the `minigrid` package, with curiobench's inputs and networks."""

from itertools import pairwise

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import stable_baselines3 as sb3
import torch
from rllte.xplore.reward import E3B
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from curiobench.envs.tasks.registry import TASKS


def build_mlp(*sizes):
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class SharedExtractor(BaseFeaturesExtractor):
    def __init__(self, space, widths):
        super().__init__(space, widths[-1])
        self.layers = build_mlp(*space.shape, *widths)

    def forward(self, obs):
        return self.layers(obs).relu()


class BufferWithBonus(RolloutBuffer):
    """Adds the bonus before computing advantages. RLeXplore's example adds it after, so it is not propagated."""

    def compute_returns_and_advantage(self, last_values, dones):
        obs = torch.from_numpy(self.observations)
        episode_ends = torch.from_numpy(np.concatenate([self.episode_starts[1:], dones[None]])).float()
        samples = {
            "observations": obs,
            "actions": torch.from_numpy(self.actions[..., 0]),
            "rewards": torch.from_numpy(self.rewards),
            "terminateds": episode_ends,
            "truncateds": torch.zeros_like(episode_ends),
            "next_observations": torch.cat([obs[1:], torch.from_numpy(self.last_obs())[None]]),
        }
        self.rewards += self.bonus.compute(samples).numpy()
        super().compute_returns_and_advantage(last_values, dones)


def build_e3b_model(env_id, settings):
    task = TASKS[env_id]
    (size,), codebook = task.obs_shape, np.array(task.codebook, np.float32)
    space = gymnasium.spaces.Box(0, 1, (size,))

    def make_env():
        env = gymnasium.make(env_id, disable_env_checker=True)
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: codebook[task.encode_squares(obs["image"])].ravel(), space
        )

    env = make_vec_env(make_env, settings["num_envs"], seed=0)
    batch_size = settings["num_envs"] * settings["rollout_steps"]
    widths = [int(width) for width in settings["shared"].split(",")]
    policy_kwargs = {
        "features_extractor_class": SharedExtractor,
        "features_extractor_kwargs": {"widths": widths},
        "net_arch": [],
    }
    model = sb3.PPO(
        "MlpPolicy",
        env,
        n_steps=settings["rollout_steps"],
        n_epochs=settings["epochs"],
        batch_size=batch_size // settings["minibatches"],
        policy_kwargs=policy_kwargs,
        rollout_buffer_class=BufferWithBonus,
    )
    width, feature_size = settings["width"], settings["feature_size"]
    bonus = E3B(env, beta=0.005, latent_dim=feature_size, batch_size=batch_size)
    bonus.encoder = build_mlp(size, width, feature_size)
    bonus.im.trunk = build_mlp(2 * feature_size, width, int(env.action_space.n))
    bonus.encoder_opt, bonus.im_opt = (
        torch.optim.Adam(module.parameters()) for module in (bonus.encoder, bonus.im)
    )
    model.rollout_buffer.bonus, model.rollout_buffer.last_obs = bonus, lambda: model._last_obs
    return model
