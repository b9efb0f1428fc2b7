"""Accumulates the time that a stack spends in named functions."""

import time
from collections import defaultdict
from typing import Any, cast

import torch

from curiobench.algos.stack import Function


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.is_profiling = (
            False  # whether to synchronise around each call, so that `seconds` includes GPU work
        )

    def measure(self, name: str, function: Function) -> Function:
        """Wrap `function` so that each call adds its duration to `seconds[name]`."""

        def call(*args: Any) -> Any:
            start = self._read_clock()
            result = function(*args)
            self.seconds[name] += self._read_clock() - start
            return result

        return cast(Function, call)

    def synchronize(self) -> None:
        """Wait for queued CUDA work, so that the host's clock includes it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _read_clock(self) -> float:
        if self.is_profiling:
            self.synchronize()
        return time.perf_counter()
