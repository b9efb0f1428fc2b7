"""A first layer on coded observations, as a sum of looked-up rows: a sixteenth of the arithmetic on MiniGrid."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from curiobench.envs.codebook import Codebook
from curiobench.envs.tracing import is_compiling, materialized

MIN_SAMPLE_COUNT = 128  # of each seed, to amortise building the table


def should_use_embedding_bag(codes: Tensor) -> bool:
    """Return whether `codes` is a large batch on a CPU. On CUDA, the gradient's atomic sums are not deterministic."""
    return codes.is_cpu and codes[0, ..., 0].numel() >= MIN_SAMPLE_COUNT


def multiply_codes(matrix: Tensor, codes: Tensor, codebook: Codebook) -> Tensor:
    """Return `matrix @ codebook(codes).mT`, for codes `[seeds, samples, slots]`."""
    sums: Tensor = _EmbeddingBagProduct.apply(matrix, codes, codebook)  # type: ignore[no-untyped-call]
    return sums


class _EmbeddingBagProduct(torch.autograd.Function):
    """Has a custom backward pass, since that of `embedding_bag` sorts the rows and is several times slower."""

    @staticmethod
    def forward(context: Any, matrix: Tensor, codes: Tensor, codebook: Codebook) -> Tensor:
        (seed_count, _, slot_count), features = codes.shape, codebook.table
        # What each code adds in each slot: `[seeds, slots, codes, outputs]`.
        table = features @ materialized(matrix.detach().mT).unflatten(1, (slot_count, -1))
        slot_indices = torch.arange(seed_count * slot_count, dtype=torch.int32)
        offsets = len(features) * slot_indices.view(seed_count, 1, slot_count)
        rows = materialized(codes + offsets).flatten(0, 1)
        context.save_for_backward(codes, rows)
        context.codebook, context.shape = codebook, table.shape
        sums: Tensor = F.embedding_bag(rows, table.flatten(0, 2), mode="sum").unflatten(0, (seed_count, -1))
        return sums.mT.contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (codes, rows), features = context.saved_tensors, context.codebook.table
        if not is_compiling():  # only compiled code adds up rows faster than a dense product does
            return gradient @ context.codebook(codes), None, None
        row_gradients = materialized(gradient.mT).flatten(0, 1)[:, None].expand(*rows.shape, -1)
        table = gradient.new_zeros(context.shape[:3].numel(), row_gradients.shape[2]).index_put(
            (rows,), row_gradients, accumulate=True
        )
        return materialized((features.T @ table.view(context.shape)).flatten(1, 2).mT), None, None
