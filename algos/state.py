"""Training state as a tree of tensors: any nesting of objects, lists, dicts and modules."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor, nn

from curiobench.envs.state_exclusion import ExcludedFromState

Tree = TypeVar("Tree")

_MODULE_INTERNAL_ATTRIBUTES = set(vars(nn.Module()))


def tensors(tree: object) -> dict[str, Tensor]:
    """Return every tensor in `tree`, once, by its dotted path."""
    return {path: node for path, node in iterate_nodes(tree) if isinstance(node, Tensor)}


def flatten_tensors(arguments: Any) -> list[Tensor]:
    """Return the tensors in a function's arguments or result, which nest only in tuples, lists and dicts."""
    return optree.tree_leaves(arguments)


def list_parameters(tree: object) -> list[Tensor]:
    return [tensor for tensor in tensors(tree).values() if tensor.requires_grad]


@torch.no_grad()
def load(tree: object, saved: Mapping[str, Tensor]) -> None:
    """Copy `saved` into the tensors of `tree`, in place, so that references to them stay valid."""
    for path, tensor in tensors(tree).items():
        if path not in saved or saved[path].shape != tensor.shape:
            actual = f"got {list(saved[path].shape)}" if path in saved else "but it is missing"
            raise ValueError(
                f"saved state: expected tensor {path!r} with shape {list(tensor.shape)}, {actual}"
            )
        tensor.copy_(saved[path])


def copy_with_tensors(tree: Tree, saved: Mapping[str, Tensor]) -> Tree:
    """Return a deep copy of `tree` that holds the `saved` tensors, which may have another number of seeds."""
    replacements = {}
    for path, tensor in tensors(tree).items():
        replacement = saved[path].to(tensor.device)
        # A subclass, such as that of `PerSeed` settings, changes how operations behave.
        is_plain = type(tensor) is Tensor or isinstance(tensor, nn.Parameter)
        replacements[id(tensor)] = replacement if is_plain else replacement.as_subclass(type(tensor))
    return copy.deepcopy(tree, replacements)


def iterate_nodes(tree: object, include_unregistered: bool = False) -> Iterator[tuple[str, object]]:
    """Yield every branch and leaf of `tree` with its dotted path.

    `include_unregistered` adds the attributes of an `nn.Module` that are neither parameters nor buffers.
    """
    visited_nodes: dict[int, object] = {}

    def walk(node: object, path: tuple[object, ...]) -> Iterator[tuple[str, object]]:
        if (
            inspect.isclass(node)
            or inspect.ismodule(node)
            or inspect.isroutine(node)
            or isinstance(node, ExcludedFromState)
        ):
            return
        children = _get_children(node, include_unregistered)
        if children or isinstance(node, Tensor):
            if id(node) in visited_nodes:
                return
            visited_nodes[id(node)] = node
        yield ".".join(map(str, path)), node
        for name, child in children.items():
            yield from walk(child, (*path, name))

    return walk(tree, ())


def _get_children(node: object, include_unregistered: bool) -> Mapping[Any, object]:
    if isinstance(node, nn.Module):
        children: dict[str, object] = dict([*node.named_parameters(), *node.named_buffers()])
        for prefix, module in node.named_modules() if include_unregistered else ():
            children |= {
                f"{prefix}.{name}".lstrip("."): x
                for name, x in vars(module).items()
                if name not in _MODULE_INTERNAL_ATTRIBUTES
            }
        return children
    # An optimiser creates its other state at its first step, so checkpoints save its `state_dict`.
    if isinstance(node, torch.optim.Optimizer):
        return {"weights": [weights for group in node.param_groups for weights in group["params"]]}
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Tensor | torch.optim.lr_scheduler.LRScheduler):
        return {}
    return node if isinstance(node, dict) else getattr(node, "__dict__", {})
