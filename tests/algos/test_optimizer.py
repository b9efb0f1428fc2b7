"""The optimisers with a seed axis, against torch's."""

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.optimizer import Adam, RMSprop


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize(
    ("optimizer_class", "reference_class"), [(Adam, torch.optim.Adam), (RMSprop, torch.optim.RMSprop)]
)
def test_optimizer_matches_torch_for_each_seed(random_stream, optimizer_class, reference_class, max_norm):
    stacked_weights = [random_stream.normal(size).requires_grad_() for size in (5, 3)]
    reference_weights = [
        [weights[seed].detach().clone().requires_grad_() for weights in stacked_weights] for seed in range(2)
    ]
    optimizer = optimizer_class(stacked_weights, max_norm, epsilon=1e-3)
    references = [reference_class(w, eps=1e-3) for w in reference_weights]
    scale = torch.tensor([0.01, 10])  # only the second seed is clipped
    for step in range(20):
        learning_rate, target = 0.1 * (step % 4), random_stream.normal(8)
        optimizer.step(
            scale * (torch.cat(stacked_weights, 1) - target).square().sum(1), torch.tensor(learning_rate)
        )
        for seed, reference in enumerate(references):
            reference.zero_grad()
            (scale[seed] * (torch.cat(reference_weights[seed]) - target[seed]).square().sum()).backward()
            if max_norm:
                torch.nn.utils.clip_grad_norm_(reference_weights[seed], max_norm)
            reference.param_groups[0]["lr"] = learning_rate
            reference.step()
    assert_close(
        torch.cat(stacked_weights, 1),
        torch.stack([torch.cat(w) for w in reference_weights]),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("optimizer_class", [Adam, RMSprop])
def test_per_seed_learning_rate_broadcasts_to_any_weight_shape(optimizer_class):
    weights = [torch.ones(2, 3, requires_grad=True), torch.ones(2, 2, 3, requires_grad=True)]
    optimizer_class(weights).step(sum(x.square().flatten(1).sum(1) for x in weights), torch.tensor([0.0, 1]))
    assert all((x[0] == 1).all() and (x[1] < 1).all() for x in weights)
