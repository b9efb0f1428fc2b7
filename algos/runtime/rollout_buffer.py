"""The storage for one rollout, which every collector writes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from curiobench.algos.rollout import Batch, get_frame_indices, select_rows
from curiobench.envs.contract import Envs, Step

Fields = dict[str, Tensor]

# The fields of `Batch` that have a time axis. All but `obs` and `action` are copied from a `Step`.
TRANSITION_FIELDS = Batch._fields[: Batch._fields.index("last_obs")]
_OUTPUT_PREFIX = "outputs."


class FrameStore:
    """A rollout's frames, each stored once. An observation is identified by the index of its newest frame."""

    def __init__(self, obs: Tensor, stack_size: int, step_count: int) -> None:
        seed_count, env_count, channel_count, *frame_size = obs.shape
        self.stack_size, self.frame_channels = stack_size, channel_count // stack_size
        capacity = (
            stack_size + 2 * step_count
        )  # a step that ends an episode adds the next one's first frame too
        self.frames = obs.new_empty(seed_count * env_count * capacity, self.frame_channels, *frame_size)
        self.offsets = capacity * torch.arange(seed_count * env_count, device=obs.device).view(seed_count, -1)
        self.newest_index = self.offsets.clone()

    def start(self, obs: Tensor, columns: slice) -> Tensor:
        """Store the whole stack of a rollout's first `obs`, for the environments `columns`, and return its index."""
        indices = self.offsets[:, columns, None] + torch.arange(self.stack_size, device=obs.device)
        self.frames[indices] = obs.unflatten(2, (self.stack_size, -1))
        self.newest_index[:, columns] = indices[..., -1]
        return indices[..., -1]

    def append(self, step: Step, columns: slice) -> Step:
        """Store the new frames of `step`, and return it with indices instead of `obs` and `next_obs`."""
        next_obs_index = self.newest_index[:, columns] + 1
        obs_index = next_obs_index + (step.terminated | step.truncated)
        self.frames[next_obs_index] = step.next_obs[:, :, -self.frame_channels :]
        self.frames[obs_index] = step.obs[:, :, -self.frame_channels :]
        self.newest_index[:, columns] = obs_index
        return step._replace(obs=obs_index, next_obs=next_obs_index)

    def gather_stacks(self, next_obs_index: Tensor, length: Tensor) -> Fields:
        """Rebuild the stacked `obs` and `next_obs` of the transitions that led to `next_obs_index`."""
        indices = get_frame_indices(next_obs_index, length, self.stack_size)
        return {
            "obs": select_rows(self.frames, indices[..., :-1]).flatten(3, 4),
            "next_obs": select_rows(self.frames, indices[..., 1:]).flatten(3, 4),
        }


class RolloutBuffer:
    """Named `fields`, each `[seeds, time, envs, ...]`, and the observation that follows them.

    Observations pass through `encode_first_obs` and `encode_step`, which replace stacks of frames with indices into a
    `FrameStore`. `output_shapes` declares what the acting policy computes besides actions.
    """

    def __init__(
        self, env_groups: Sequence[Envs], step_count: int, output_shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self.step_count, self.spaces = step_count, env_groups[0].spaces
        self.output_shapes = {name: tuple(shape) for name, shape in output_shapes.items()}
        group_size = self.spaces.num_envs
        self.group_columns = [slice(i * group_size, (i + 1) * group_size) for i in range(len(env_groups))]
        self.fields: Fields = {}
        self.last_obs = torch.cat([envs.obs for envs in env_groups], 1)[:, None]
        # Otherwise a frame is in at most two observations, and indexing would cost more than it saves.
        is_redundant = self.spaces.frame_stack > 1 and step_count > 1
        self.frame_store = (
            FrameStore(self.last_obs[:, 0], self.spaces.frame_stack, step_count) if is_redundant else None
        )

    def encode_first_obs(self, obs: Tensor, group_index: int) -> Tensor:
        """Return the value to store for a group's `obs` at the start of a rollout."""
        return self.frame_store.start(obs, self.group_columns[group_index]) if self.frame_store else obs

    def encode_step(self, step: Step, group_index: int) -> Step:
        """Return the values to store for a group's `step`."""
        return self.frame_store.append(step, self.group_columns[group_index]) if self.frame_store else step

    def name_policy_result(self, result: Tensor | Sequence[Tensor | Fields]) -> Fields:
        """Return the `result` of an `Act` as fields: `action`, and each declared output."""
        if isinstance(result, Tensor) and not self.output_shapes:
            return {"action": result}
        action, outputs = (result, {}) if isinstance(result, Tensor) else result
        assert isinstance(action, Tensor) and isinstance(outputs, dict)
        shapes = {name: tuple(value.shape[2:]) for name, value in outputs.items()}
        if shapes != self.output_shapes:
            raise ValueError(
                f"act returned outputs of shapes {shapes}; the rollout declares {self.output_shapes}"
            )
        return {"action": action} | {_OUTPUT_PREFIX + name: value for name, value in outputs.items()}

    def preallocate(self) -> None:
        """Allocate the fields of a `Batch`, for compiled code, whose inputs must exist before it is traced."""
        obs = self.last_obs[:, 0]
        scalar = obs.new_zeros(obs.shape[:2], dtype=torch.float32)
        action = (
            scalar.new_zeros(*scalar.shape, self.spaces.actions) if self.spaces.continuous else scalar.long()
        )
        examples = dict(obs=obs, next_obs=obs, action=action, reward=scalar, length=scalar)
        examples |= dict.fromkeys(("terminated", "truncated", "life_lost"), scalar.bool())
        for name, shape in self.output_shapes.items():
            examples[_OUTPUT_PREFIX + name] = scalar.new_zeros(*scalar.shape, *shape)
        for name, example in examples.items():
            self._allocate_field(name, example)

    def write(self, values: Fields, time_indices: Tensor, group_index: int = 0) -> None:
        """Copy a group's `values`, `[seeds, len(time_indices), envs, ...]`, into the fields, in place."""
        for name, value in values.items():
            if name not in self.fields:  # in a warm-up call, so before any CUDA graph is captured
                self._allocate_field(name, value[:, 0])
            field = self.fields[name]
            if self.group_columns[1:]:
                field = field[:, :, self.group_columns[group_index]]
            if len(time_indices) == self.step_count:
                field.copy_(value)
            else:
                field.index_copy_(1, time_indices, value)

    def replace(self, fields: Fields, last_obs: Tensor) -> None:
        """Take ownership of a whole rollout's tensors, which saves eager code the copies of `write`."""
        self.fields, self.last_obs = fields, last_obs

    def to_batch(self, memory: tuple[Tensor, ...] = (), clone: bool = False) -> Batch:
        """Return the rollout. Without `clone`, the next `write` overwrites the batch's tensors."""
        names = (*TRANSITION_FIELDS, *(_OUTPUT_PREFIX + name for name in self.output_shapes))
        fields = {name: self.fields[name].clone() if clone else self.fields[name] for name in names}
        if self.frame_store:
            fields |= self.frame_store.gather_stacks(fields["next_obs"], fields["length"])
        outputs = {name: fields.pop(_OUTPUT_PREFIX + name) for name in self.output_shapes}
        last_obs = self.last_obs.clone() if clone else self.last_obs
        return Batch(**fields, last_obs=last_obs, memory=memory, outputs=outputs or None)

    def _allocate_field(self, name: str, example: Tensor) -> None:
        """Allocate the field `name` for values like `example`, which is one step, `[seeds, envs, ...]`."""
        env_count = self.last_obs.shape[2]
        self.fields[name] = example.new_zeros(len(example), self.step_count, env_count, *example.shape[2:])
