"""Large float32 matrix products on AMD's newer processors.

There MKL stops at AVX2, and oneDNN, which torch also ships, is twice as fast with AVX-512. But each of its calls
costs some 10 microseconds more, so it suits only large products.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch

MIN_MULTIPLICATION_COUNT = 2**21  # multiplications in one batched product


@functools.cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN is faster than MKL on this processor, and exact to float32.

    Torch uses oneDNN for float32 products only if it may round them to bfloat16. It does so only with Intel's AMX.
    """
    if not _is_zen5_or_later():
        return False
    x = torch.linspace(1, 2, 2 * 64 * 64).view(2, 64, 64)
    return torch.allclose(
        wrap_with_onednn(torch.bmm)(x, x).double(), x.double() @ x.double(), rtol=2e-6, atol=0
    )


def wrap_with_onednn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that its float32 matrix products use oneDNN."""
    matmul = cast(Any, torch.backends.mkldnn).matmul

    def call(*args: Any) -> Any:
        previous_precision, matmul.fp32_precision = matmul.fp32_precision, "bf16"
        try:
            return function(*args)
        finally:
            matmul.fp32_precision = previous_precision

    return call


def _is_zen5_or_later() -> bool:
    """Return whether the processor is AMD Zen 5 or later. Earlier ones run AVX-512 no faster than AVX2."""
    with contextlib.suppress(OSError):
        match = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", Path("/proc/cpuinfo").read_text())
        return bool(match and int(match[1]) >= 26)
    return False
