"""Checks `env_kwargs` against the parameters of an environment, whichever simulator declares them."""

import contextlib
import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from curiobench.envs.tasks.task import EnvError, Task

MAX_TIME_LIMIT = 2**31 - 2  # EnvPool takes 2**31 - 1 to mean no limit
_NO_VALUE = inspect.Parameter.empty
_TYPE_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True)
class EnvParameter:
    default: Any = _NO_VALUE  # its value in the registered configuration
    annotation: Any = _NO_VALUE


def get_parameters(constructor: Callable[..., Any]) -> dict[str, EnvParameter]:
    """Return the parameters of `constructor`, including those of base classes that it reaches through `**kwargs`."""
    functions = (
        [vars(base)["__init__"] for base in constructor.__mro__[:-1] if "__init__" in vars(base)]
        if isinstance(constructor, type)
        else [constructor]
    )
    parameters: dict[str, EnvParameter] = {}
    for function in functions:
        signature = inspect.signature(function).parameters
        for name, parameter in signature.items():
            annotation = _resolve_annotation(parameter.annotation, function)
            parameters.setdefault(name, EnvParameter(parameter.default, annotation))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
            break
    return parameters


def check_kwargs(env_id: str, kwargs: Mapping[str, Any], parameters: Mapping[str, EnvParameter]) -> None:
    """Raise EnvError for a value that has neither the type of its parameter's annotation nor that of its default."""
    for name, value in kwargs.items():
        if name == "max_episode_steps":
            check_time_limit(env_id, value)
            continue
        parameter = parameters.get(name, EnvParameter())
        expected_types = [] if parameter.annotation is _NO_VALUE else [parameter.annotation]
        if parameter.default is None and value is None:
            continue
        if parameter.default is not None and parameter.default is not _NO_VALUE:
            default_type = _infer_type(parameter.default)
            # An annotation decides, unless the default contradicts it, as in `scale: int = 0.5`.
            if not expected_types or not _has_type(parameter.default, expected_types[0]):
                expected_types.append(default_type)
        if expected_types and not any(_has_type(value, expected) for expected in expected_types):
            raise EnvError(
                f"env_kwargs: {name} of {env_id} must be {_describe_type(expected_types[0])}, got {value!r}"
            )


def check_time_limit(env_id: str, value: object) -> None:
    is_integer = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if value is not None and not (is_integer and 1 <= typing.cast(float, value) <= MAX_TIME_LIMIT):
        raise EnvError(
            f"max_episode_steps of {env_id} must be an integer from 1 to {MAX_TIME_LIMIT:,}, got {value!r}"
        )


def drop_registered_scores(
    task: Task, kwargs: Mapping[str, Any], parameters: Mapping[str, EnvParameter]
) -> Task:
    """Remove the threshold and the other reference scores if `kwargs` change the registered configuration."""
    if all(
        _to_builtin(value) == _to_builtin(parameters.get(name, EnvParameter()).default)
        for name, value in kwargs.items()
    ):
        return task
    return replace(task, threshold=None, worst=None, random=None)


def _resolve_annotation(annotation: Any, function: Any) -> Any:
    """Evaluate a string `annotation` in the globals of `function`, or return `_NO_VALUE` if that fails.

    Each is resolved separately, since another parameter's may name a type that is imported only for type checking.
    """
    if not isinstance(annotation, str):
        return annotation
    while isinstance(function, functools.partial):
        function = function.func
    with contextlib.suppress(NameError, AttributeError, SyntaxError, TypeError):
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, getattr(inspect.unwrap(function), "__globals__", {}))["value"]
    return _NO_VALUE


def _to_builtin(value: Any) -> Any:
    """Convert arrays and tuples in `value` to lists, recursively."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_to_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def _infer_type(default: Any) -> Any:
    """Return the type that `default` implies. An integer implies float, as `reward=1` commonly means 1.0."""
    default = _to_builtin(default)
    if isinstance(default, list):
        item_types = {_infer_type(item) for item in default}
        return types.GenericAlias(list, item_types.pop()) if len(item_types) == 1 else list
    return float if type(default) is int else type(default)


def _has_type(value: Any, expected: Any) -> bool:
    """Return whether `value` matches the annotation `expected`.

    A type that has no literal, such as an array or an enum, accepts any value: the constructor may convert it.
    """
    origin, arguments = typing.get_origin(expected) or expected, typing.get_args(expected)
    if origin is typing.Annotated:
        return _has_type(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is bool:
        return isinstance(value, int) and value in (0, 1)
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    if origin is types.NoneType or value is None:  # FrozenLake documents None for `map_name: str`
        return value is None
    if origin in (list, tuple, Sequence):
        item_types = [argument for argument in arguments if argument is not ...] or [Any]
        return isinstance(value, list | tuple) and all(
            any(_has_type(item, item_type) for item_type in item_types) for item in value
        )
    return isinstance(value, origin) if origin in (str, dict, Mapping) else True


def _describe_type(expected: Any) -> str:
    """Describe the annotation `expected`, for an error message."""
    origin, arguments = typing.get_origin(expected) or expected, typing.get_args(expected)
    if origin is typing.Annotated:
        return _describe_type(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe_type, arguments))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin in (list, tuple, Sequence) and arguments:
        item_types = dict.fromkeys(_describe_type(argument) for argument in arguments if argument is not ...)
        return f"a list in which each item is {' or '.join(item_types)}"
    aliases: dict[Any, Any] = {tuple: list, Sequence: list, Mapping: dict}
    return "null" if origin is types.NoneType else _TYPE_NAMES.get(aliases.get(origin, origin), str(origin))
