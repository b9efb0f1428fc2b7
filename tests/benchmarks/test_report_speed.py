import runpy
from pathlib import Path

import pytest

from curiobench.reports.build import build_report
from curiobench.reports.data.results import load

ResultsBuilder = runpy.run_path(str(Path(__file__).parents[1] / "reports" / "conftest.py"))["ResultsBuilder"]


@pytest.fixture(scope="module")
def quickstart_directory(tmp_path_factory):
    builder = ResultsBuilder(tmp_path_factory.mktemp("quickstart"))
    builder.add_quickstart_cells()
    return builder.path


def test_load(benchmark, quickstart_directory):
    assert len(benchmark(lambda: load(quickstart_directory).summary)) == 10


def test_build(benchmark, quickstart_directory, tmp_path):
    assert len(benchmark.pedantic(build_report, ([quickstart_directory], tmp_path), rounds=3).table) == 10


@pytest.mark.slow
def test_build_from_ten_thousand_runs(benchmark, tmp_path):
    builder = ResultsBuilder(tmp_path / "results")
    for game in range(50):
        for reward in ("extrinsic", "intrinsic", "hybrid", "shuffled"):
            reward_fields = (
                {"reward": "hybrid", "bonus": reward} if reward == "shuffled" else {"reward": reward}
            )
            reward_fields.setdefault("bonus", None if reward == "extrinsic" else "icm")
            builder.add_realistic_cell(
                reward, f"Game{game}-v5", 50, 10, family="atari", curve="train_return", **reward_fields
            )
    assert len(benchmark.pedantic(build_report, ([builder.path], tmp_path / "report"), rounds=1).table) == 200
