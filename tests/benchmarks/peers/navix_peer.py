"""NAVIX's own PPO on DoorKey-8x8, with its defaults: `navix_peer.py SEEDS`. It prints steps per second after compiling.

It needs `navix` and a JAX that is built for the GPU.
"""

import sys
import time

import jax
import navix
from navix.agents import PPO, ActorCritic, PPOHparams

seed_count, update_count = int(sys.argv[1]), 20
env = navix.make("Navix-DoorKey-8x8-v0", observation_fn=navix.observations.symbolic_first_person)
observe, space = env.observation_fn, env.observation_space
env = env.replace(
    observation_fn=lambda state: observe(state).ravel(), observation_space=space.replace(shape=(7 * 7 * 3,))
)
settings = PPOHparams(budget=update_count * 16 * 128)
agent = PPO(hparams=settings, network=ActorCritic(action_dim=len(env.action_set)), env=env)
keys = jax.random.split(jax.random.PRNGKey(0), seed_count)
train = jax.jit(jax.vmap(lambda key: agent.train(key)[0].params)).lower(keys).compile()
for _ in range(3):
    start_time = time.perf_counter()
    jax.block_until_ready(train(keys))
    print(f"{seed_count * settings.budget / (time.perf_counter() - start_time):,.0f} steps/s", flush=True)
