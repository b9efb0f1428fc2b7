"""Evaluates policies on new episodes, without changing the training state."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from curiobench.algos import state
from curiobench.algos.adapters.single_seed import find_modules, is_single_seed, seed_torch_rng
from curiobench.algos.memory import get_memory
from curiobench.algos.protocols import Policy
from curiobench.bench.training.jobs import Job
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.contract import Envs
from curiobench.envs.streams import Stream, derive_environment_keys, derive_keys
from curiobench.envs.tasks.global_rng import IsolatedRng, preserve_global_rng
from curiobench.envs.tasks.task import EnvError
from curiobench.reports.statistics import solved
from curiobench.reports.statistics.estimates import Floats

Snapshots = Mapping[int, Mapping[str, Tensor]]  # policy tensors, by the position of their evaluation seeds
PolicyKey = tuple[int, int]  # a key of `Snapshots`, and a seed's index in the stack

MAX_SIMULATOR_BYTES = 2**29  # total for the simulators of one evaluation batch
CURVE_EPISODES = 5
FINAL_POSITION = 0  # the position of the final evaluation's seeds; that of a curve point is its step count


def copy_for_evaluation(policy: Policy, tensors: Mapping[str, Tensor], single_seed: bool) -> Policy:
    """Return a copy of `policy` that uses `tensors`, each with a seed axis. Its modules are in evaluation mode."""
    copy = state.copy_with_tensors(
        policy, {name: x[0] for name, x in tensors.items()} if single_seed else tensors
    )
    for module in find_modules(copy) if single_seed else ():
        module.eval()
    return copy


def run_first_episodes(policy: Policy, envs: Envs, noise: Stream) -> Iterator[Tensor]:
    """Step `envs` until each has ended one episode, yielding the returns so far after every step.

    Only each environment's first episode counts: taking the first few to finish would favour short episodes.
    """
    returns = torch.zeros_like(envs.episode_return)
    is_active = torch.ones_like(returns, dtype=torch.bool)
    weights, rows = state.tensors(policy), torch.arange(len(returns), device=returns.device)
    action, memory_state = None, memory.blank(returns.shape[1]) if (memory := get_memory(policy)) else None
    while active_row_count := int(is_active.any(1).sum()):
        # Finished environments and rows are dropped, or the longest episode would set the cost of all.
        envs.simulator.set_active_envs(is_active)
        with torch.no_grad():
            if active_row_count <= len(rows) // 2:
                rows = is_active.any(1).nonzero()[:, 0]
                policy = state.copy_with_tensors(
                    policy, {name: tensor[rows] for name, tensor in weights.items()}
                )
            policy_input = envs.obs[rows]
            if memory_state is not None and (memory := get_memory(policy)):
                policy_input = memory_state[rows] = memory.step(policy_input, memory_state[rows])
            active_actions = policy(policy_input, noise.uniform(returns.shape[1], envs.spaces.noise)[rows])
            expected_shape = (*policy_input.shape[:2], *[envs.spaces.actions] * envs.spaces.continuous)
            if active_actions.shape != expected_shape:
                raise ValueError(
                    f"got actions of shape {list(active_actions.shape)}, expected {list(expected_shape)}"
                )
            action = active_actions if action is None else action.index_copy(0, rows, active_actions)
            step = envs.step(action)
        returns = torch.where(is_active, step.episode_return, returns)
        is_active &= ~(step.terminated | step.truncated)
        yield returns


def make_evaluation_envs(
    job: Job, rows: Sequence[PolicyKey], episodes: range, render: bool = False
) -> tuple[Envs, Stream]:
    """Return the evaluation environments and action noise stream for `rows` and the index range `episodes`."""
    env_keys, noise_keys = [], []
    for position, group in itertools.groupby(rows, lambda row: row[0]):
        seeds = [job.seeds[index] for _, index in group]
        keys = derive_environment_keys(seeds, episodes.stop, evaluation=True, position=position)
        env_keys.append(keys[:, episodes.start :])
        noise_keys.append(derive_keys(seeds, "evaluation actions", episodes.start + 1, position)[:, -1])
    cell, task = job.training_spec.cell, job.training_spec.task
    envs = make_envs(
        task,
        cell.backend,
        torch.cat(env_keys).to(job.device),
        job.threads,
        render,
        job.training_spec.coded_obs,
    )
    return envs, Stream(torch.cat(noise_keys).to(job.device))


def compute_episode_returns(
    job: Job, policy: Policy, snapshots: Snapshots, rows: Sequence[PolicyKey], episodes: range
) -> Generator[int, None, Floats]:
    """Compute the returns `[rows, episodes]`, yielding the longest episode's length after every step.

    Rows are stacked on the seed axis, in batches limited by environment count and `MAX_SIMULATOR_BYTES`.
    """
    max_env_count = 2**18 if job.device == "cuda" else 2**12
    batch_size = math.ceil(
        min(max_env_count, MAX_SIMULATOR_BYTES / job.training_spec.task.simulator_bytes) / len(episodes)
    )
    single_seed = not job.training_spec.algorithm.built_in and is_single_seed(policy, len(job.seeds))
    batch_size = 1 if single_seed else batch_size
    batch_returns = []
    for start in range(0, len(rows), batch_size):
        group = rows[start : start + batch_size]
        stacked_tensors = {
            name: torch.stack([snapshots[position][name][index] for position, index in group]).to(job.device)
            for name in snapshots[group[0][0]]
        }
        envs, noise = make_evaluation_envs(job, group, episodes)
        with contextlib.ExitStack() as context:
            if single_seed:  # the policy may sample from the global RNGs
                key = int(noise.keys[0]) % 2**32
                managers = preserve_global_rng(), IsolatedRng(key), seed_torch_rng(key, envs.obs.device)
                for manager in managers:
                    context.enter_context(manager)
            steps = run_first_episodes(copy_for_evaluation(policy, stacked_tensors, single_seed), envs, noise)
            for episode_length, returns in enumerate(steps, 1):  # noqa: B007
                yield episode_length
        batch_returns.append(returns.double().cpu())
    return torch.cat(batch_returns).numpy()


def validate_policy(job: Job, policy: Policy, snapshot: Mapping[str, Tensor]) -> None:
    """Run one evaluation step, so that a user's `policy` that cannot be evaluated raises before training."""
    rows = [(FINAL_POSITION, 0)] * (len(job.seeds) + 1)  # evaluation stacks any number of policies
    steps = compute_episode_returns(job, policy, {FINAL_POSITION: snapshot}, rows, range(2))
    try:
        with preserve_global_rng(), contextlib.closing(steps):
            next(steps)
    except EnvError:
        raise
    except Exception as error:
        raise ValueError(
            "Policy failed validation before training. It is called with observations [seeds, envs, ...] and noise,"
            f" for any number of seeds and envs, and must return their actions: {' '.join(str(error).split())}"
        ) from error


def evaluate_snapshots(
    job: Job, policy: Policy, snapshots: Snapshots, episode_count: int, scores: dict[int, list[float]]
) -> Iterator[int]:
    """Fill `scores` with each seed's mean return under each snapshot, yielding after every step."""
    if rows := list(itertools.product(snapshots, range(len(job.seeds)))):
        returns = yield from compute_episode_returns(job, policy, snapshots, rows, range(episode_count))
        scores.update(zip(snapshots, returns.mean(1).reshape(len(snapshots), -1).tolist(), strict=True))


def confirm_crossings(
    job: Job, policy: Policy, snapshots: Snapshots, crossings: Mapping[int, list[int]], threshold: float
) -> Generator[int, None, dict[int, int]]:
    """Map each seed index to the first step in `crossings` whose snapshot reaches `threshold` on new episodes."""
    pending_crossings = {index: list(steps) for index, steps in crossings.items() if steps}
    confirmed_steps: dict[int, int] = {}
    while pending_crossings:
        rows = [(steps.pop(0), index) for index, steps in pending_crossings.items()]
        returns = np.zeros((len(rows), 0))
        first_episode = CURVE_EPISODES  # earlier episodes were used to select the crossing
        for episode_count in solved.EPISODES_PER_ROUND:
            if rows:
                episodes = range(first_episode, first_episode + episode_count)
                new_returns = yield from compute_episode_returns(job, policy, snapshots, rows, episodes)
                first_episode += episode_count
                returns = np.concatenate([returns, new_returns], 1)
                passes_threshold = solved.check_threshold(returns, threshold)
                rows, returns = list(itertools.compress(rows, passes_threshold)), returns[passes_threshold]
        confirmed_steps |= {index: position for position, index in rows}
        pending_crossings = {
            index: steps
            for index, steps in pending_crossings.items()
            if steps and index not in confirmed_steps
        }
    return confirmed_steps
