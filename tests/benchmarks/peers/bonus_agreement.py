"""Compares the built-in bonuses with RLeXplore's on the same features: `tox -e peers`. It fails on a mismatch.

RLeXplore's networks are replaced with curiobench's, and neither side learns. Where RLeXplore departs from the
published formula, the comparison covers the part that it retains:

- E3B and RE3 reward a step's `obs` and not its `next_obs`, so the two sides are offset by one step.
- ICM takes the mean of the squared errors, where curiobench takes half their sum.
- The pseudo-counts' mean distance starts at 0 and is updated only between rollouts, so it is set to curiobench's.
- NGU does not subtract the mean from RND's error, and RIDE multiplies a mean squared change by those pseudo-counts
  instead of dividing a distance by the square root of a count. Neither is compared.
"""

import sys
from types import SimpleNamespace

import gymnasium
import torch
from rllte.xplore import reward as peer

from curiobench.algos.bonuses import disagreement, e3b, icm, ngu, re3, rnd
from curiobench.algos.rollout import Batch
from curiobench.algos.runtime.training_stack import TrainingStack
from curiobench.envs.backends.factory import make_envs
from curiobench.envs.streams import derive_environment_keys
from curiobench.envs.tasks.registry import TASKS

ENV_COUNT, STEP_COUNT, ROLLOUT_COUNT, FEATURE_SIZE = 4, 32, 4, 16
TOLERANCE = 1e-4  # relative to the largest bonus
FROZEN_SETTINGS = dict(learning_rate=0.0, feature_size=FEATURE_SIZE)


def collect_random_rollouts():
    """Return a stack of one seed, and its rollouts of a random policy on CartPole."""
    task = TASKS["CartPole-v1"]
    stack = TrainingStack(
        task, (0,), [make_envs(task, "tensor", derive_environment_keys((0,), ENV_COUNT, evaluation=False))], 1
    )
    collect = stack.rollout(lambda _, noise: (noise[..., 0] < 0.5).long(), STEP_COUNT)
    batches = [collect() for _ in range(ROLLOUT_COUNT)]
    assert all(batch.done.any() for batch in batches)
    return stack, batches


def make_reference_bonus(bonus_class, **settings):
    envs = SimpleNamespace(
        observation_space=gymnasium.spaces.Box(-10, 10, (4,)),
        action_space=gymnasium.spaces.Discrete(2),
        unwrapped=SimpleNamespace(num_envs=ENV_COUNT),
    )
    bonus = bonus_class(envs, rwd_norm_type="none", obs_norm_type="none", latent_dim=FEATURE_SIZE, **settings)
    bonus.update = lambda convert_batch: None
    return bonus


def wrap_single_seed(network):
    """Wrap `network` so that it accepts inputs without the seed axis."""
    return lambda *inputs: network(torch.cat(inputs, -1)[None])[0]


def freeze_embedding(embedding, batches):
    """Fit and freeze the input statistics of `embedding`, so that an observation always has the same features."""
    for batch in batches:
        embedding.observe(batch.next_obs)
    embedding.observe = lambda obs: None
    return wrap_single_seed(embedding)


def convert_batch(batch: Batch, **overrides):
    fields = dict(
        observations=batch.obs, actions=batch.action, rewards=batch.reward, terminateds=batch.terminated,
        truncateds=batch.truncated, next_observations=batch.next_obs,
    )  # fmt: skip
    return {name: x[0].contiguous() for name, x in (fields | overrides).items()}


def compute_lifelong_bonus(bonus, batch):
    return bonus(*(x.flatten(1, 2) for x in (batch.obs, batch.action, batch.next_obs)))[0].view(
        STEP_COUNT, ENV_COUNT
    )


def compute_episodic_bonus(bonus, batch):
    return bonus(batch.obs, batch.action, batch.next_obs, batch.length == 1)[0][0]


def compare_icm(stack, batches):
    bonus, reference = icm.Bonus(icm.Config(**FROZEN_SETTINGS), stack), make_reference_bonus(peer.ICM)
    reference.encoder, reference.fm = (
        freeze_embedding(bonus.encoder, batches),
        wrap_single_seed(bonus.forward.network),
    )
    for batch in batches:
        yield compute_lifelong_bonus(bonus, batch), reference.compute(convert_batch(batch)) * FEATURE_SIZE / 2


def compare_rnd(stack, batches):
    bonus, reference = rnd.Bonus(rnd.Config(**FROZEN_SETTINGS), stack), make_reference_bonus(peer.RND)
    encoder, head = freeze_embedding(bonus.novelty.encoder, batches), wrap_single_seed(bonus.novelty.head)
    reference.target, reference.predictor = (
        freeze_embedding(bonus.novelty.target, batches),
        lambda obs: head(encoder(obs)),
    )
    for batch in batches:
        yield compute_lifelong_bonus(bonus, batch), reference.compute(convert_batch(batch))


def compare_disagreement(stack, batches):
    bonus = disagreement.Bonus(disagreement.Config(**FROZEN_SETTINGS), stack)
    reference = make_reference_bonus(peer.Disagreement, ensemble_size=len(bonus.models))
    reference.random_encoder = freeze_embedding(bonus.encoder, batches)
    reference.ensemble = [wrap_single_seed(model.network) for model in bonus.models]
    for batch in batches:
        yield compute_lifelong_bonus(bonus, batch), reference.compute(convert_batch(batch))


def compare_re3(stack, batches):
    size = 2 * STEP_COUNT + 5  # so that the oldest entries are evicted
    bonus, reference = (
        re3.Bonus(re3.Config(memory_size=size), stack),
        make_reference_bonus(peer.RE3, k=3, storage_size=size),
    )
    reference.random_encoder = freeze_embedding(bonus.encoder, batches)
    for batch in batches:
        shifted_samples = convert_batch(batch, observations=batch.next_obs)
        bonus.remember(batch.next_obs)
        for step in zip(*shifted_samples.values(), strict=True):
            reference.watch(*step)
        yield compute_lifelong_bonus(bonus, batch), reference.compute(shifted_samples)


def compare_e3b(stack, batches):
    bonus, reference = e3b.Bonus(e3b.Config(**FROZEN_SETTINGS), stack), make_reference_bonus(peer.E3B)
    reference.encoder = freeze_embedding(bonus.features.encoder, batches)
    actual = torch.cat([compute_episodic_bonus(bonus, batch) for batch in batches])
    expected = torch.cat([reference.compute(convert_batch(batch)) for batch in batches])
    # RLeXplore never receives an episode's last observation.
    is_ongoing = ~torch.cat([batch.done[0] for batch in batches])[:-1]
    yield actual[:-1][is_ongoing], expected[1:][is_ongoing]


def compare_pseudo_counts(stack, batches):
    bonus, reference = (
        ngu.Bonus(ngu.Config(lifelong=False, **FROZEN_SETTINGS), stack),
        make_reference_bonus(peer.PseudoCounts),
    )
    encoder, memories = freeze_embedding(bonus.features.encoder, batches), [[] for _ in range(ENV_COUNT)]
    for batch in batches:
        for step_index in range(STEP_COUNT):
            step = Batch(*(x[:, step_index : step_index + 1] for x in batch[:8]), batch.last_obs)
            actual, expected = compute_episodic_bonus(bonus, step)[0], []
            reference.dist_rms.mean = (bonus.totals[0, 0, 0] / bonus.totals[0, 0, 1]).float()
            for env, memory in enumerate(memories):
                memory.append(encoder(step.obs[0, :, env])[0].detach())
                expected.append(reference.pseudo_counts(encoder(step.next_obs[0, :, env]).detach(), memory))
                if step.done[0, 0, env]:
                    memory.clear()
            yield actual, torch.stack(expected)


COMPARISONS = {
    "ICM": compare_icm,
    "RND": compare_rnd,
    "Disagreement": compare_disagreement,
    "RE3": compare_re3,
    "E3B": compare_e3b,
    "NGU's episodic half": compare_pseudo_counts,
}


def main():
    print(
        "| Bonus | Steps | Largest bonus | Largest difference | As a share of that bonus |\n|---|---|---|---|---|"
    )
    relative_errors = []
    for name, compare in COMPARISONS.items():
        actual, expected = (
            torch.cat([x.flatten() for x in side])
            for side in zip(*compare(*collect_random_rollouts()), strict=True)
        )
        max_bonus, difference = expected.abs().max(), (actual - expected).abs().max()
        relative_errors.append(difference / max_bonus)
        print(f"| {name} | {len(actual)} | {max_bonus:.3g} | {difference:.1e} | {relative_errors[-1]:.1e} |")
    return 0 if all(error < TOLERANCE for error in relative_errors) else 1


if __name__ == "__main__":
    sys.exit(main())
