"""The `embedding_bag` form of a first layer, against the dense product that it replaces."""

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.layers import embedding_bag_linear
from curiobench.envs.codebook import Codebook
from curiobench.envs.tasks.registry import TASKS


@pytest.mark.parametrize(("task_name", "slot_count"), [("MiniGrid-DoorKey-5x5-v0", 49), ("DeepSea-6", 6)])
@pytest.mark.parametrize("sample_count", [1, 200])
@pytest.mark.parametrize("is_compiling", [False, True])
def test_multiply_codes_and_gradient_match_dense_product(
    monkeypatch, task_name, slot_count, sample_count, is_compiling
):
    monkeypatch.setattr(embedding_bag_linear, "is_compiling", lambda: is_compiling)
    generator, task = torch.Generator().manual_seed(0), TASKS[task_name]
    codebook = Codebook(task.codebook, torch.device("cpu"))
    codes = torch.randint(
        len(task.codebook), (3, sample_count, slot_count), generator=generator, dtype=torch.uint8
    )
    matrix = torch.randn(3, 5, task.obs_shape[0], generator=generator, requires_grad=True)
    output_gradient = torch.randn(3, 5, sample_count, generator=generator)
    summed, dense = embedding_bag_linear.multiply_codes(matrix, codes, codebook), matrix @ codebook(codes).mT
    assert_close(summed, dense, rtol=1e-4, atol=1e-4)
    assert_close(
        *(torch.autograd.grad(x, matrix, output_gradient) for x in (summed, dense)), rtol=1e-4, atol=1e-4
    )
