import csv
import io
import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from curiobench.reports.data.monitor_csv import read_monitor_file
from curiobench.reports.data.records import ResultError

SAMPLE = Path(__file__).parents[2] / "fixtures/foreign-logs/sb3/monitor/monitor.csv"
METADATA = '#{"t_start": 100.0, "env_id": "ALE/Pong-v5"}\n'
HEADER = METADATA + "r,l,t\r\n"


@pytest.fixture(scope="module")
def parse_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "monitor.csv"

    def parse(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_monitor_file(path)

    return parse


def format_times(times):
    return HEADER + "".join(f"7,10,{seconds}\n" for seconds in times)


episode_rows = st.lists(
    st.tuples(st.floats(-1e9, 1e9), st.integers(1, 10**5), st.integers(1, 1000)), min_size=1, max_size=6
)


@given(
    rows=episode_rows,
    delimiter=st.sampled_from(",;\t"),
    decimal_separator=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n", "\r\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    column_order=st.permutations(range(4)),
    byte_order_mark=st.sampled_from(["", "\ufeff"]),
    padding=st.integers(0, 2),
)
def test_every_spreadsheet_dialect_round_trips(
    parse_text, rows, delimiter, decimal_separator, newline, quoting, column_order, byte_order_mark, padding
):
    returns, lengths, durations = zip(*rows, strict=True)
    times = [total + 0.5 for total in itertools.accumulate(durations)]
    table = [["r", "l", "t", "info"]] + [
        [*(str(number).replace(".", decimal_separator) for number in numbers), 'a,"b";\nc']
        for numbers in zip(returns, lengths, times, strict=True)
    ]
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, lineterminator=newline, quoting=csv.QUOTE_MINIMAL)
    writer.writerow(METADATA.strip().split(","))
    writer = csv.writer(output, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*(row[index] for index in column_order), *[""] * padding] for row in table)
    writer.writerows([[""] * 4] * padding)

    log = parse_text(byte_order_mark + output.getvalue())
    expected = zip(itertools.accumulate(lengths), [100 + t for t in times], returns, lengths, strict=True)
    assert (log.start_time, log.env_id, log.episodes, log.warnings) == (100, "ALE/Pong-v5", [*expected], [])


def test_truncation_at_any_byte_keeps_the_complete_rows(parse_text):
    data = SAMPLE.read_bytes()
    expected = [(episode.end_step, episode.episode_return) for episode in parse_text(data).episodes]
    for size in range(data.index(b"r,l,t") + 7, len(data)):
        actual = [(episode.end_step, episode.episode_return) for episode in parse_text(data[:size]).episodes]
        assert actual == expected[: len(actual)] and len(actual) >= data[:size].count(b"\n") - 2


@pytest.mark.parametrize("last_line", ["3", "3,1", "3,10,", "3,10,2", "3,10,\n", '3,10,"2', "3,1\0\0\0"])
def test_incomplete_last_line_is_skipped_with_a_warning(parse_text, last_line):
    log = parse_text(format_times([10, 20]) + last_line)
    assert [episode.end_time for episode in log.episodes] == [110, 120]
    assert "skipped line 5" in log.warnings[0]


def test_complete_last_line_needs_no_newline(parse_text):
    assert len(parse_text(format_times([10, 20]).rstrip()).episodes) == 2


@given(offset=st.integers(0, 500), inserted=st.binary(max_size=8))
def test_corrupt_file_gives_ordered_episodes_or_a_one_line_error(parse_text, offset, inserted):
    data = SAMPLE.read_bytes()
    try:
        episodes = parse_text(data[:offset] + inserted + data[offset + 3 :]).episodes
    except ResultError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert all(
            a.end_step < b.end_step and a.end_time <= b.end_time for a, b in itertools.pairwise(episodes)
        )


def test_file_created_in_append_mode_has_no_header(parse_text):
    log = parse_text("-5.5,10,0.25,True\n6.0,20,0.5,False\n")
    assert (log.env_id, log.episodes) == (None, [(10, 0.25, -5.5, 10), (30, 0.5, 6, 20)])


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([1, 2, 3, 1, 2], [1, 2, 3, 4, 5]),
        ([1, 2, 1, 2, 3, 4, 1], [1, 2, 3, 4, 5, 6, 7]),
        ([10, 11, 12, 9, 10, 11], [10, 11, 12, 21, 22, 23]),  # start-up takes longer than training
        ([1, 50, 100, 20, 70], [1, 50, 100, 120, 170]),  # loading the checkpoint takes 19 seconds
    ],
)
def test_time_continues_after_a_resume(parse_text, times, expected):
    assert [episode.end_time - 100 for episode in parse_text(format_times(times)).episodes] == expected


@pytest.mark.parametrize(
    "times",
    [
        pytest.param([5, 4, 3, 2, 1], id="reversed"),
        pytest.param([1, 3, 2, 4, 5], id="adjacent-rows-swapped"),
        pytest.param([1, 8, 3, 4, 5, 6, 7, 2, 9], id="distant-rows-swapped"),
        pytest.param([10, 11, 13, 12], id="last-rows-swapped"),
        pytest.param([4, 5, 6, 1, 2, 3], id="rotated"),
        pytest.param([1, 2, 3, 4, 0.5, 6, 7], id="outlier"),
        pytest.param([1, 2, 3, 4, 5, 6, 4, 5, 6, 7], id="rows-repeated"),
    ],
)
def test_rows_out_of_order_are_rejected(parse_text, times):
    with pytest.raises(ResultError, match=r"t decreases from .* sort the rows by t"):
        parse_text(format_times(times))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected a Stable-Baselines3 monitor file"),
        (HEADER.encode("utf-16"), "UTF-8"),
        (HEADER.replace(",l,", ",length,"), "with the columns r,l,t"),
        (HEADER + "1,1,1\nnan,2,2", "line 4: column r must be a finite return, got 'nan'"),
        (HEADER + "1,1\n2,2,2\n", "line 3: column t"),
        (HEADER + "1,1,-1\n", "line 3: column t"),
        (format_times([1, 2, 3, 4]) + "28,40,10\n", "line 7: r, l and t are the sums"),
        (HEADER + "1,1.5,1\n", "line 3: column l"),
        (HEADER + "1,5,1,0,5\n", "line 3: expected 3 fields, got 5"),
        (HEADER + '1,1,"1\n2,2,2\n', "line 3: invalid CSV"),
        (HEADER + "1,1,1\n" + HEADER + "1,1,1\n", "line 4: a second header"),
        (HEADER + "0,9,1\n0,9,3\n0,9,9\n1,9,2\n1,9,8\n", "line 6: t decreases"),  # sorted by r
        (HEADER + '"1,234",10,1.5\n', "column r .* no thousands separator"),
        (METADATA + "r;l;t\n1.234;10;1,5\n", "column r .* no thousands separator"),
        (METADATA + "r;l;t\n1;1.000;2\n", "column l .* no thousands separator"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause(parse_text, text, message):
    with pytest.raises(ResultError, match=message):
        parse_text(text)
