"""Which observations `Hasher` maps to the same hash."""

from types import SimpleNamespace

import pytest
import torch

from curiobench.algos.hashing import Hasher
from curiobench.envs.contract import Spaces


def make_stub_stack(spaces, binary_features=False):
    task = SimpleNamespace(binary_features=binary_features)
    return SimpleNamespace(seeds=(0, 1), device="cpu", spaces=spaces, task=task)


def compute_hashes(hasher, observations):
    """Pass `observations` to both seeds of `hasher`, and return the first seed's hashes."""
    return hasher(observations[None, :, None].expand(2, -1, 1, *observations.shape[1:]))[0, :, 0].tolist()


def test_distinct_grid_codes_have_distinct_hashes():
    hasher = Hasher(make_stub_stack(Spaces((490,), 2, False), binary_features=True), 0.5)
    codes = (torch.eye(49)[:, None] * torch.arange(1, 40)[:, None]).flatten(0, 1).to(torch.uint8)
    assert len(set(compute_hashes(hasher, codes))) == 49 * 39


def test_vectors_are_binned_by_standard_deviation():
    hasher = Hasher(make_stub_stack(Spaces((2,), 2, False)), 0.5)
    hasher.observe(torch.tensor([[-2.2, -0.12], [2.2, 0.12]]).expand(2, -1, -1))  # bin widths 1 and 1/16
    vectors = torch.tensor([[0.1, 0.01], [0.9, 0.06], [1.1, 0.01], [-0.1, 0.01], [0.1, 0.07]])
    reference_hash, *other_hashes = compute_hashes(hasher, vectors)
    assert [other == reference_hash for other in other_hashes] == [True, False, False, False]


@pytest.mark.parametrize(("frame_stack", "expected"), [(3, [False, False, True]), (1, [True, True, True])])
def test_frame_hash_uses_all_channels_of_newest_frame(frame_stack, expected):
    hasher = Hasher(make_stub_stack(Spaces((3, 36, 36), 2, False, frame_stack)), 0.5)
    frames = torch.full((5, 3, 36, 36), 64, dtype=torch.uint8)
    frames[1] += 15  # within one intensity level
    for channel in range(3):
        frames[2 + channel, channel, :3, :3] += 16
    base_hash, brighter_hash, *patched_hashes = compute_hashes(hasher, frames)
    assert brighter_hash == base_hash
    assert [other != base_hash for other in patched_hashes] == expected
