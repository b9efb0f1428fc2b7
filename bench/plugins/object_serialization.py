"""Serialises a class or function, such as one defined in a notebook, to a module that loads like a user's file."""

import base64
import io
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from curiobench.bench.input_errors import InputError
from curiobench.bench.plugins.import_graph import hash_texts
from curiobench.reports.data import storage

# The last statements of the generated file, by kind. A bonus class may have a bonus file's declarations as attributes.
_EPILOGUES = {
    "bonus": 'Bonus, home = given, getattr(given, "func", given)\n'
    'globals().update({n: getattr(home, n) for n in dir(home) if n == "Config" or n.isupper()})',
    "encoder": "Encoder = given",
}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that produces the same bytes for the same code, and records the modules that the code references."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # a notebook cell's file name contains the kernel's process id
            return self.dispatch_table[CodeType](obj.replace(co_filename="<cell>"))
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented and isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__)
        elif isinstance(obj, type) and len(reduced) > 2:
            # With its tracking id, loading it here would freeze the globals of the user's own class.
            constructor, arguments, *state = reduced
            return constructor, (*arguments[:-2], None, arguments[-1]), *state
        return reduced


def save_as_module(kind: str, factory: Callable[..., Any], output_directory: Path) -> str:
    """Write `factory` as a module in `output_directory`, and return its path or, for an environment, `module:Id`."""
    definition = getattr(factory, "func", factory)  # of a partial
    name = re.sub(r"\W", "", getattr(definition, "__name__", ""))
    if not name or (kind == "bonus" and not isinstance(definition, type)):
        raise InputError(f"give the {kind}'s class, and not {'a function' if name else 'an instance'}")
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(factory)
    except Exception as error:
        raise InputError(f"{name} cannot be sent to a worker, so put it in a file: {error}") from None
    # The imports make the user's own modules part of the cell's identity.
    lines = [f"import {module}" for module in sorted({"base64", "pickle", *pickler.modules} - {"__main__"})]
    lines += ["", f"given = pickle.loads(base64.b85decode({base64.b85encode(buffer.getvalue())!r}))"]
    env_id = f"notebook/{name}-v0"  # the namespace avoids ids that the user has registered
    epilogue = _format_registration(env_id, factory) if kind == "env" else _EPILOGUES[kind]
    text = "\n".join([*lines, epilogue, ""])
    # Named by its content, so that a stored policy's code is never overwritten.
    path = output_directory / f"{'env' if kind == 'env' else name}_{hash_texts(text)[:6]}.py"
    with storage.open_atomically(path) as file:
        file.write(text.encode())
    return f"{path.stem}:{env_id}" if kind == "env" else str(path)


def _format_registration(env_id: str, factory: object) -> str:
    """Return code that registers `env_id`, with the time limit and threshold of `factory`'s registration, if any."""
    import gymnasium

    spec = next((spec for spec in gymnasium.registry.values() if spec.entry_point is factory), None)
    limits = {name: getattr(spec, name, None) for name in ("max_episode_steps", "reward_threshold")}
    if spec and spec.kwargs:  # the threshold holds only with those arguments, which are not passed on
        limits["reward_threshold"] = None
    return f"import gymnasium\n\ngymnasium.register({env_id!r}, given, **{limits!r})"
