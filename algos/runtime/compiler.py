"""Compiling and CUDA graphs, for functions of tensors that update their state in place."""

import itertools
import warnings
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any, cast

import optree
import torch
from torch import Tensor

from curiobench.algos.runtime import onednn_matmul, torch_internals
from curiobench.algos.runtime.aot_function import AotFunction
from curiobench.algos.stack import Function
from curiobench.algos.state import flatten_tensors

WARMUP_CALLS = 3  # before capture, so that libraries have chosen their kernels and allocated their workspaces
_entry_counter = itertools.count()


class Compiler:
    """Speeds up functions of tensors with fixed shapes by compiling, by CUDA graphs, by both or by neither.

    With a `program_prefix`, it compiles ahead of time, into files whose paths start with that prefix. Otherwise it
    uses `torch.compile`, which traces in every run. With `precompile_only`, it builds the programs and runs the
    functions eagerly. With `use_onednn`, eager functions use oneDNN where that is faster. `reuse_buffers` is for
    learners that do not retain a batch once they collect the next.
    `check_calls` is as for `AotFunction`. `thread_count` threads compile CUDA kernels.
    """

    untraced_attributes = ("static_tensors",)

    def __init__(
        self,
        *,
        is_compiling: bool = False,
        use_cuda_graphs: bool = False,
        program_prefix: Path | None = None,
        precompile_only: bool = False,
        use_onednn: bool = False,
        reuse_buffers: bool = False,
        check_calls: bool = True,
        thread_count: int = 1,
    ) -> None:
        self.is_compiling, self.use_cuda_graphs = is_compiling, use_cuda_graphs
        self.program_prefix, self.precompile_only = program_prefix, precompile_only
        self.use_onednn, self.reuse_buffers, self.thread_count = use_onednn, reuse_buffers, thread_count
        self.check_calls, self.program_count = check_calls, 0
        self.eager_notes: list[str] = []  # why functions run eagerly although compiling is on, for the user
        self.static_tensors: dict[int, Tensor] = {}  # by id
        self.is_capturing = False
        self.warmup_calls_made = self.warmup_calls_left = 0

    def __call__(self, function: Function, device: torch.device) -> Function:
        return self.capture(self.compile(function, device))

    def compile(self, function: Function, device: torch.device) -> Function:
        """Compile `function` as one graph, including its backward pass and optimiser step."""
        if not self.is_compiling:
            use_onednn = self.use_onednn and device.type == "cpu" and onednn_matmul.is_onednn_faster()
            return cast(Function, onednn_matmul.wrap_with_onednn(function)) if use_onednn else function
        if self.program_prefix is None:
            return cast(Function, compile_with_dynamo(function, device, self.thread_count))
        self.program_count += 1
        path_stem = self.program_prefix.with_name(f"{self.program_prefix.name}-{self.program_count}")
        name = getattr(function, "__name__", "a function")
        program = AotFunction(
            function,
            path_stem,
            lambda reason: self.eager_notes.append(f"{name} runs eagerly: {reason}"),
            self.check_calls,
        )
        return cast(Function, program.precompile_and_run_eagerly if self.precompile_only else program)

    def register_static_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Declare that `tensors` keep their addresses, so that CUDA graphs read them without a copy."""
        self.static_tensors.update((id(tensor), tensor) for tensor in tensors)

    def capture(self, function: Function) -> Function:
        """Wrap `function` to count its warm-up calls and, with `use_cuda_graphs`, to replay it as one graph.

        A captured function that it calls becomes part of that graph.
        """

        def run_in_capture(*args: Any) -> Any:
            self.is_capturing = True
            try:
                return function(*args)
            finally:
                self.is_capturing = False

        graph = CudaGraph(run_in_capture, self.static_tensors) if self.use_cuda_graphs else None
        warmup_calls = WARMUP_CALLS + 1 if graph else 1
        self.warmup_calls_left += warmup_calls

        def call(*args: Any) -> Any:
            nonlocal warmup_calls
            if warmup_calls:
                warmup_calls -= 1
                self.warmup_calls_left -= 1
                self.warmup_calls_made += 1
            return graph(*args) if graph and not self.is_capturing else function(*args)

        return cast(Function, call)


def compile_with_dynamo(
    function: Callable[..., Any], device: torch.device, thread_count: int = 1
) -> Callable[..., Any]:
    """Compile `function` with `torch.compile`, as one graph with static shapes."""
    torch_internals.enable_gradient_tracing()
    torch_internals.patch_write_ordering()
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # they are off on purpose
    # The C++ wrapper calls small kernels without going through Python.
    options: dict[str, Any] = (
        torch_internals.CPU_OPTIONS | {"cpp_wrapper": True}
        if device.type == "cpu"
        else torch_internals.CUDA_OPTIONS | {"compile_threads": thread_count}
    )

    def call(*args: Any) -> Any:
        return function(*args)

    # Dynamo caches graphs by code object, so each function needs a distinct one.
    call.__code__ = call.__code__.replace(co_name=f"entry_{next(_entry_counter)}")
    return torch.compile(call, fullgraph=True, dynamic=False, options=options)


class CudaGraph:
    """Replays `function` as one launch. Every call takes effect exactly once, including warm-up calls.

    Arguments are copied into the graph's inputs, except those whose ids are in `static_tensor_ids`.
    """

    def __init__(self, function: Callable[..., Any], static_tensor_ids: Container[int] = ()) -> None:
        self.function, self.static_tensor_ids = function, static_tensor_ids
        self.call_count = 0
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()

    def __call__(self, *args: Any) -> Any:
        self.call_count += 1
        if self.call_count <= WARMUP_CALLS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                outputs = _clone_tree(self.function(*self._clone_arguments(args)))
            torch.cuda.synchronize()
            return outputs
        if self.call_count == WARMUP_CALLS + 1:
            inputs = self._clone_arguments(args)
            with torch.cuda.graph(self.graph, stream=self.stream):  # records, but runs nothing
                self.outputs = self.function(*inputs)
            self.inputs = flatten_tensors(inputs)
        for graph_input, argument in zip(self.inputs, flatten_tensors(args) if args else (), strict=True):
            if graph_input is argument:
                continue
            if graph_input.shape != argument.shape:  # the copy would otherwise broadcast
                raise ValueError(
                    f"a graph captured for shape {list(graph_input.shape)} was given {list(argument.shape)}"
                )
            graph_input.copy_(argument)
        self.graph.replay()
        return _clone_tree(self.outputs)  # the next replay overwrites them

    def _clone_arguments(self, args: Any) -> Any:
        return optree.tree_map(lambda x: x if id(x) in self.static_tensor_ids else x.clone(), args)


def _clone_tree(tree: Any) -> Any:
    return optree.tree_map(torch.clone, tree)
