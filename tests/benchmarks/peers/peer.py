"""One pinned process of a peer library: `peer.py CORE WORK.json`. It prints its steps per second as JSON."""

import json
import os
import sys
import time


def make_rejax_trainer(workload):
    """Return a function that trains this process's seeds for one block of steps and returns the step count."""
    import jax
    import jax.numpy as jnp
    import rejax

    settings = workload["settings"]
    common_kwargs = {
        "env": workload["env"],
        "num_envs": settings["num_envs"],
        "total_timesteps": workload["block"],
        "eval_freq": workload["block"],
        "skip_initial_evaluation": True,
        "agent_kwargs": {"activation": "relu"},  # its layers are 64x64
    }
    if workload["algo"] == "dqn":
        algo = rejax.DQN.create(
            **common_kwargs,
            batch_size=settings["batch_size"],
            buffer_size=settings["buffer_size"],
            fill_buffer=0,
            target_update_freq=settings["target_interval"] * settings["num_envs"],
            polyak=0.0,
        )
    else:  # its PPO with one epoch and one minibatch substitutes for A2C
        algo = rejax.PPO.create(
            **common_kwargs,
            num_steps=settings["rollout_steps"],
            num_epochs=settings.get("epochs", 1),
            num_minibatches=settings.get("minibatches", 1),
            max_grad_norm=0.5,
        )
    algo = algo.replace(eval_callback=lambda *_: jnp.zeros(()))

    def train_weights(key):
        state, _ = algo.train(key)
        return (
            state.q_ts.params
            if workload["algo"] == "dqn"
            else (state.actor_ts.params, state.critic_ts.params)
        )

    keys = jax.random.split(jax.random.PRNGKey(0), workload["seeds"])
    train, keys = (
        (jax.jit(jax.vmap(train_weights)), keys) if len(keys) > 1 else (jax.jit(train_weights), keys[0])
    )
    compiled = train.lower(keys).compile()

    def train_block():
        jax.block_until_ready(compiled(keys))
        return workload["block"] * workload["seeds"]

    return train_block


def build_sb3_model(workload):
    import ale_py  # noqa: F401
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if "bonus" in workload["settings"]:
        from e3b_peer import build_e3b_model

        return build_e3b_model(workload["env"], workload["settings"])
    settings, num_envs = workload["settings"], workload["settings"]["num_envs"]
    if workload["env"] == "Pong-v5":
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", num_envs, seed=0), 4)
        common_kwargs = {"policy": "CnnPolicy", "env": env}
    else:
        activation = {"relu": torch.nn.ReLU, "tanh": torch.nn.Tanh}[settings["activation"]]
        policy_kwargs = {"net_arch": [64, 64], "activation_fn": activation}
        common_kwargs = {
            "policy": "MlpPolicy",
            "env": make_vec_env(workload["env"], num_envs, seed=0),
            "policy_kwargs": policy_kwargs,
        }
    if workload["algo"] == "a2c":
        model = sb3.A2C(**common_kwargs, n_steps=settings["rollout_steps"])
    elif workload["algo"] == "ppo":
        batch_size = num_envs * settings["rollout_steps"] // settings["minibatches"]
        model = sb3.PPO(
            **common_kwargs,
            n_steps=settings["rollout_steps"],
            n_epochs=settings["epochs"],
            batch_size=batch_size,
        )
    else:
        sizes = {name: settings[name] for name in ("batch_size", "buffer_size")}
        model = sb3.DQN(**common_kwargs, **sizes, learning_starts=0, train_freq=1, gradient_steps=1)
    return model


def make_sb3_trainer(workload):
    """Return a function that trains one seed for one block of steps. Further seeds would run at the same speed."""
    model = build_sb3_model(workload)

    def train_block():
        start_steps = model.num_timesteps
        model.learn(workload["block"], reset_num_timesteps=False)
        return model.num_timesteps - start_steps

    train_block()
    return train_block


def main():
    os.sched_setaffinity(0, [int(sys.argv[1])])
    workload = json.loads(sys.argv[2])
    train_block = {"Rejax": make_rejax_trainer, "Stable-Baselines3": make_sb3_trainer}[workload["peer"]](
        workload
    )
    print("ready", flush=True)
    input()  # so that all the processes are timed together
    speeds = []
    for _ in range(workload["repeats"]):
        start_time = time.perf_counter()
        speeds.append(train_block() / (time.perf_counter() - start_time))
    print(json.dumps(speeds))


if __name__ == "__main__":
    main()
