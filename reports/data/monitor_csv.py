"""Parses one Stable-Baselines3 monitor file, as written or as resaved by a spreadsheet."""

import csv
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from curiobench.reports.data.records import ResultError
from curiobench.reports.data.run_log import STABLE_BASELINES, Episode, RunLog

MAX_EPISODE_LENGTH = 10**9
_COLUMNS = ("r", "l", "t")
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 10
_MIN_ROWS_WITH_TOTALS = 5  # with fewer, an episode can equal the sums by chance
_DATA_LINE = re.compile(r"-?\d[\d.e+-]*,\d+,\d")
# Excludes 1,234, in which the comma can be a thousands separator.
_DECIMAL_COMMA = re.compile(r"(?![+-]?[1-9]\d{0,2},\d{3}$)[+-]?\d+,\d+([eE][+-]?\d+)?")


class _Record(NamedTuple):
    line_number: int
    fields: list[str]  # r, l and t


class _Row(NamedTuple):
    line_number: int
    episode_return: float
    length: int
    seconds: float


class _LineError(Exception):
    """Its arguments are the line number and the cause."""


def read_monitor_file(path: Path) -> RunLog:
    # Only r, l and t are used, so the columns of `info_keywords` need not be UTF-8.
    lines = path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\0").split("\n")
    try:
        data_index, delimiter, column_names = _find_columns(lines)
        records = _read_records(lines, data_index, delimiter, column_names)
        has_decimal_comma = any(_DECIMAL_COMMA.fullmatch(text) for _, fields in records for text in fields)
        warnings = []
        if _is_last_record_truncated(records, len(lines), has_decimal_comma):
            warnings.append(f"skipped line {records.pop().line_number} of {path}, which is incomplete")
        rows = [_parse_record(record, has_decimal_comma) for record in records]
        _check_no_totals_row(rows)
        sessions = _split_sessions(rows)
    except _LineError as error:
        raise ResultError(f"{path}, line {error.args[0]}: {error.args[1]}") from None

    start_time, env_id = _parse_metadata(" ".join(lines[:data_index]))
    episodes, end_step, session_start_time = [], 0, start_time
    for session in sessions:
        for row in session:
            end_step += row.length
            episodes.append(
                Episode(end_step, session_start_time + row.seconds, row.episode_return, row.length)
            )
        session_start_time += session[-1].seconds
    return RunLog(path, STABLE_BASELINES, start_time, episodes, env_id, warnings=warnings)


def _parse_metadata(preamble: str) -> tuple[float, str | None]:
    """Return t_start and env_id. A spreadsheet splits and requotes their JSON, so it is not parsed as JSON."""
    start_time = re.search(r"t_start\W+(\d{1,12}(\.\d+)?)", preamble)
    env_id = re.search(r"env_id\W+(\w[\w/:.-]*)", preamble)
    return (
        float(start_time[1]) if start_time else 0.0,
        env_id[1] if env_id and env_id[1] not in ("None", "null") else None,
    )


def _find_columns(lines: Sequence[str]) -> tuple[int, str, list[str] | None]:
    """Return the index of the first data line, the delimiter and the column names, if there are any."""
    if _DATA_LINE.match(lines[0]):  # Monitor(override_existing=False) writes no header, even to a new file
        return 0, ",", None
    for (index, line), delimiter in itertools.product(enumerate(lines[:_MAX_PREAMBLE_LINES]), _DELIMITERS):
        column_names = [name.strip().strip('"').strip().lower() for name in line.split(delimiter)]
        if set(_COLUMNS) <= set(column_names):
            while not column_names[-1]:
                column_names.pop()
            return index + 1, delimiter, column_names
    raise _LineError(
        1, "expected a Stable-Baselines3 monitor file, which is UTF-8 CSV with the columns r,l,t"
    )


def _read_records(
    lines: Sequence[str], data_index: int, delimiter: str, column_names: Sequence[str] | None
) -> list[_Record]:
    for line_number, line in enumerate(lines[data_index:], data_index + 1):
        if line.startswith(("#{", '"#{')):
            raise _LineError(line_number, "a second header starts here: put each run in its own file")
    column_indices = [(column_names or _COLUMNS).index(name) for name in _COLUMNS]
    reader = csv.reader(lines[data_index:], delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line_number = [], data_index + 1
    try:
        for raw_fields in reader:
            fields = [text.strip() for text in raw_fields]
            if column_names and any(fields[len(column_names) :]):
                raise _LineError(line_number, f"expected {len(column_names)} fields, got {len(fields)}")
            if any(fields):
                records.append(
                    _Record(line_number, [fields[i] if i < len(fields) else "" for i in column_indices])
                )
            line_number = data_index + reader.line_num + 1
    except csv.Error as error:
        if line_number < len(lines):
            raise _LineError(line_number, f"invalid CSV ({error})") from None
        records.append(_Record(line_number, ["", "", ""]))  # truncated inside a quoted field
    return records


def _is_last_record_truncated(records: Sequence[_Record], line_count: int, has_decimal_comma: bool) -> bool:
    """Return whether the last record lacks t or, on a line without a newline, lacks enough of t to be in order."""
    if not records:
        return False
    seconds = [_parse_number(record.fields[2], has_decimal_comma) for record in records[-2:]]
    is_unterminated = records[-1].line_number == line_count
    return not records[-1].fields[2] or (is_unterminated and not seconds[-1] >= seconds[0])


def _parse_number(text: str, has_decimal_comma: bool) -> float:
    """Return NaN for invalid text, which includes any with the other decimal separator."""
    try:
        return float(text.replace(".", "?").replace(",", ".") if has_decimal_comma else text)
    except ValueError:
        return math.nan


def _parse_record(record: _Record, has_decimal_comma: bool) -> _Row:
    episode_return, length, seconds = (_parse_number(text, has_decimal_comma) for text in record.fields)
    is_length_ambiguous = re.search(r"[.,]\d{3}$", record.fields[1])  # 1.000 is 1 or 1000
    checks = (
        (math.isfinite(episode_return), "a finite return"),
        (0 < length < MAX_EPISODE_LENGTH and length.is_integer() and not is_length_ambiguous, "a step count"),
        (0 <= seconds < math.inf, "the seconds since t_start"),
    )
    for name, text, (is_valid, description) in zip(_COLUMNS, record.fields, checks, strict=True):
        if not is_valid:
            has_separator = re.search(r"\d[,\s']\d|\.\d{3}\b", text)
            hint = ": use one decimal separator and no thousands separator" if has_separator else ""
            raise _LineError(
                record.line_number, f"column {name} must be {description}, got {text[:40]!r}{hint}"
            )
    return _Row(record.line_number, episode_return, int(length), seconds)


def _check_no_totals_row(rows: Sequence[_Row]) -> None:
    """Reject a spreadsheet's row of sums, which would be parsed as an episode and double the run's steps."""
    if len(rows) < _MIN_ROWS_WITH_TOTALS:
        return
    _, *columns = zip(*rows, strict=True)
    if all(math.isclose(column[-1], sum(column[:-1]), rel_tol=1e-6) for column in columns):
        raise _LineError(rows[-1].line_number, "r, l and t are the sums of the rows above: delete this row")


def _split_sessions(rows: Sequence[_Row]) -> list[list[_Row]]:
    """Split `rows` where t restarts, as it does when Monitor(override_existing=False) appends to the file."""
    sessions: list[list[_Row]] = []
    for row in rows:
        if not sessions or row.seconds < sessions[-1][-1].seconds:
            sessions.append([])
        sessions[-1].append(row)
    # A stable sort by r leaves one ascending sequence of t for each return, and no t twice.
    is_sorted_by_return = len({row.seconds for row in rows}) == len(rows) and sessions == [
        list(group) for _, group in itertools.groupby(rows, lambda row: row.episode_return)
    ]
    for previous, session in itertools.pairwise(sessions):
        if is_sorted_by_return or not _is_restart(previous, session):
            raise _LineError(
                session[0].line_number,
                f"t decreases from {previous[-1].seconds} to {session[0].seconds}, but does not restart as in a"
                " resumed run: sort the rows by t, or restore the original file",
            )
    return sessions


def _is_restart(previous: Sequence[_Row], session: Sequence[_Row]) -> bool:
    """Return whether `session` has a new clock. Otherwise its rows are out of order, or one t is wrong."""
    first_seconds, last_seconds = previous[0].seconds, previous[-1].seconds
    # A single row is weak evidence of a restart, so it gets no allowance for a slower start-up.
    max_startup_seconds = 2 * first_seconds if len(session) > 1 else first_seconds
    starts_near_zero = session[0].seconds <= max(max_startup_seconds, last_seconds / 4)
    # Two clocks that count from 0 cover common times, with more than one row each.
    overlaps = session[-1].seconds >= first_seconds and session[:2][-1].seconds <= last_seconds
    return starts_near_zero and overlaps and len(previous) > 1
