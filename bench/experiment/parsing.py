"""Parses counts, seeds, shards and keyword arguments from flags and experiment files."""

import ast
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from curiobench.bench.input_errors import InputError

MAX_COUNT = 10**15
MAX_CELLS = 10_000
MAX_RUNS = 100_000
SEED_LIMIT = 2**32
MAX_NESTING_DEPTH = 32


def make_nesting_error(name: str) -> InputError:
    return InputError(f"{name} has lists or tables nested more than {MAX_NESTING_DEPTH} levels deep")


def check_nesting(name: str, value: object) -> None:
    """Raise InputError if `value` is nested too deeply. Call it before a recursive function such as `repr`."""
    level: Iterable[object] = [value]
    for _ in range(MAX_NESTING_DEPTH + 1):
        # Deduplicate by id, since a value from Python may contain itself many times.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}
        if not containers:
            return
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise make_nesting_error(name)


def parse_count(value: object) -> int:
    """Parse a non-negative integer written as 100000, 100_000, 100k, 1e5 or 2.5M."""
    # A decimal point requires an exponent or a suffix, since 100.000 means 100000 in many locales.
    match = re.fullmatch(
        r"(\d[\d_]{0,20}(?:\.\d{0,9}(?=[ a-z]))?(?:e\+?\d{1,2})?) ?([kmgb]?)", str(value).strip().lower()
    )
    if match:
        number = Decimal(match[1].replace("_", "")) * {"": 1, "k": 10**3, "m": 10**6}.get(match[2], 10**9)
        if number > MAX_COUNT:
            raise InputError(f"{value!r} is above the limit of {MAX_COUNT:.0e}")
        if number == int(number):
            return int(number)
    raise InputError(f"{value!r} is not a count: write a whole number such as 100000, 100k or 2.5M")


def parse_seeds(value: object, first_seed: int = 0) -> list[int]:
    """Return the sorted seeds for a count (10), a range (100-109), a list, or a mix (3,7,20-29).

    A count yields consecutive seeds that start at `first_seed`.
    """
    if isinstance(value, list | tuple | range):
        is_sequence, text = True, ",".join(map(str, value[: MAX_RUNS + 1]))
    else:
        is_sequence, text = False, str(value)
    if not is_sequence and not re.search("[,-]", text):
        ranges = [range(first_seed, first_seed + parse_count(text))]
    else:
        number = r"\s*(0|[1-9]\d{0,11})\s*"  # no leading zeros, or 1,000 would be seeds 1 and 0
        parts = [re.fullmatch(f"{number}(?:-{number})?", part) for part in text.rstrip(", ").split(",")]
        ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(ranges):
        raise InputError(
            f"{value!r} does not give seeds: write a number of them (10), a range (100-109) or a list (3,7)"
        )
    if sum(map(len, ranges)) > MAX_RUNS:
        raise InputError(f"the number of seeds exceeds the limit of {MAX_RUNS:,}")
    seeds = sorted({seed for part in ranges for seed in part})
    if seeds[-1] >= SEED_LIMIT:
        raise InputError(f"seed {seeds[-1]} is not below 2^32")
    return seeds


def parse_kwargs(value: object) -> dict[str, Any]:
    """Parse keyword arguments from a dict, from JSON, or from text such as `is_slippery=false,map_name=8x8`."""
    check_nesting("env_kwargs", value)
    try:
        if isinstance(value, str) and not value.lstrip().startswith("{"):
            # A comma within quotes does not end a value, nor does one that no name follows.
            pairs = re.findall(r"""((?:"[^"]*"|'[^']*'|[^,]|,(?!\s*(?:\w+\s*=|$)))+)""", value.strip())
            matches = [re.fullmatch(r"\s*(\w+)\s*=(.*)", pair, re.DOTALL) for pair in pairs]
            value = None
            if all(matches):
                value = {match[1]: _parse_literal(match[2].strip()) for match in matches if match}
        value = _parse_literal(value) if isinstance(value, str) else value
        check_nesting("env_kwargs", value)
        table = ast.literal_eval(repr(value))  # as it is stored
    except InputError:
        raise
    except RecursionError:
        raise make_nesting_error("env_kwargs") from None
    except (SyntaxError, TypeError, ValueError) as error:
        cause = str(error).partition(": <")[0]
        raise InputError(
            f"env_kwargs takes finite numbers, text, true, false, lists and tables: {cause}"
        ) from None
    if not isinstance(table, dict) or not all(isinstance(name, str) for name in table):
        raise InputError("env_kwargs must give each value a name, as in is_slippery=false,map_name=8x8")
    return dict(sorted(table.items()))


def _parse_literal(text: str) -> object:
    """Parse `text` as a JSON or Python literal, or return it unchanged if it is a bare word."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for parse_text in (json.loads, ast.literal_eval):
        try:
            return parse_text(text)
        except (RecursionError, MemoryError):  # the latter is the Python parser's stack overflow
            raise make_nesting_error("env_kwargs") from None
        except (ValueError, TypeError, SyntaxError):
            continue
    if not text or text[0] in "[({" or "=" in text:
        raise ValueError(f"{text[:100]!r} is none of these")
    return text


def parse_shard(text: str) -> tuple[int, int]:
    """Parse text such as `2/8` into the 1-based shard index and the shard count."""
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"{text!r} is not a shard: write 2/8 for the second of eight, counting from 1")
    return int(match[1]), int(match[2])


def parse_seeds_setting(value: object, first_seed: int = 0) -> list[int]:
    """Call `parse_seeds`, and prefix any error with the setting's name."""
    try:
        return parse_seeds(value, first_seed)
    except InputError as error:
        raise InputError(f"seeds: {error}") from None
