"""All uses of torch's private API. None has a public equivalent in the oldest torch that we support."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from torch import Tensor

CPU_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # a pool of compilers would outlive a killed worker
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    "cpp.use_decompose_tanh": True,  # through an exponential, which is several times quicker
    "realize_reads_threshold": 1,  # on a CPU, storing a shared result is faster than recomputing it
}
CUDA_OPTIONS: dict[str, Any] = {
    "shape_padding": False,  # it is decided by timing each product, so it need not repeat
    "online_softmax": False,  # ours are too short for it, and the compiler warns of each
}
# Makes operations on a tensor subclass return plain tensors. The public route converts every result to the subclass.
DisableSubclassDispatch = torch._C.DisableTorchFunctionSubclass


def enable_gradient_tracing() -> None:
    """Let `torch.compile` follow `torch.autograd.grad`, so that an update is one graph and not three."""
    import torch._dynamo  # slow to import, so only runs that compile do

    torch._dynamo.config.trace_autograd_ops = True


@functools.cache
def patch_write_ordering() -> None:
    """Patch torch before 2.13, where reshaping a CPU loop for fusion drops its write-after-read dependencies.

    A rollout would then hold each observation's successor in its place.
    """
    if torch.__version__ >= "2.13":
        return
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode

    recompute = SchedulerNode.recompute_size_and_body

    def recompute_in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        orderings = [read for read in node.read_writes.reads if isinstance(read, WeakDep | StarDep)]
        recompute(node, *args, **kwargs)
        for ordering in orderings:
            node.add_fake_dep(ordering)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    cast(Any, SchedulerNode).recompute_size_and_body = recompute_in_order


def build_library(module: torch.fx.GraphModule, examples: list[Tensor]) -> bytes:
    """Compile a traced graph to a shared library. The public route would trace it again, and wrap it in an archive."""
    from torch._inductor import aot_compile, config
    from torch._inductor.codegen import cpp

    patch_write_ordering()
    requested_options = (
        CPU_OPTIONS
        | {
            "cpp.threads": 1,
            "cpp.vec_isa_ok": True,  # trust the processor's flags, and do not compile a test for each
            "aot_inductor.precompile_headers": False,  # they take longer than the few files that would use them
            "aot_inductor.compile_wrapper_opt_level": "O1",  # for what lies between the kernels, more only takes longer
            "aot_inductor.enable_line_tables": False,
            "pattern_matcher": False,
            "use_joint_graph_passes": False,
        }
    )
    options = {name: value for name, value in requested_options.items() if name in config.get_config_copy()}
    # Vectors slow these down: bytes are loaded a few at a time, and indices are looked up one by one.
    vectorised = [kind for kind in cpp.VECTORIZABLE_DTYPES if kind not in (torch.uint8, torch.int64)]
    with (
        tempfile.TemporaryDirectory() as directory,
        config.patch(options),
        mock.patch.object(cpp, "VECTORIZABLE_DTYPES", vectorised),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
        output = {"aot_inductor.output_path": str(Path(directory, "program.so"))}
        return Path(cast(str, aot_compile(module, tuple(examples), options=output))).read_bytes()


def load_library(library: bytes) -> Callable[[list[Tensor]], list[Tensor]]:
    """Load a compiled `library` as a function. The public loader imports the whole compiler, which takes seconds."""
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "program.so")).write_bytes(library)
        return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def is_compiler_error(error: Exception) -> bool:
    """Return whether Dynamo or Inductor raised `error`. Their errors have no common base class."""
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


def observe_operators(
    callback: Callable[[Any, Sequence[Any]], None],
) -> contextlib.AbstractContextManager[object]:
    """Return a context that calls `callback(operator, args)` before each ATen operator. No public hook does."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            callback(func, args)
            return func(*args, **kwargs or {})

    return Observer()  # type: ignore[no-untyped-call, unused-ignore]
