"""Migrations for loading a policy that an earlier release stored."""

from collections.abc import Mapping

import msgspec
import torch
from torch import Tensor

from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.bench.plugins.user_code import UserCode
from curiobench.envs.tasks import envpool
from curiobench.envs.tasks.task import Task
from curiobench.envs.tasks.vizdoom import VIZDOOM_REFUSALS, VIZDOOM_TASKS
from curiobench.reports.data.records import Cell, StackRecord

RELEASED_MINIGRID_CHANNELS = 8


def find_retired_task(cell: Cell, env_kwargs: Mapping[str, object]) -> Task | None:
    """Return EnvPool's ViZDoom task if `cell` was trained on it, since that id now names another task."""
    vizdoom_ids = {*VIZDOOM_REFUSALS, *(task.name for task in VIZDOOM_TASKS)}
    if cell.backend == "envpool" and cell.env in vizdoom_ids:
        return envpool.describe_task(cell.env, env_kwargs)
    return None


def add_recorded_precision(cell: Cell, record: StackRecord) -> Cell:
    """Return `cell` with the setting `precision`, which before format 3 only its `record` had."""
    if record.precision == "float32":
        return cell
    return msgspec.structs.replace(cell, settings={"precision": record.precision} | cell.settings)


def hash_as_released(code: UserCode) -> str:
    """Return the digest that the release at format 3 stored for `code`, which hashed texts and not syntax trees."""
    digests = (hash_texts(source.module, source.text) for source in code.sources if not source.is_builtin)
    return hash_texts(*sorted(digests), *code.data)


def list_released_features(task: Task) -> list[int]:
    """Return the indices of the features of `task` that policies of formats 1 and 2 had, or [] if they had all."""
    if task.family != "minigrid":
        return []
    size, channel_count = task.obs_shape[0], len(task.codebook[0])
    view = [index for index in range(size) if index % channel_count < RELEASED_MINIGRID_CHANNELS]
    return [*view, *range(size, size + task.options.noisy_tv)]


def pad_input_features(
    saved_tensors: Mapping[str, Tensor], expected_tensors: Mapping[str, Tensor], task: Task
) -> dict[str, Tensor]:
    """Pad a policy of format 1 or 2 with zero weights for the features that `task` has gained since."""
    feature_indices = torch.tensor(list_released_features(task), dtype=torch.int64)
    old_size, new_size = len(feature_indices), task.obs_shape[0] + task.options.noisy_tv

    def pad_axis(x: Tensor, axis: int) -> Tensor:
        zeros = x.new_zeros(*x.shape[:axis], new_size, *x.shape[axis + 1 :])
        return zeros.index_copy(axis, feature_indices, x)

    def pad_tensor(path: str, x: Tensor) -> Tensor:
        is_flat_weights = path.endswith("weights") and x.dim() == 2
        for axis, (size, expected_size) in enumerate(
            zip(x.shape, expected_tensors[path].shape, strict=False)
        ):
            output_count, remainder = divmod(expected_size - size, new_size - old_size)
            if (size, expected_size) == (old_size, new_size):
                x = pad_axis(x, axis)
            elif is_flat_weights and not remainder and 0 < output_count * old_size <= size:
                # A network's flat weights, which begin with the (outputs, inputs) matrix of its first layer.
                first_layer, other_weights = x.tensor_split([output_count * old_size], 1)
                padded = pad_axis(first_layer.unflatten(1, (output_count, old_size)), 2)
                x = torch.cat([padded.flatten(1), other_weights], 1)
        return x

    return {
        path: pad_tensor(path, x) if old_size and path in expected_tensors else x
        for path, x in saved_tensors.items()
    }
