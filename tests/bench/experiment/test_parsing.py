import contextlib

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from curiobench.bench.experiment.parsing import (
    MAX_COUNT,
    MAX_RUNS,
    SEED_LIMIT,
    parse_count,
    parse_kwargs,
    parse_seeds,
    parse_shard,
)
from curiobench.bench.input_errors import InputError
from curiobench.reports.data.labels import format_seeds

NUMBER_LIKE_TEXT = st.text("0123456789_.,-+ekKmM ", max_size=12) | st.text(max_size=8)


@given(st.integers(0, MAX_COUNT))
def test_count_formats_parse_exactly(number):
    thousands, millions = f"{number // 10**3}.{number % 10**3:03}", f"{number // 10**6}.{number % 10**6:06}"
    for text in (number, f" {number} ", f"{number:_}", f"{thousands}k", f"{thousands}e3", f"{millions}M"):
        assert parse_count(text) == number


@pytest.mark.parametrize("text", ["", "k", "-5", "1.5", "0.0001k", "100,000", "100.000", "1e99", "nan", True])
def test_invalid_count_is_rejected(text):
    with pytest.raises(InputError, match=repr(text)):
        parse_count(text)


@given(NUMBER_LIKE_TEXT)
@example("1.e5")
@example("9e14-")
def test_arbitrary_text_is_within_limits_or_rejected(text):
    with contextlib.suppress(InputError):
        assert 0 <= parse_count(text) <= MAX_COUNT
    with contextlib.suppress(InputError):
        seeds = parse_seeds(text)
        assert seeds == sorted(set(seeds)) and 0 < len(seeds) <= MAX_RUNS


@pytest.mark.parametrize(
    ("value", "seeds"),
    [(3, [0, 1, 2]), ("100-102", [100, 101, 102]), ("7, 3,3", [3, 7]), ("5,", [5]), (["0-1", 9], [0, 1, 9])],
)
def test_seed_formats(value, seeds):
    assert parse_seeds(value) == seeds


@given(st.sets(st.integers(0, 40) | st.integers(0, SEED_LIMIT - 1), min_size=1).map(sorted))
def test_seeds_round_trip(seeds):
    assert parse_seeds(format_seeds(seeds) + ",") == parse_seeds(seeds) == seeds


@pytest.mark.parametrize(
    "value", [0, -1, "9-3", "1,,2", "1,000", [], [1.5], [SEED_LIMIT], "1M", "0-999999999999", range(10**15)]
)
def test_invalid_seeds_are_rejected(value):
    with pytest.raises(InputError):
        parse_seeds(value)


@pytest.mark.parametrize("text", ["0/8", "9/8", "2", "1/0"])
def test_invalid_shard_is_rejected(text):
    with pytest.raises(InputError, match="counting from 1"):
        parse_shard(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", {}),
        ("is_slippery=false,map_name=8x8", {"is_slippery": False, "map_name": "8x8"}),
        (" a = True , b=None, c=-1e2,", {"a": True, "b": None, "c": -100}),
        (
            "desc=['SF', 'FG'],size=(2,3),note='a,b=c'",
            {"desc": ["SF", "FG"], "size": (2, 3), "note": "a,b=c"},
        ),
        ('{"a": {"b": null}}', {"a": {"b": None}}),
    ],
)
def test_kwargs_formats(text, expected):
    assert parse_kwargs(text) == expected


@pytest.mark.parametrize("value", ["slippery", "a=", "a=1 b=2", "a=[1,", "a=NaN", "{a", [1], {"a": object()}])
def test_invalid_kwargs_are_rejected(value):
    with pytest.raises(InputError, match="env_kwargs"):
        parse_kwargs(value)


VALUES = st.recursive(st.booleans() | st.integers() | st.text("ab,= '"), st.lists, max_leaves=4)


@given(st.dictionaries(st.sampled_from(["a", "b_2", "c"]), VALUES))
def test_kwargs_round_trip(table):
    assert parse_kwargs(",".join(f"{name}={value!r}" for name, value in table.items())) == table
