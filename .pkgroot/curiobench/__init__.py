"""A vectorized benchmark suite for reinforcement learning, with and without curiosity."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from curiobench.bench.api import report, run, train
    from curiobench.bench.input_errors import InputError
    from curiobench.bench.training.loaded_policy import load_policy
    from curiobench.reports.data.records import ResultError
    from curiobench.reports.data.results import load

__version__ = "0.1.0"
__all__ = ["InputError", "ResultError", "load", "load_policy", "report", "run", "train"]

_MODULES_BY_NAME = {
    "InputError": "bench.input_errors",
    "ResultError": "reports.data.records",
    "load": "reports.data.results",
    "load_policy": "bench.training.loaded_policy",
}


def __getattr__(name: str) -> Any:
    """Import the public `name` on first use, so that `--help` does not import pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'curiobench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"curiobench.{_MODULES_BY_NAME.get(name, 'bench.api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
