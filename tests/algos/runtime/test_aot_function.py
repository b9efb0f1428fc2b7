"""A compiled function returns what the eager one does, whatever Python state it reads or changes."""

import textwrap

import pytest
import torch
from torch.testing import assert_close

from curiobench.algos.runtime.aot_function import AotFunction, RestartRequiredError

CALL_COUNT = 4
PRELUDE = """
import itertools, os, pathlib, random, time, types
import numpy as np
import torch

state = types.SimpleNamespace(count=0, scale=1.0, values=[], table={}, tensor=torch.zeros(()), array=np.zeros(1))
counter, SCALE, TABLE = itertools.count(), 1.0, np.zeros(2**18)

class Settings:
    scale = 1.0
"""

# Each has the body of `function(x)`, the statement that runs between calls, and a part of the expected reason.
EAGER_CASES = {
    "counter": ("state.count += 1; return x * state.count", "", "state.count"),
    "float schedule": ("return x * state.scale", "state.scale *= 0.5", "state.scale"),
    "branch on step": ("return x if state.count < 2 else -x", "state.count += 1", "state.count"),
    "global": ("return x * SCALE", "SCALE += 1", "SCALE"),
    "class attribute": ("return x * Settings().scale", "Settings.scale += 1", "scale"),
    "growing list": ("state.values.append(x); return sum(state.values)", "", "state.values"),
    "dict": ("return x * len(state.table)", "state.table[len(state.table)] = 0", "state.table"),
    "array": ("return x * float(state.array[0])", "state.array += 1", "state.array"),
    "large array": ("return x * len(TABLE)", "", "too much data"),
    "iterator": ("return x * next(counter)", "", "counter"),
    "rebound tensor": ("state.tensor = state.tensor + 1; return x * state.tensor", "", "state.tensor"),
    "replaced tensor": ("return x * state.tensor", "state.tensor = state.tensor + 1", "state.tensor"),
    "replaced storage": ("return x * state.tensor", "state.tensor.data = state.tensor + 1", "storage"),
    "item": ("return x * x.sum().item()", "", "item"),
    "branch on tensor": ("return x if x.sum() < 4 else -x", "", "tensor's values"),
    "mask": ("return x[x > 1].sum()", "", "mask"),
    "python generator": ("return x * random.random()", "", "random"),
    "numpy generator": ("return x * np.random.rand()", "", "rand"),
    "torch generator": ("return x * torch.rand(())", "", "global generator"),
    "clock": ("return x * (time.time() > 0)", "", "time"),
    "variable": ("return x * len(os.environ.get('PATH', ''))", "", "environ"),
    "file": ("return x * len(pathlib.Path(__file__).read_text())", "", "read_text"),
    "print": ("print(); return x + 1", "", "print"),
    "modified argument": ("return x.add_(1) * 2", "", "modifies an argument"),
    "python result": ("return x + 1, 0.5", "", "not a tensor"),
}


def run_calls(body, between_calls="", wrap=lambda function: function):
    """Return the results of `CALL_COUNT` calls of a function with `body`, in a new module and after a restart."""
    namespace = {"__name__": "user_module", "__file__": __file__}
    exec(f"{PRELUDE}\ndef function(x):\n{textwrap.indent(body, '    ')}", namespace)
    exec("random.seed(0); np.random.seed(0); torch.manual_seed(0)", namespace)
    function, results = wrap(namespace["function"]), []
    try:
        for index in range(CALL_COUNT):
            results.append(function(torch.arange(2.0) + index))
            exec(between_calls, namespace)
    except RestartRequiredError:
        return run_calls(body, between_calls, wrap)
    return results


@pytest.mark.parametrize(("body", "between_calls", "reason"), EAGER_CASES.values(), ids=EAGER_CASES)
def test_python_state_is_never_frozen(traced_graphs, tmp_path, body, between_calls, reason):
    for _ in ("cold cache", "warm cache"):
        reasons = []
        actual = run_calls(
            body,
            between_calls,
            lambda function, log=reasons: AotFunction(function, tmp_path / "f", log.append),
        )
        assert_close(actual, run_calls(body, between_calls))
        assert len(reasons) == 1 and reason in reasons[0]


def test_tensors_updated_in_place_stay_compiled(traced_graphs, tmp_path):
    body, between_calls, reasons = (
        "state.tensor.add_(SCALE); return x * state.tensor",
        "state.tensor.mul_(2)",
        [],
    )
    actual = run_calls(
        body, between_calls, lambda function: AotFunction(function, tmp_path / "f", reasons.append)
    )
    assert_close(actual, run_calls(body, between_calls))
    assert (reasons, len(traced_graphs)) == ([], 1)


def test_cached_program_is_not_used_for_other_values_or_code(traced_graphs, tmp_path):
    def wrap_with_scale(function, scale):
        function.__globals__["SCALE"] = scale
        return AotFunction(function, tmp_path / "f")

    for body, scale, expected in [
        ("return x * SCALE", 2, 2),
        ("return x * SCALE", 3, 3),
        ("return x + SCALE", 3, 4),
    ]:
        assert (
            run_calls(body, wrap=lambda function, scale=scale: wrap_with_scale(function, scale))[0][1]
            == expected
        )


@pytest.mark.parametrize("argument", [torch.ones(3), 2.0])
def test_changed_argument_runs_eagerly(traced_graphs, tmp_path, argument):
    program = AotFunction(lambda x, y: x * y, tmp_path / "f")
    assert program(torch.ones(1), 1.0) == 1
    assert_close(program(torch.ones(1), argument), torch.ones(1) * argument)
