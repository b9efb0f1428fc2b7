"""The private torch APIs that `torch_internals` wraps. `test_compiling.py` runs Inductor through them."""

import pytest
import torch

from curiobench.algos.runtime import torch_internals


def test_gradient_is_traced_into_same_graph():
    weights, graphs = torch.ones(2, requires_grad=True), []
    torch_internals.enable_gradient_tracing()

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def compute_gradient(x):
        return torch.autograd.grad((weights * x).sum(), weights)[0]

    assert compute_gradient(torch.tensor([3.0, 4])).tolist() == [3, 4] and len(graphs) == 1


def test_is_compiler_error_matches_only_compiler_errors():
    with pytest.raises(Exception, match="print") as exception_info:
        torch.compile(lambda x: print(x), fullgraph=True, backend="eager")(torch.ones(1))
    assert torch_internals.is_compiler_error(exception_info.value)
    assert not torch_internals.is_compiler_error(torch.OutOfMemoryError())
