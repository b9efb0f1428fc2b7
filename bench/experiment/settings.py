"""Builds, validates and documents dataclasses of settings."""

import ast
import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from curiobench.algos.declarations import Only
from curiobench.algos.settings import PER_SEED
from curiobench.bench.experiment.parsing import check_nesting, parse_count
from curiobench.bench.input_errors import InputError, match_name

Settings = TypeVar("Settings")

_CONDITION_DESCRIPTIONS = {
    "pixels": "frames",
    "continuous": "continuous actions",
    "hidden": "hidden layers",
    "layered": "hidden layers",
    "own_return": "the intrinsic reward or a second value head",
    "binary_features": "a grid",
}


def _resolve_field_types(config_class: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


get_field_types: Callable[[type], dict[str, Any]] = functools.cache(_resolve_field_types)


def extract_field_docs(source: str, class_name: str) -> dict[str, str]:
    """Return the docstring under each field of the class `class_name` in `source`, by field name."""
    bodies = [
        node.body
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name == class_name
    ]
    return {
        ast.unparse(field.target): str(doc.value.value)
        for body in bodies
        for field, doc in pairwise(body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(doc, ast.Expr)
        and isinstance(doc.value, ast.Constant)
    }


def convert_setting(name: str, value: object, annotation: Any) -> Any:
    """Convert `value`, from a flag or a file, to the type `annotation`. Errors mention the setting `name`."""
    check_nesting(name, value)
    try:
        result = msgspec.convert(_coerce_value(value, _get_type_info(annotation)), annotation, strict=False)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (msgspec.ValidationError, OverflowError) as error:
        raise InputError(f"{name} cannot be {value!r}: {str(error).replace('`', '').lower()}") from None
    if isinstance(result, float) and not math.isfinite(result):
        raise InputError(f"{name} cannot be {value!r}: expected a finite number")
    return result


def build_config(
    config_class: type[Settings], values: Mapping[str, object], setting_names: Mapping[str, str] = {}
) -> Settings:
    """Instantiate `config_class` from the matching `values`. `setting_names` maps fields to other keys of `values`."""
    names = {field: setting_names.get(field, field) for field in get_field_types(config_class)}
    types = get_field_types(config_class)
    arguments = {
        field: convert_setting(name, values[name], types[field])
        for field, name in names.items()
        if name in values
    }
    try:
        return config_class(**arguments)
    except (ValueError, TypeError) as error:  # from `__post_init__`, or a field without a default
        raise InputError(str(error)) from None


_get_type_info = functools.cache(inspect.type_info)


def _coerce_value(value: object, type_info: inspect.Type) -> object:
    """Parse the strings in `value` that msgspec would reject for `type_info`, such as `100k` or `64,64`."""
    if isinstance(type_info, inspect.UnionType):
        return value if value is None else _coerce_value(value, type_info.types[0])
    if isinstance(type_info, inspect.LiteralType) and isinstance(type_info.values[0], str):
        return match_name("value", value, map(str, type_info.values))
    if isinstance(type_info, inspect.VarTupleType | inspect.ListType):
        if isinstance(value, str):
            value = [] if value.lower() == "none" else value.strip("[]()").replace(",", " ").split()
        items = value if isinstance(value, list | tuple) else [value]
        return [_coerce_value(item, type_info.item_type) for item in items]
    if isinstance(value, str) and isinstance(type_info, inspect.IntType) and not value.startswith("-"):
        return parse_count(value)
    if isinstance(value, str) and isinstance(type_info, inspect.FloatType):
        try:
            return float(value)
        except ValueError:
            raise InputError(f"{value!r} is not a number") from None
    return value


def find_inapplicable_settings(config: object, *context: object) -> dict[str, str]:
    """Return the reason for each field of `config` whose `Only` condition is not met, by field name.

    A condition names an attribute of `config` or of an object in `context`.
    """
    reasons = {}
    for name, annotation in get_field_types(type(config)).items():
        for marker in getattr(annotation, "__metadata__", ()):
            for key, required in marker.conditions.items() if isinstance(marker, Only) else ():
                value = next(getattr(owner, key) for owner in (config, *context) if hasattr(owner, key))
                allowed_values = required if isinstance(required, tuple) else [required]
                if isinstance(required, bool) and bool(value) != required:
                    description = _CONDITION_DESCRIPTIONS.get(key, key)
                    reasons[name] = f"{'with' if value else 'without'} {description}"
                elif not isinstance(required, bool) and value not in allowed_values:
                    reasons[name] = f"with {key} {value}"
    return reasons


def find_per_seed_fields(config_class: type) -> set[str]:
    """Return the fields of `config_class` that may differ between the seeds of a stack."""
    return {
        name
        for name, annotation in get_field_types(config_class).items()
        if PER_SEED in getattr(annotation, "__metadata__", ())
    }
