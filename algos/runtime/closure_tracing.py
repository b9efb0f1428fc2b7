"""Traces a function into an FX graph whose inputs include the tensors that it reaches through its closure."""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from curiobench.algos.runtime import torch_internals
from curiobench.algos.runtime.closure_state import ClosureState
from curiobench.algos.state import flatten_tensors
from curiobench.envs.tracing import UntraceableError, mark_tracing

CONSTANT_TYPES = (bool, int, float, str)  # of the arguments that are compiled in
# These pass a tensor's values to Python, or change a tensor in a way that no graph records.
_UNTRACEABLE_METHODS = {
    *("item", "tolist", "numpy", "data_ptr", "__array__", "__repr__", "__format__", "__reduce_ex__"),
    *("backward", "set_", "__set__"),
}


class BuildError(Exception):
    """A program could not be built, as when there is no C++ compiler."""


class TracedFunction(NamedTuple):
    module: torch.fx.GraphModule  # takes the arguments' tensors, and then those at `state_paths`
    example_inputs: list[Tensor]
    state_paths: list[str]  # keys of `ClosureState.tensors`
    result_template: str  # a Python literal of the result, with 0 for each tensor
    max_multiplication_count: int  # in one batched matrix product


class _RejectHostAccess(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _UNTRACEABLE_METHODS:
            raise UntraceableError(f"it calls Tensor.{name}")
        return func(*args, **kwargs or {})


def _check_operator(operator: Any, args: Sequence[Any]) -> None:
    """Raise UntraceableError if the shape or the Python value of the operator's result depends on its data."""
    tags = operator.tags
    if torch.Tag.nondeterministic_seeded in tags:
        raise UntraceableError("it draws from torch's global generator, and not from stack.random")
    if operator is torch.ops.aten.index.Tensor:  # its result has a fixed shape unless an index is a mask
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            raise UntraceableError("it indexes with a mask, so a shape depends on a tensor's values")
    elif torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        raise UntraceableError(f"a shape or a Python value depends on a tensor's values, in {operator}")


def trace_function(
    function: Callable[..., Any], args: tuple[Any, ...], state: ClosureState
) -> TracedFunction:
    """Run `function(*args)` under the tracer, and turn the tensors of `state` that it uses into graph inputs.

    Raises UntraceableError if replaying the graph could differ from calling `function`.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    if state.external_source:
        raise UntraceableError(f"it uses {format_path(state.external_source)}, which no program can repeat")
    if state.is_too_large():
        raise UntraceableError("it reaches too much data outside tensors to check before each call")
    leaves, structure = optree.tree_flatten(cast(Any, args))
    tensor_indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    if not all(isinstance(leaf, (Tensor, *CONSTANT_TYPES)) for leaf in leaves):
        raise UntraceableError("an argument is an object, whose contents may change between calls")
    if any(leaves[index].requires_grad for index in tensor_indices):
        raise UntraceableError("an argument requires a gradient")
    examples = [leaves[index].contiguous().clone() for index in tensor_indices]
    results = []

    def call_flat(*inputs: Tensor) -> list[Tensor]:
        replacements = dict(zip(tensor_indices, inputs, strict=True))
        with _RejectHostAccess(), torch_internals.observe_operators(_check_operator):
            results.append(
                function(*structure.unflatten([replacements.get(i, x) for i, x in enumerate(leaves)]))
            )
        _check_result(results[0])
        return flatten_tensors(results[0])

    with mark_tracing():
        traced = make_fx(call_flat)(*examples)
    if path := state.find_change():
        raise UntraceableError(f"it changes {format_path(path)}, which is not a tensor updated in place")
    for index, example in zip(tensor_indices, examples, strict=True):
        if not torch.allclose(example, leaves[index], rtol=0, atol=0, equal_nan=True):
            raise UntraceableError("it modifies an argument")

    module, state_paths = _lift_constants(traced, state.tensors)
    multiplication_counts = [
        node.meta["val"].numel() * node.args[0].meta["val"].shape[-1]
        for node in traced.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)
    ]
    return TracedFunction(
        module,
        examples + [state.tensors[path].detach() for path in state_paths],
        state_paths,
        _make_result_template(results[0]),
        max(multiplication_counts, default=0),
    )


def format_path(path: str) -> str:
    """Convert a path of `ClosureState` to a dotted name of its last three parts, for a message."""
    return ".".join(path.strip("/").split("/")[-3:])


def _check_result(result: Any) -> None:
    leaves = optree.tree_leaves(result)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise UntraceableError("it returns a value that is not a tensor")
    if any(leaf.requires_grad for leaf in leaves):
        raise UntraceableError("it returns a tensor that requires a gradient")
    try:
        ast.literal_eval(_make_result_template(result))
    except (ValueError, SyntaxError):
        raise UntraceableError("it returns a container other than a plain tuple, list or dict") from None


def _make_result_template(result: Any) -> str:
    return repr(optree.tree_map(lambda _: 0, result))


def _lift_constants(
    traced: torch.fx.GraphModule, tensors_by_path: Mapping[str, Tensor]
) -> tuple[torch.fx.GraphModule, list[str]]:
    """Return a copy of `traced` in which the constants in `tensors_by_path` are further inputs, and their paths."""
    paths_by_id = {id(tensor): path for path, tensor in tensors_by_path.items()}
    graph = torch.fx.Graph()
    replacements = {node: graph.placeholder(node.name) for node in traced.graph.find_nodes(op="placeholder")}
    state_inputs: dict[str, torch.fx.Node] = {}
    for node in traced.graph.find_nodes(op="get_attr"):
        if (path := paths_by_id.get(id(getattr(traced, str(node.target))))) is not None:
            if path not in state_inputs:
                state_inputs[path] = graph.placeholder(f"state{len(state_inputs)}")
            replacements[node] = state_inputs[path]
        elif any(user.target is not torch.ops.aten.lift_fresh_copy.default for user in node.users):
            raise UntraceableError("it uses a tensor that is not an argument and not in its closure")
    graph.output(tuple(cast(Any, graph.graph_copy(traced.graph, replacements))))
    for node in graph.nodes:
        node.meta.clear()
    return torch.fx.GraphModule(traced, graph), list(state_inputs)
