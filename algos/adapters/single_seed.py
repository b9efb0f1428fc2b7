"""Support for single-seed PyTorch code: detecting it, and seeding and saving the global generators that it uses."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from curiobench.algos import state
from curiobench.envs.streams import Stream


def find_modules(tree: object) -> list[nn.Module]:
    return [node for _, node in state.iterate_nodes(tree) if isinstance(node, nn.Module)]


def is_single_seed(policy: object, seeds: int) -> bool:
    """Return whether `policy` holds a `torch.nn` layer, or a tensor whose first axis does not have size `seeds`."""
    modules = (inner for module in find_modules(policy) for inner in module.modules())
    return any(tensor.shape[:1] != (seeds,) for tensor in state.tensors(policy).values()) or any(
        type(module).__module__.startswith("torch.nn.")
        and not isinstance(module, nn.Sequential | nn.ParameterList | nn.ParameterDict)
        and list(module.parameters(recurse=False))
        for module in modules
    )


def draw_torch_seeds(random: Stream) -> list[int]:
    """Draw a 32-bit seed from each run's stream."""
    high, low = (random.uniform(2) * 2**16).long().unbind(1)
    return (high << 16 | low).tolist()


@contextlib.contextmanager
def seed_torch_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for `device` with `seed`, and restore them on exit."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


class GlobalRngState:
    """Saves and restores the global generators of torch, NumPy and Python, for a checkpoint."""

    def __init__(self, device: torch.device) -> None:
        self.cuda = device.type == "cuda"

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()  # noqa: NPY002
        return {
            "torch": torch.get_rng_state(),
            "cuda": self.cuda and torch.cuda.get_rng_state(),
            "numpy": (name, np.asarray(keys).tolist(), *rest),
            "python": random.getstate(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        torch.set_rng_state(saved["torch"])
        if self.cuda and saved["cuda"] is not False:
            torch.cuda.set_rng_state(saved["cuda"])
        np.random.set_state(saved["numpy"])  # noqa: NPY002
        random.setstate(saved["python"])
