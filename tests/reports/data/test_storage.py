import csv
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from curiobench.reports.data import records, storage
from curiobench.reports.data.records import Cell, Entry, Manifest, ResultError, Run, Scores, StackRecord

numbers = st.floats(allow_nan=False, allow_infinity=False)
counts = st.integers(0, 10**15)
values = numbers | counts | st.booleans() | st.text() | st.lists(counts)
cells = st.builds(
    Cell,
    steps=counts,
    settings=st.dictionaries(st.text(), values),
    protocol=st.dictionaries(st.text(), values),
    scores=st.builds(Scores, threshold=st.none() | numbers),
)
runs = st.builds(
    Run, seed=counts, steps=counts, error=st.none() | st.text(), final_return=st.none() | numbers
)
rows = st.fixed_dictionaries(
    {"seed": counts, "steps": counts, "seconds": numbers}, optional={"loss": st.none() | numbers}
)


def make_cell(cell_id="cell"):
    fields = dict.fromkeys(("algo", "env", "family", "backend", "reward", "bonus", "source"), "")
    return Cell(id=cell_id, steps=9, settings={}, protocol={}, curve="eval_return", scores=Scores(), **fields)


@settings(max_examples=40)
@given(st.builds(StackRecord, cell=cells, runs=st.lists(runs), updated=numbers), st.lists(rows))
def test_stack_round_trips(record, curves):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "stack.json")
        storage.write_stack(path, record, curves)
        assert storage.read_record(path, StackRecord) == record
        with path.with_suffix(".csv").open() as file:
            actual_rows = [
                {key: float(text) for key, text in row.items() if text} for row in csv.DictReader(file)
            ]
    assert actual_rows == [{key: value for key, value in row.items() if value is not None} for row in curves]


@settings(max_examples=40)
@given(
    st.builds(
        Manifest, created=numbers, entries=st.lists(st.builds(Entry, cell=cells, seeds=st.lists(counts)))
    )
)
def test_manifest_round_trips(manifest):
    with tempfile.TemporaryDirectory() as directory:
        storage.write_record(Path(directory, "manifest.json"), manifest)
        assert storage.read_record(Path(directory, "manifest.json"), Manifest) == manifest


@pytest.mark.parametrize("data", [b"", b'{"format": 1', b'{"format": 1}', b"[]", b"\xff\xfe"])
def test_corrupt_record_error_names_the_file(tmp_path, data):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(ResultError, match=r"bad\.json is damaged"):
        storage.read_record(tmp_path / "bad.json", Manifest)


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "new.json").write_text(f'{{"format": {records.FORMAT + 1}}}')
    with pytest.raises(ResultError, match=rf"new\.json has format {records.FORMAT + 1}"):
        storage.read_record(tmp_path / "new.json", Manifest)


def test_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), storage.open_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_cell_id_cannot_escape_the_results_directory(tmp_path):
    assert (
        storage.get_cell_directory(tmp_path, make_cell("../../elsewhere")) == tmp_path / "cells" / "elsewhere"
    )
