"""The reward provider that normalises and weights a bonus, and combines it with the environment's reward."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from curiobench.algos.declarations import Only
from curiobench.algos.layers.running_mean import RunningMean
from curiobench.algos.returns import RETURNS_DISCOUNT, accumulate_discounted, per_seed, seed_mean
from curiobench.algos.rollout import Batch
from curiobench.algos.settings import Fraction, NonNegative, PerSeed, Presets
from curiobench.algos.stack import Metrics, RewardProvider, Stack, detached


@dataclass(frozen=True)
class Config:
    bonus_weight: PerSeed[NonNegative] = 1.0
    """Multiplies the bonus, once that is normalised."""
    final_bonus_weight: PerSeed[Fraction] = 1.0
    """Fraction of that weight to which it decays by the end of the budget."""
    center_bonus: bool = False
    """Subtract each batch's mean from the bonus, so that it does not reward survival."""
    normalize_bonus: bool = True
    """Divide the bonus by its scale."""
    bonus_scale: Annotated[Literal["rms", "batch", "returns", "minmax"], Only(normalize_bonus=True)] = "rms"
    """Its root mean square over the run or the batch, the deviation of its discounted sums, or the batch's range."""
    shuffle_bonus: bool = False
    """The control: permute the bonuses among the transitions of each batch."""
    episodic_intrinsic: Annotated[bool, Only(own_return=True)] = False
    """Let the bonus's own returns stop at episode ends and lost lives, although those leak the task."""


PRESETS: Presets = {
    "general": dict(bonus_weight=0.01, center_bonus=True),  # beside a normalised reward
    "atari": dict(bonus_weight=0.01),
    "minigrid": dict(bonus_weight=0.001),
    "deep_sea": dict(bonus_weight=0.01),
}


class BonusRewards(RewardProvider):
    """The intrinsic or hybrid reward. The bonus gets observations as codes if `coded`, and else as features."""

    def __init__(
        self,
        config: Config,
        stack: Stack,
        bonus: Any,  # a `Bonus` or an `EpisodicBonus` of `protocols.py`
        *,
        hybrid: bool,
        shuffled: bool = False,
        episodic: bool = False,
        coded: bool = False,
    ) -> None:
        self.config, self.stack, self.bonus, self.coded = config, stack, bonus, coded
        self.extrinsic, self.hybrid, self.episodic = hybrid, hybrid, episodic
        self.needs_rollouts = episodic or hasattr(bonus, "remember")
        self.shuffle_stream = stack.random("shuffle") if shuffled or config.shuffle_bonus else None
        self.mean, self.mean_square = RunningMean(stack), RunningMean(stack)
        self.discounted_sums = torch.zeros(len(stack.seeds), 1, stack.num_envs, device=stack.device)

    def observe(self, batch: Batch) -> tuple[Tensor | None, Metrics]:
        if self.episodic:
            bonus, metrics = self.bonus(*self._get_transitions(batch), batch.length == 1)
            return bonus.detach(), metrics
        if self.needs_rollouts:
            self.bonus.remember(self._get_transitions(batch)[2])
        return None, {}

    def streams(self, batch: Batch, heads: int) -> tuple[list[Batch], Metrics]:
        config = self.config
        raw_bonus, metrics = self._compute_raw_bonus(batch)
        weight = config.bonus_weight * self.stack.schedule(1, config.final_bonus_weight)
        bonus = per_seed(weight, raw_bonus) * self._normalize_bonus(raw_bonus)
        if self.shuffle_stream:  # last, since the scale of discounted sums depends on the order
            order = self.shuffle_stream.permutations(raw_bonus[0].numel())
            bonus = bonus.flatten(1).gather(1, order).view(raw_bonus.shape)
        metrics = metrics | detached(raw_bonus=seed_mean(raw_bonus), intrinsic_reward=seed_mean(bonus))

        if self.hybrid and heads == 1:
            return [batch._replace(reward=batch.reward + bonus)], metrics
        bonus_stream = (batch if config.episodic_intrinsic else clear_episode_ends(batch))._replace(
            reward=bonus
        )
        return [batch, bonus_stream] if self.hybrid else [bonus_stream], metrics

    def _get_transitions(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        if self.coded:
            return batch.obs, batch.action, batch.next_obs
        return self.stack.spaces.features(batch.obs), batch.action, self.stack.spaces.features(batch.next_obs)

    def _compute_raw_bonus(self, batch: Batch) -> tuple[Tensor, Metrics]:
        if not self.episodic:
            raw_bonus, metrics = self.bonus(*(x.flatten(1, 2) for x in self._get_transitions(batch)))
            return raw_bonus.reshape(batch.reward.shape), metrics
        if batch.bonus is None:
            raise ValueError(
                "an episodic bonus is computed when a rollout is collected: keep `batch.bonus` with its transitions"
            )
        return batch.bonus, {}

    def _normalize_bonus(self, raw_bonus: Tensor) -> Tensor:
        config = self.config
        bonus = raw_bonus - raw_bonus.mean((1, 2), keepdim=True) if config.center_bonus else raw_bonus
        if not config.normalize_bonus:
            return bonus
        if config.bonus_scale == "rms":
            scale = self.mean_square(bonus.square()).sqrt()
        elif config.bonus_scale == "batch":
            scale = bonus.square().mean((1, 2), keepdim=True).sqrt()
        elif config.bonus_scale == "returns":
            sums = accumulate_discounted(
                self.discounted_sums, raw_bonus, torch.full_like(raw_bonus, RETURNS_DISCOUNT)
            )
            scale = (self.mean_square(sums.square()) - self.mean(sums).square()).clamp(min=0).sqrt()
        else:
            minimum = raw_bonus.amin((1, 2), keepdim=True)
            scale = raw_bonus.amax((1, 2), keepdim=True) - minimum
            bonus = bonus if config.center_bonus else raw_bonus - minimum
        # If all bonuses are equal, `scale` is only rounding error, which must not be amplified.
        return bonus / scale.maximum(1e-3 * raw_bonus.abs().mean((1, 2), keepdim=True)).clamp(min=1e-20)


def clear_episode_ends(batch: Batch) -> Batch:
    """Return `batch` with no episode ends or lost lives, and with the following `obs` as each `next_obs`.

    Intrinsic returns then continue across episodes. Otherwise any positive bonus would reward survival.
    """
    all_false = torch.zeros_like(batch.terminated)
    next_obs = torch.cat([batch.obs[:, 1:], batch.last_obs], 1)
    return batch._replace(next_obs=next_obs, terminated=all_false, truncated=all_false, life_lost=all_false)
