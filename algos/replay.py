"""A replay buffer on the training device that stores each frame once: about 7 kB for an Atari transition."""

import torch
from torch import Tensor

from curiobench.algos.rollout import Batch, get_frame_indices, select_rows
from curiobench.algos.stack import Stack
from curiobench.envs.streams import Stream
from curiobench.envs.tracing import materialized


class Replay:
    """Each environment has a ring buffer of transitions and a ring buffer of frames.

    A transition adds the newest frame of its `next_obs`, and an episode's first transition also that of its `obs`.
    So true final observations are stored, and the frames of one stack are always consecutive.
    """

    def __init__(self, stack: Stack, capacity: int) -> None:
        spaces, device, obs = stack.spaces, stack.device, stack.env_groups[0].obs
        self.stack_size, self.num_envs = spaces.frame_stack, stack.num_envs
        self.row_count = min(capacity // self.num_envs, stack.budget // self.num_envs + 2)  # in each ring
        # Vectors get slots for the worst case. With frames, each episode's first evicts an old transition.
        self.is_compact = spaces.pixels
        self.slot_count = self.row_count * (1 if self.is_compact else 2) + self.stack_size + 1
        self.rings = torch.arange(len(stack.seeds) * self.num_envs, device=device).view(-1, self.num_envs)
        frame_shape = (obs.shape[2] // self.stack_size, *obs.shape[3:])
        self.frames = obs.new_zeros(self.rings.numel() * self.slot_count, *frame_shape)
        field_count = 6 + stack.rewards.episodic
        self.transitions = torch.zeros(self.rings.numel() * self.row_count, field_count, device=device)
        # For each transition, the sequence number of the newest frame of its `next_obs`.
        self.newest_frame = self.rings.new_zeros(len(self.transitions))
        self.frame_count = torch.zeros_like(self.rings)
        self.transition_count = self.rings.new_zeros(())  # the same in every ring

    def add(self, batch: Batch) -> None:
        """Store one step, `[seeds, 1, envs, ...]`."""
        newest_frame = self.frame_count + (batch.length[:, 0] == 1)
        frame_channels = self.frames.shape[1]
        # Except at an episode's start, the first write repeats the frame that is already there.
        for frame_number, obs in ((newest_frame - 1, batch.obs), (newest_frame, batch.next_obs)):
            slot = self.rings * self.slot_count + frame_number % self.slot_count
            self.frames[slot] = obs[:, 0, :, -frame_channels:]
        fields = [
            batch.action,
            batch.reward,
            batch.terminated,
            batch.truncated,
            batch.life_lost,
            batch.length,
        ]
        fields += [] if batch.bonus is None else [batch.bonus]
        row = self._get_rows(self.rings, self.transition_count)
        self.transitions[row] = torch.stack([field[:, 0].float() for field in fields], -1)
        self.newest_frame[row] = newest_frame
        self.frame_count.copy_(newest_frame + 1)
        self.transition_count.add_(1)

    def sample(self, random: Stream, size: int, n: int) -> Batch:
        """Sample `size` windows of `n` consecutive transitions for each seed, `[seeds, n, size, ...]`.

        More than `n` steps must have been added.
        """
        env_noise, time_noise = materialized(random.uniform(2, 1, size)).unbind(1)
        rings = self.rings[:, :1, None] + (env_noise * self.num_envs).long()
        oldest = self._find_oldest_valid(rings)
        start = oldest + (time_noise * (self.transition_count - n - oldest)).long()
        # One more than `n`, to read what follows the window.
        rows = self._get_rows(rings, start + torch.arange(n + 1, device=rings.device)[:, None])

        fields = select_rows(self.transitions, rows).unbind(-1)
        action, reward, terminated, truncated, life_lost, length, *bonus = fields
        frame_numbers = get_frame_indices(select_rows(self.newest_frame, rows), length, self.stack_size)
        slots = rings[..., None] * self.slot_count + frame_numbers % self.slot_count
        frames = select_rows(self.frames, slots)
        obs, next_obs = frames[:, :, :, :-1].flatten(3, 4), frames[:, :n, :, 1:].flatten(3, 4)
        # An episode that a resume abandoned counts as truncated.
        is_abandoned = (length[:, 1:] == 1) & (terminated[:, :n] == 0)
        return Batch(
            obs=obs[:, :n],
            action=action[:, :n].long(),
            reward=reward[:, :n],
            next_obs=next_obs,
            terminated=terminated[:, :n] > 0,
            truncated=(truncated[:, :n] > 0) | is_abandoned,
            life_lost=life_lost[:, :n] > 0,
            length=length[:, :n],
            last_obs=obs[:, n:],
            bonus=bonus[0][:, :n] if bonus else None,
        )

    def _get_rows(self, rings: Tensor, transition_numbers: Tensor) -> Tensor:
        return rings * self.row_count + transition_numbers % self.row_count

    def _find_oldest_valid(self, rings: Tensor) -> Tensor:
        """Return the number of a transition in each of `rings` from which on no frame has been overwritten."""
        oldest = (self.transition_count - self.row_count).clamp(min=0)
        if not self.is_compact:
            return oldest
        first_needed_frame = select_rows(self.newest_frame, self._get_rows(rings, oldest)) - self.stack_size
        first_stored_frame = select_rows(self.frame_count.flatten(), rings) - self.slot_count
        overwritten_count = (first_stored_frame - first_needed_frame).clamp(min=0)
        # Each transition adds one or two frames, so the newer half of the transitions is always valid.
        newer_half_start = (self.transition_count - self.row_count // 2).clamp(min=0)
        return (oldest + overwritten_count).minimum(newer_half_start)
