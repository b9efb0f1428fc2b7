"""A results directory is data: its names are only looked up, and no write or deletion follows a link out of it."""

import json
import shutil
from pathlib import Path

import pytest

import curiobench
from curiobench.bench.input_errors import InputError

pytestmark = pytest.mark.usefixtures("inline")

TRAIN = "train random cartpole --steps 16 --seeds 1 --eval-episodes 1 --no-report"


@pytest.fixture
def write_marker_module(tmp_path):
    """Write a module that creates the file `executed` when it runs. The test fails if that file appears."""

    def write_module(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"open({str(tmp_path / 'executed')!r}, 'w').close()\nimport gymnasium\n")

    yield write_module
    assert not (tmp_path / "executed").exists()


def edit_cell(**fields):
    (path,) = Path("out/experiments").iterdir()
    manifest = json.loads(path.read_text())
    cell = manifest["entries"][0]["cell"]
    for name, value in fields.items():
        cell[name] = cell[name] | value if isinstance(value, dict) else value
    path.write_text(json.dumps(manifest))


def assert_refused(result, message):
    assert result.status == 2 and message in result.err and len(result.err.splitlines()) == 1, result


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"algo": "marker.py/"}, None, "unknown algorithm"),
        ({"algo": "marker.py/."}, ".", "unknown algorithm"),
        ({"algo": "marker.py"}, None, "--code"),
        ({"algo": "out/marker.py"}, ".", "has no file named"),
        ({"settings": {"encoder": "marker.py"}}, None, "--code"),
        ({"settings": {"encoder": "../marker.py"}}, "mine", "has no file named"),
        ({"env": "marker:Task-v0", "backend": "gymnasium"}, None, "--code"),
        ({"env": "marker:Task-v0", "backend": "gymnasium"}, "mine", "names the module"),
        ({"env": "out.marker:Task-v0", "backend": "gymnasium"}, ".", "names the module"),
        ({"env": "this:Task-v0", "backend": "gymnasium"}, ".", "names the module"),
        ({"id": ".."}, None, "not a plain file name"),
        ({"id": "../../mine"}, None, "holds no finished runs"),
        ({"env": "Ant-v4", "protocol": {"env_kwargs": "xml_file=marker"}}, None, "may name a file"),
        ({"env": "Ant-v4", "protocol": {"env_kwargs": "xml_file=out/marker.py"}}, ".", "may name a file"),
        ({"env": "Ant-v4", "protocol": {"env_kwargs": "xml_file=marker.py"}}, "mine", "may name a file"),
        ({"protocol": {"env_kwargs": "{'desc': ['../marker.py']}"}}, None, "may name a file"),
    ],
)
def test_stored_names_are_not_resolved_as_paths(cli, write_marker_module, fields, code, message):
    cli(f"{TRAIN} --out out")
    for path in ("marker.py", "out/marker.py", "mine/other.py"):
        write_marker_module(path)
    edit_cell(**fields)
    for command in ("eval", "play"):
        assert_refused(cli(f"{command} out" + (f" --code {code}" if code else "")), message)
    with pytest.raises((InputError, curiobench.ResultError), match=message):
        curiobench.load_policy("out", code=code)


def test_stored_bonus_is_never_loaded(cli, write_marker_module):
    command = "train a2c cartpole --steps 16 --seeds 1 --eval-episodes 1 --no-report"
    cli(f"{command} --out out")
    write_marker_module("marker.py")
    edit_cell(bonus="marker.py", reward="hybrid")
    assert cli("eval out --code .").status == 0
    assert cli(f"{command} --init-from out --out next").status == 0


def test_variant_arguments_and_installed_environments_still_load(cli):
    cli(
        TRAIN.replace("cartpole", "FrozenLake-v1 --backend gymnasium --env-kwargs map_name=8x8")
        + " --out lake"
    )
    assert cli("eval lake").status == 0
    cli(
        TRAIN.replace("cartpole", "gymnasium.envs.classic_control:CartPole-v1")
        + " --backend gymnasium --out pole"
    )
    assert cli("eval pole --code .").status == 0


def test_results_directory_is_not_searched_when_it_is_the_working_directory(
    cli, write_marker_module, monkeypatch
):
    Path("mine").mkdir()
    Path("mine/pole.py").write_text("import gymnasium\nimport optree\n")
    monkeypatch.chdir("mine")
    cli(TRAIN.replace("cartpole", "pole:CartPole-v1") + " --backend gymnasium --out ../out")
    monkeypatch.chdir("../out")
    write_marker_module("optree.py")
    assert cli("eval . --code ../mine").status == 0


def test_stored_code_directory_cannot_shadow_an_import(write_marker_module):
    write_marker_module("out/code/cloudpickle.py")
    with pytest.raises(InputError, match=r"did not write .*cloudpickle\.py"):
        curiobench.train("a2c", "CartPole-v1", encoder=lambda shape: None, out="out", steps=16, report=False)


def test_shared_with_must_hold_cell_ids(cli):
    cli(f"{TRAIN} --out out")
    (path,) = Path("out").glob("cells/*/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shared_with": {"../..": [0]}}))
    path.with_suffix(".checkpoint.npz").touch()  # `shared_with` decides whether this may be deleted
    result = cli(f"{TRAIN} --out out")
    assert result.status == 2 and "'..' is not a plain file name" in result.err


@pytest.mark.parametrize(
    ("link", "command"),
    [
        ("report", "report out"),
        ("report/figures", "report out"),
        ("report/tables", "report out"),
        ("films", "play out"),
        ("speed", "speed --algo a2c --work simulator --out out"),
        ("experiments", f"{TRAIN} --label other --out out"),
        ("cells", f"{TRAIN} --seeds 2 --out out"),
        ("cells/*", f"{TRAIN} --out out"),
        ("tensorboard", f"{TRAIN} --seeds 2 --out out"),
        ("cells", "import run.monitor.csv --label other --env cartpole --out out"),
        ("experiments", "import run.monitor.csv --label other --env cartpole --out out"),
    ],
)
def test_directory_link_that_leaves_the_results_is_refused(cli, link, command):
    cli(f"{TRAIN} --out out")
    Path("run.monitor.csv").write_text('#{"t_start": 1, "env_id": "CartPole-v1"}\nr,l,t\n10,10,1\n10,10,2\n')
    Path("out/report").mkdir()
    Path("out/report/.files").write_text("figures/mine.png\ntables/mine.csv\n")
    path = next(Path("out").glob(link), Path("out", link))
    path.mkdir(exist_ok=True)
    path.rename("outside")
    path.symlink_to(Path("outside").absolute())
    for name in ("mine.png", "mine.csv", "learning-curves.png"):
        Path("outside", name).write_text("mine")
    expected = read_tree("outside")
    assert_refused(cli(command), f"{path} is a link that leaves out")
    assert read_tree("outside") == expected


@pytest.mark.parametrize("name", [".lock", ".lock-1-of-1", ".lock-1-of-2"])
def test_lock_file_link_is_refused(cli, name):
    Path("out").mkdir()
    Path("out", name).symlink_to("../outside")
    assert_refused(cli(f"{TRAIN} --out out"), "is a link that leaves")
    assert not Path("outside").exists()


def test_tensorboard_file_link_is_not_appended_to(cli):
    pytest.importorskip("tensorboard")
    cli(f"{TRAIN} --tensorboard --out out")
    shutil.rmtree("out/cells")
    (path,) = Path("out").glob("tensorboard/*/*/*")
    path.unlink()
    Path("outside").write_text("mine")
    path.symlink_to(Path("outside").absolute())
    result = cli(f"{TRAIN} --tensorboard --out out")
    assert result.status == 2 and "is a link that leaves" in result.err
    assert Path("outside").read_text() == "mine"


@pytest.mark.slow
def test_results_directory_may_be_a_link_and_file_links_are_replaced(cli):
    Path("storage/report").mkdir(parents=True)
    Path("out").symlink_to("storage")
    Path("outside").write_text("mine")
    for name in ("compare.md", "compare.json", "report/index.html", "report/.files"):
        Path("out", name).symlink_to(Path("outside").absolute())
    assert cli(TRAIN.replace("--no-report", "--out out")).status == 0
    assert cli("play out --max-steps 2").status == 0
    cli("compare out out")
    assert "undecided" in Path("storage/compare.md").read_text().lower()
    assert Path("outside").read_text() == "mine"


def test_linked_cells_directory_can_be_read(cli):
    cli(f"{TRAIN} --out out")
    Path("out/cells").rename("outside")
    Path("out/cells").symlink_to("../outside")
    assert cli("eval out").status == 0
