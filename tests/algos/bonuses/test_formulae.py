"""Each bonus against a loop written from its formula, using its networks' features from before each update."""

import copy
import itertools
import math
import statistics
from collections import Counter, defaultdict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from curiobench.algos import state
from curiobench.algos.bonuses import count, disagreement, e3b, ngu, noveld, re3, ride
from curiobench.algos.runtime import bonus_rewards
from curiobench.algos.runtime.training_stack import TrainingStack
from curiobench.envs.contract import Envs, RawStep, Simulator
from curiobench.envs.streams import Stream, derive_environment_keys
from curiobench.envs.tasks.classic import ClassicTask

SEEDS, ENV_COUNT, STEP_COUNT, STATE_COUNT, TIME_LIMIT = (0, 1), 3, 24, 5, 9
parametrize_rollout_lengths = pytest.mark.parametrize("rollout_length", [1, 4, 24])


class RingTask(ClassicTask):
    binary_features = True


class RingSimulator(Simulator):
    """A ring of one-hot states, with actions left, stay and right. Initial states and terminations are random."""

    actions = 3

    def __init__(self, keys):
        self.random, self.elapsed = Stream(keys), torch.zeros_like(keys)

    def reset(self):
        self.state_index = (self.random.uniform() * STATE_COUNT).long()
        return torch.eye(STATE_COUNT)[self.state_index]

    def send(self, action):
        self.action = action

    def recv(self):
        next_state, self.elapsed = (self.state_index + self.action - 1) % STATE_COUNT, self.elapsed + 1
        terminated, life_lost = (self.random.uniform(2) < 0.15).unbind(-1)
        truncated = self.elapsed == TIME_LIMIT
        done = terminated | truncated
        self.reset()
        self.state_index, self.elapsed = self.state_index.where(done, next_state), self.elapsed * ~done
        one_hot = torch.eye(STATE_COUNT)
        return RawStep(
            one_hot[self.state_index], one_hot[next_state], 0.0 * next_state, terminated, truncated, life_lost
        )


def collect_random_rollouts(bonus_module, rollout_length, **settings):
    """Take random actions with the bonus of `bonus_module`, and return each seed's rollouts as lists of steps.

    A step has its `start` and `end` state indices, the earlier steps of its `episode`, its `reward`, and `networks`:
    a copy of the bonus from before that rollout.
    """
    config = bonus_module.Config(**settings)
    keys = derive_environment_keys(SEEDS, ENV_COUNT, evaluation=False)
    declaration, task = getattr(bonus_module, "EPISODIC", False), RingTask("Ring", (STATE_COUNT,), TIME_LIMIT)
    episodic = declaration(config) if callable(declaration) else declaration

    def make_rewards(stack):
        unscaled_config = bonus_rewards.Config(normalize_bonus=False)
        return bonus_rewards.BonusRewards(
            unscaled_config, stack, bonus_module.Bonus(config, stack), hybrid=False, episodic=episodic
        )

    stack = TrainingStack(
        task, SEEDS, [Envs(task, RingSimulator(keys), keys)], 1000, make_rewards=make_rewards
    )
    collect = stack.rollout(lambda _, noise: (3 * noise[..., 0]).long(), rollout_length)
    rollouts_by_seed, episodes, end_counts = [[] for _ in SEEDS], defaultdict(list), Counter()
    for _ in range(STEP_COUNT // rollout_length):
        networks, batch = copy.deepcopy(stack.rewards.bonus), collect()
        rewards = stack.rewards(batch)[0].reward
        end_counts.update(
            {name: int(getattr(batch, name).sum()) for name in ("terminated", "truncated", "life_lost")}
        )
        for seed, rollouts in enumerate(rollouts_by_seed):
            rollouts.append([])
            for time, env in itertools.product(range(rollout_length), range(ENV_COUNT)):
                index = seed, time, env
                step = SimpleNamespace(
                    seed=seed, time=time, env=env, networks=networks, reward=float(rewards[index])
                )
                step.start, step.end = int(batch.obs[index].argmax()), int(batch.next_obs[index].argmax())
                step.action, step.episode = int(batch.action[index]), episodes[seed, env]
                episodes[seed, env] = [] if batch.done[index] else [*step.episode, step]
                rollouts[-1].append(step)
    assert all(end_counts.values())
    return rollouts_by_seed


def flatten_steps(rollouts_by_seed):
    return [step for rollouts in rollouts_by_seed for rollout in rollouts for step in rollout]


def assert_rewards(rollouts_by_seed, expected, rtol=1e-4):
    rewards = [step.reward for step in flatten_steps(rollouts_by_seed)]
    assert rewards == pytest.approx([float(x) for x in expected], rel=rtol, abs=1e-6)
    assert len(set(rewards)) > 1


@pytest.fixture
def apply_network():
    """Return a function that gives the output of `network` on `state_index`, for the seed of `step`."""
    outputs_by_network = {}

    @torch.no_grad()
    def apply_network(network, step, state_index):
        if network not in outputs_by_network:
            outputs_by_network[network] = network(torch.eye(STATE_COUNT).expand(len(SEEDS), -1, -1)).double()
        return outputs_by_network[network][step.seed, state_index]

    return apply_network


def count_visits(step, memory_size=TIME_LIMIT):
    return 1 + [earlier.start for earlier in [*step.episode, step]][-memory_size:].count(step.end)


@parametrize_rollout_lengths
@pytest.mark.parametrize(("first_visit", "memory_size"), [(False, 4096), (True, 4096), (False, 3)])
def test_episodic_count_matches_formula(rollout_length, first_visit, memory_size):
    rollouts_by_seed = collect_random_rollouts(
        count, rollout_length, first_visit=first_visit, memory_size=memory_size
    )
    counts = [count_visits(step, memory_size) for step in flatten_steps(rollouts_by_seed)]
    assert_rewards(rollouts_by_seed, [n == 1 if first_visit else n**-0.5 for n in counts])


@parametrize_rollout_lengths
def test_lifelong_count_matches_formula(rollout_length):
    rollouts_by_seed, expected = collect_random_rollouts(count, rollout_length, scope="life"), []
    for rollouts in rollouts_by_seed:
        visit_counts = Counter()
        for rollout in rollouts:
            visit_counts.update(step.end for step in rollout)
            expected += [visit_counts[step.end] ** -0.5 for step in rollout]
    assert_rewards(rollouts_by_seed, expected)


@parametrize_rollout_lengths
def test_e3b_matches_formula(apply_network, rollout_length):
    def compute_expected_bonus(step):
        episode_steps = [*step.episode, step]
        earlier = [apply_network(episode_steps[0].networks.features.encoder, step, episode_steps[0].start)]
        earlier += [apply_network(other.networks.features.encoder, step, other.end) for other in step.episode]
        covariance = ridges[step.seed] * torch.eye(4) + sum(torch.outer(phi, phi) for phi in earlier)
        phi = apply_network(step.networks.features.encoder, step, step.end)
        return phi @ torch.linalg.solve(covariance, phi)

    ridges = torch.tensor([0.1, 0.7])
    rollouts_by_seed = collect_random_rollouts(e3b, rollout_length, feature_size=4, ridge=ridges)
    assert_rewards(rollouts_by_seed, map(compute_expected_bonus, flatten_steps(rollouts_by_seed)))


def compute_rnd_difference(apply_network, step, state_index):
    """Return the output of RND's predictor minus that of its target, on `state_index`."""
    networks = step.networks.novelty
    hidden = apply_network(networks.encoder, step, state_index).float().expand(len(SEEDS), 1, -1)
    return networks.head(hidden).detach()[step.seed, 0] - apply_network(networks.target, step, state_index)


@parametrize_rollout_lengths
def test_noveld_matches_formula(apply_network, rollout_length):
    def compute_expected_bonus(step):
        before, after = (
            compute_rnd_difference(apply_network, step, state_index).norm()
            for state_index in (step.start, step.end)
        )
        return max(after - alphas[step.seed] * before, 0) if count_visits(step) == 1 else 0

    alphas = torch.tensor([0.5, 1.0])
    rollouts_by_seed = collect_random_rollouts(noveld, rollout_length, alpha=alphas)
    expected = map(compute_expected_bonus, flatten_steps(rollouts_by_seed))
    assert_rewards(rollouts_by_seed, expected, rtol=1e-3)  # a difference of nearly equal norms


@parametrize_rollout_lengths
def test_ride_matches_formula(apply_network, rollout_length):
    def compute_expected_bonus(step):
        before, after = (
            apply_network(step.networks.encoder, step, state_index) for state_index in (step.start, step.end)
        )
        return (after - before).norm() / math.sqrt(count_visits(step))

    rollouts_by_seed = collect_random_rollouts(ride, rollout_length)
    assert_rewards(rollouts_by_seed, map(compute_expected_bonus, flatten_steps(rollouts_by_seed)))


@parametrize_rollout_lengths
def test_disagreement_matches_formula(apply_network, rollout_length):
    def compute_expected_bonus(step):
        phi = apply_network(step.networks.encoder, step, step.start).float()
        inputs = torch.cat([phi, torch.eye(3)[step.action]]).expand(len(SEEDS), 1, -1)
        predictions = [model.network(inputs)[step.seed, 0].tolist() for model in step.networks.models]
        return statistics.fmean(map(statistics.variance, zip(*predictions, strict=True)))

    rollouts_by_seed = collect_random_rollouts(disagreement, rollout_length, ensemble_size=3, feature_size=4)
    assert_rewards(rollouts_by_seed, map(compute_expected_bonus, flatten_steps(rollouts_by_seed)))


@parametrize_rollout_lengths
@pytest.mark.parametrize(("k", "memory_size"), [(3, 1024), (1, 6)])
def test_re3_matches_formula(apply_network, rollout_length, k, memory_size):
    rollouts_by_seed = collect_random_rollouts(re3, rollout_length, k=k, memory_size=memory_size)
    expected = []
    for rollouts in rollouts_by_seed:
        stored_features = defaultdict(list)
        for rollout in rollouts:
            for step in rollout:
                stored_features[step.env].append(apply_network(step.networks.encoder, step, step.end))
            for step in rollout:
                phi = apply_network(step.networks.encoder, step, step.end)
                distances = sorted((phi - other).norm() for other in stored_features[step.env][-memory_size:])
                expected.append(math.log(1 + distances[k]) if len(distances) > k else 0)
    assert_rewards(rollouts_by_seed, expected)


@parametrize_rollout_lengths
@pytest.mark.parametrize(("lifelong", "memory_size"), [(True, 1024), (False, 4)])
def test_ngu_matches_formula(apply_network, rollout_length, lifelong, memory_size):
    def find_neighbour_distances(step):
        phi = apply_network(step.networks.features.encoder, step, step.end)
        stored_features = [
            apply_network(other.networks.features.encoder, step, other.start)
            for other in [*step.episode, step]
        ]
        return sorted(float((phi - other).square().sum()) for other in stored_features[-memory_size:])[:3]

    def compute_rnd_error(step):
        return (
            float(compute_rnd_difference(apply_network, step, step.end).square().mean()) if lifelong else 0.0
        )

    rollouts_by_seed = collect_random_rollouts(
        ngu, rollout_length, k=3, lifelong=lifelong, memory_size=memory_size, max_factor=1.8
    )
    expected, factors = [], set()
    for rollouts in rollouts_by_seed:
        distances, errors = [], []
        for rollout in rollouts:
            errors += map(compute_rnd_error, rollout)
            mean, deviation = statistics.fmean(errors), math.sqrt(statistics.pvariance(errors) + 1e-8)
            for _, simultaneous_steps in itertools.groupby(rollout, lambda step: step.time):
                steps = [(step, find_neighbour_distances(step)) for step in simultaneous_steps]
                distances += [d for _, step_distances in steps for d in step_distances]
                mean_distance = max(statistics.fmean(distances), 1e-12)
                for step, step_distances in steps:
                    kernels = [1e-4 / (max(d / mean_distance - 0.008, 0) + 1e-4) for d in step_distances]
                    factors.add(factor := min(max(1 + (compute_rnd_error(step) - mean) / deviation, 1), 1.8))
                    expected.append(factor / (math.sqrt(sum(kernels)) + 0.001))
    assert_rewards(rollouts_by_seed, expected, rtol=1e-3)
    assert factors > {1, 1.8} if lifelong else factors == {1}


@pytest.mark.parametrize(
    ("bonus_module", "trained", "frozen"),
    [
        (e3b, ["features.encoder", "features.inverse"], []),
        (noveld, ["novelty.encoder", "novelty.head"], ["novelty.target"]),
        (ride, ["encoder", "inverse", "forward"], []),
        (disagreement, [f"models.{k}" for k in range(5)], ["encoder"]),
        (re3, [], ["encoder"]),
        (
            ngu,
            ["features.encoder", "features.inverse", "novelty.encoder", "novelty.head"],
            ["novelty.target"],
        ),
    ],
)
def test_only_expected_networks_are_trained(bonus_module, trained, frozen):
    (first, *_), (second, *_) = collect_random_rollouts(bonus_module, 12)[0]
    before, after = state.tensors(first.networks), state.tensors(second.networks)
    is_unchanged = {
        path.removesuffix(".weights").removesuffix(".network"): torch.equal(weights, after[path])
        for path, weights in before.items()
        if weights.requires_grad
    }
    assert is_unchanged == dict.fromkeys(trained, False) | dict.fromkeys(frozen, True)


def test_disagreement_decays_on_noise_but_forward_loss_does_not(stack):
    bonus, random = disagreement.Bonus(disagreement.Config(learning_rate=0.01), stack), stack.random("test")
    obs, action = F.one_hot(torch.arange(64) % 3).float().expand(2, -1, -1), torch.zeros(2, 64).long()
    calls = [bonus(obs, action, random.normal(64, 3)) for _ in range(60)]
    assert (calls[-1][0].mean(1) < 0.05 * calls[0][0].mean(1)).all()
    assert (calls[-1][1]["forward_loss"] > 0.2 * calls[0][1]["forward_loss"]).all()


def test_e3b_on_one_hot_features_is_inverse_count(stack):
    bonus = e3b.Bonus(e3b.Config(feature_size=3), stack)
    bonus.features = lambda obs, _, next_obs: (obs, next_obs, {})
    trajectory = torch.eye(3)[[0, 0, 1, 0, 1, 2]][None, :, None].expand(2, -1, 4, -1)
    actual, _ = bonus(
        trajectory[:, :-1], None, trajectory[:, 1:], (torch.arange(5) == 0)[:, None].expand(2, -1, 4)
    )
    assert_close(actual[0, :, 0], 1 / (0.1 + torch.tensor([1.0, 0, 2, 1, 0])))
