"""Helpers for code that a compiler may trace, during which it cannot read its tensors' values."""

import contextlib
from collections.abc import Iterator

import torch

_depth = 0


class UntraceableError(Exception):
    """A traced graph could not stand in for the function. The message gives the reason, as a clause."""


def is_tracing() -> bool:
    """Return whether a tracer is running that, unlike `torch.compile`, does not guard the Python values it reads."""
    return _depth > 0


def is_compiling() -> bool:
    return _depth > 0 or torch.compiler.is_compiling()


@contextlib.contextmanager
def mark_tracing() -> Iterator[None]:
    """Make `is_compiling` true within the context, for tracers other than `torch.compile`."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1


def materialized(x: torch.Tensor) -> torch.Tensor:
    """Return `x`, forcing the compiler to store it once, contiguously, instead of recomputing it in each consumer."""
    if not is_compiling() or x.requires_grad:
        return x
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())
