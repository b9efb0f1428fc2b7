"""`InputError`, and the lookup of names that users type, with suggestions for unknown ones."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or input, found before any training. The message is one line."""


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def match_name(kind: str, name: object, known_names: Iterable[str]) -> str:
    """Return the entry of `known_names` that equals `name`, ignoring case, spaces, dashes and underscores."""
    canonical_names = {normalize_name(option): option for option in known_names}
    if (match := canonical_names.get(normalize_name(str(name)))) is None:
        raise make_unknown_name_error(kind, name, canonical_names.values())
    return match


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Return an error for the unknown `name`, which suggests the closest of `known_names`."""
    canonical_names = {normalize_name(option): option for option in known_names}
    close_matches = difflib.get_close_matches(
        normalize_name(str(name))[:100], canonical_names, n=1, cutoff=0.5
    )
    if close_matches:
        return InputError(f"unknown {kind} {name!r}: did you mean {canonical_names[close_matches[0]]!r}?")
    choices = (
        f"choose from {', '.join(canonical_names.values())}"
        if len(canonical_names) <= 12
        else "see --help and `curiobench list`"
    )
    return InputError(f"unknown {kind} {name!r}: {choices}")
