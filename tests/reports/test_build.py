import csv
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from curiobench.reports.build import build_report
from curiobench.reports.data.records import ResultError, Run
from curiobench.reports.render import text

SPECIAL_NAMES = ["=1+1", "_hidden $\\frac{$", "<img src=x> | *a* [b](c) `d` &lt;", "../../up 100% #1"]


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.texts, self.links = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def test_full_report(builder, tmp_path):
    for env in ("Pong-v5", "MountainCar-v0"):
        atari_fields = {"family": "atari", "seed_count": 5}
        builder.add_realistic_cell("Plain", env, **atari_fields)
        for beta in (0.1, 0.5):
            bonus_fields = {
                "reward": "hybrid",
                "bonus": "icm",
                "notes": ["A caveat."],
                "swept": {"beta": beta},
            }
            builder.add_realistic_cell("Curious", env, **atari_fields, **bonus_fields)
    builder.write_speed_record({"repeats": [10, 11]}, {"repeats": [20, 22], "seeds": 8})
    benchmarks_path = tmp_path / "benchmarks.json"
    benchmarks_path.write_text(
        json.dumps({"benchmarks": [{"name": "step", "stats": {"median": 0.25, "iqr": 0, "rounds": 3}}]})
    )
    output_directory = tmp_path / "report"
    report = build_report([builder.path], output_directory, benchmarks=benchmarks_path)

    figure_names = "learning-curves wall-clock share-solved rewards across-tasks human-normalised exploration"
    figure_names += (
        " coverage-map sweeps losses curiosity speed-against-efficiency scaling across-tasks-profile"
    )
    figure_names += " effects effects-final-return effects-steps-to-threshold effects-steps-to-first-success"
    assert set(read_files(output_directory / "figures")) == {
        f"{name}.{suffix}" for name in figure_names.split() for suffix in ("png", "pdf")
    }
    page = PageParser(report.index.read_text())
    assert all(link.startswith(("data:", "#")) for link in page.links)
    for expected in (*report.findings, "DQN Zoo", "Curious: A caveat.", "curiobench run test", "abc123"):
        assert expected in "".join(page.texts)
    assert all(
        (output_directory / link).is_file()
        for link in re.findall(r"\]\((.*?)\)", (output_directory / "report.md").read_text())
    )
    for figure in (output_directory / "figures").glob("*.pdf"):
        assert b"/Type3" not in figure.read_bytes() and b"/FontFile2" in figure.read_bytes()
    assert "step,250,0,3" in (output_directory / "tables/benchmarks.csv").read_text()
    runs = pd.read_csv(output_directory / "runs.csv")
    fixed_columns = "cell arm algo env reward bonus backend seed status steps final_return steps_to_threshold"
    assert {*fixed_columns.split(), "steps_to_first_success", "beta"} <= set(runs)
    assert len(runs) == 30
    assert pd.read_csv(output_directory / "summary.csv")["steps_per_second"].tolist() == [100_000] * 6


def test_intrinsic_atari_run_reports_final_episode_length(builder, tmp_path):
    cell = builder.add_cell("Curious", "Pong-v5", [0, 1], family="atari", reward="intrinsic", bonus="icm")
    runs = [Run(seed=seed, status="finished", steps=1000, final_return=-21.0) for seed in (0, 1)]
    points = [(0, 900, 5, 50), (0, 950, 8, 100), (0, 975, 8, None), (0, 1000, 9, 500), (1, 900, 7, 50)]
    column_names = ("seed", "steps", "episodes", "episode_length")
    builder.write_stack(cell, runs, [dict(zip(column_names, point, strict=True)) for point in points])
    build_report([builder.path], tmp_path / "report")
    lengths = pd.read_csv(tmp_path / "report/runs.csv").final_length
    np.testing.assert_equal(lengths.to_numpy(), [(3 * 100 + 500) / 4, np.nan])
    assert (tmp_path / "report/figures/episode-length.png").is_file()


def test_rebuild_is_deterministic_and_deletes_only_stale_files(builder, tmp_path):
    builder.add_finished_cell("A", np.arange(6) * 30)
    builder.add_finished_cell("B", np.arange(6))
    first_directory, second_directory = tmp_path / "one", tmp_path / "two"
    build_report([builder.path], first_directory)
    build_report([builder.path], second_directory)
    assert read_files(first_directory) == read_files(second_directory)

    (first_directory / "figures/mine.png").write_text("mine")
    (tmp_path / "outside").write_text("mine")
    with (first_directory / ".files").open("a") as inventory:
        inventory.write("../outside\n")
    report = build_report([builder.path], first_directory, arms=["B"])
    assert report.table["arm"].tolist() == ["B"]
    assert (second_directory / "figures/share-solved.png").exists() and not (
        first_directory / "figures/share-solved.png"
    ).exists()
    assert (first_directory / "figures/mine.png").exists() and (tmp_path / "outside").exists()


def test_names_are_escaped(builder, tmp_path):
    for name in SPECIAL_NAMES:
        builder.add_finished_cell(name, [50], env=SPECIAL_NAMES[2])
    output_directory = tmp_path / "report"
    build_report([builder.path], output_directory)
    markdown = MarkdownIt("commonmark").enable("table").render((output_directory / "report.md").read_text())
    for page in (PageParser((output_directory / "index.html").read_text()), PageParser(markdown)):
        assert set(SPECIAL_NAMES) <= set(page.texts)
        assert "x" not in page.links and "c" not in page.links
    for name in ("runs.csv", "summary.csv", "tables/results.csv"):
        arms = [row["arm"] for row in csv.DictReader(io.StringIO((output_directory / name).read_text()))]
        assert arms == ["'=1+1", *SPECIAL_NAMES[1:]]
    latex = (output_directory / "tables/results.tex").read_text()
    assert r"\_hidden \$\textbackslash{}frac\{\$" in latex and r"100\% \#1" in latex
    assert "'=1+1" in (output_directory / "tables/verdict.csv").read_text()
    assert {path.name for path in tmp_path.iterdir()} == {"results", "report"}


def test_csv_escapes_formulas_but_not_negative_numbers():
    cells = ["-110 [-120, -105]", "-2+3", " @x"]
    table = pd.read_csv(io.StringIO(text.format_csv(pd.DataFrame({"=a": cells}))))
    assert table["'=a"].tolist() == [cells[0], "'-2+3", "' @x"]


def test_missing_results_are_labelled(builder, tmp_path):
    for arm, status in (("Short", "finished"), ("Crashed", "failed")):
        error = "Traceback\nValueError: boom" if status == "failed" else None
        builder.write_stack(
            builder.add_cell(arm, seeds=[0]), [Run(seed=0, status=status, steps=9, error=error)], []
        )
    builder.add_cell("Waiting", seeds=[0, 1, 2, 7])
    report = build_report([builder.path], tmp_path / "report")
    assert report.table["final return"].tolist() == ["no episode ended", "failed", "unfinished"]
    assert report.findings[-1] == "Of 6 runs, 1 failed (left out) and 4 did not finish (left out)."
    page = (tmp_path / "report/report.md").read_text()
    assert "| 0 | failed | ValueError: boom |" in page and "| 0-2,7 | not started |" in page
    assert not (tmp_path / "report/figures").exists()


def test_report_with_only_speed_records(builder, tmp_path):
    builder.write_speed_record({"repeats": [1.0]})
    builder.write_speed_record({"repeats": [1e3, 2e3, 9e3]}, created=2.0)
    report = build_report([builder.path], tmp_path / "report")
    assert report.findings == ["On Task-v0 (Test CPU, 2 cores), training ran at 2k steps per second."]
    assert re.findall("^## (.*)", (tmp_path / "report/report.md").read_text(), re.M) == [
        "Findings",
        "Speed",
        "Protocol",
    ]


def test_invalid_input_writes_nothing(builder, tmp_path):
    builder.add_finished_cell("A", [1])
    for options, message in (
        ({"envs": ["Tusk"]}, "Task-v0"),
        ({"benchmarks": tmp_path / "no"}, "cannot read"),
        ({"figure_width": "wide"}, "give column, page, or 2.5 to 12 inches"),
        ({"figure_width": "nan"}, "cannot be 'nan'"),
        ({"figure_width": 1}, "cannot be 1"),
    ):
        with pytest.raises(ResultError, match=message):
            build_report([builder.path], tmp_path / "report", **options)
    assert not (tmp_path / "report").exists()
