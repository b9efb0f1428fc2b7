"""A stack's checkpointed state: saving it, restoring it, and detecting state that a checkpoint would lose."""

import io
import itertools
import pickle
import random
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from curiobench.algos import state
from curiobench.algos.adapters.single_seed import GlobalRngState
from curiobench.algos.state import Tree

_STATE_DICT_TYPES = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, GlobalRngState)


class CheckpointRegistry:
    """The named trees that make up a checkpoint. Given `saved_tensors`, it restores each tree as it is added."""

    def __init__(self, saved_tensors: Mapping[str, Tensor] | None = None) -> None:
        self.trees: dict[str, object] = {}
        self.saved_tensors = dict(saved_tensors or {})
        self.has_started = False
        self.initial_structure: dict[
            str, object
        ] = {}  # `_describe_structure` of all trees when training began
        # The local variables of a single-seed learner's `train`, which are saved without a call of `add`.
        self.get_variables: Callable[[], Mapping[str, object]] = dict
        self.tracked_variables: dict[str, object] = {}  # those that existed when training began

    def add(self, name: str, tree: Tree) -> Tree:
        """Register `tree` under `name`, restore it if it was saved, and return it."""
        if name in self.trees:
            raise ValueError(f"stack.keep was already called with the name {name!r}")
        self.trees[name] = tree
        # A tree that is added during training may be newer than the checkpoint.
        if self.saved_tensors and (
            not self.has_started or any(_is_within(path, name) for path in self.saved_tensors)
        ):
            self._restore_tree(name)
        if self.has_started:
            self.initial_structure |= _describe_structure(name, tree)
        return tree

    def start_training(self) -> None:
        """On the first call, restore all trees again, since initialisation has advanced their random streams."""
        if self.has_started:
            return
        self.tracked_variables = self._get_unregistered_variables()
        self.trees["train's variable"], self.has_started = self.tracked_variables, True
        for name, tree in self.trees.items():
            if self.saved_tensors:
                self._restore_tree(name)
            self.initial_structure |= _describe_structure(name, tree)
        # Release the restored tensors: a replay buffer is too large to hold twice.
        self.saved_tensors = {
            path: tensor
            for path, tensor in self.saved_tensors.items()
            if not any(_is_within(path, name) for name in self.trees)
        }

    def register_late_variables(self) -> None:
        """Register modules and optimisers created after the first rollout. Other new variables are temporaries."""
        self.add("train's late variable", self._get_unregistered_modules())

    def restore(self, saved_tensors: Mapping[str, Tensor]) -> None:
        """Overwrite every registered tree with `saved_tensors`."""
        pending_tensors, self.saved_tensors = self.saved_tensors, dict(saved_tensors)
        for name in self._refresh_trees():
            self._restore_tree(name)
        self.saved_tensors = pending_tensors

    def collect_tensors(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors by path. Each tree is traversed separately, as `add` will restore it."""
        tensors_by_path: dict[str, Tensor] = {}
        for name, tree in self._refresh_trees().items():
            tensors_by_path |= state.tensors({name: tree})
            # A module may hold its optimiser as an unregistered attribute.
            for path, node in state.iterate_nodes({name: tree}, include_unregistered=True):
                if isinstance(node, _STATE_DICT_TYPES):
                    torch.save(node.state_dict(), data := io.BytesIO())
                    tensors_by_path[path] = torch.frombuffer(data.getbuffer(), dtype=torch.uint8)
        return tensors_by_path

    def find_unsaved_state(self) -> str | None:
        """Return the path of a value that has changed in a way that restoring the tensors would not reproduce."""
        if not self.has_started:
            return None
        initial, current = self.initial_structure, dict[str, object]()
        for name, tree in self._refresh_trees().items():
            current |= _describe_structure(name, tree)
        changed_paths = (path for path in initial | current if initial.get(path) != current.get(path))
        unregistered_paths = (f"train's variable.{name}" for name in self._get_unregistered_modules())
        return next(itertools.chain(changed_paths, unregistered_paths), None)

    def _get_unregistered_variables(self) -> dict[str, object]:
        dict_values = (x for tree in self.trees.values() if type(tree) is dict for x in tree.values())
        tracked_ids = set(map(id, [*self.trees.values(), *dict_values]))
        return {name: value for name, value in self.get_variables().items() if id(value) not in tracked_ids}

    def _get_unregistered_modules(self) -> dict[str, object]:
        variables = self._get_unregistered_variables()
        return {name: x for name, x in variables.items() if isinstance(x, (nn.Module, *_STATE_DICT_TYPES))}

    def _refresh_trees(self) -> dict[str, object]:
        """Return `trees`, after following any tracked variable that has been rebound."""
        variables = self.get_variables()
        self.tracked_variables |= {name: x for name, x in variables.items() if name in self.tracked_variables}
        return self.trees

    def _restore_tree(self, name: str) -> None:
        tree = {name: self.trees[name]}
        state.load(tree, self.saved_tensors)
        for path, node in state.iterate_nodes(tree, include_unregistered=True):
            if isinstance(node, _STATE_DICT_TYPES):
                data = io.BytesIO(self.saved_tensors[path].numpy().tobytes())
                node.load_state_dict(torch.load(data, weights_only=True))


def _is_within(path: str, tree_name: str) -> bool:
    return f"{path}.".startswith(f"{tree_name}.")


def _describe_structure(name: str, tree: object) -> dict[str, object]:
    """Map each path in `tree` to what a checkpoint does not store: a saved tensor's shape, or any other value."""
    saved_ids = {id(tensor) for tensor in state.tensors(tree).values()}
    structure: dict[str, object] = {}
    for path, node in state.iterate_nodes({name: tree}, include_unregistered=True):
        if isinstance(node, Tensor):
            structure[path] = node.shape if id(node) in saved_ids else node.detach().cpu().flatten().tolist()
        elif isinstance(node, random.Random) or not (
            hasattr(node, "__dict__") or isinstance(node, list | tuple | dict)
        ):
            try:
                structure[path] = pickle.dumps(node)
            except (pickle.PicklingError, TypeError, AttributeError):  # such as an open file
                structure[path] = type(node)
    return structure
