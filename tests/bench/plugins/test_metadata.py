"""A built-in file's declarations are read without running the rest of it."""

import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from curiobench import load
from curiobench.bench.execution.resource_estimates import estimate_resources
from curiobench.bench.experiment.cells import resolve_cell
from curiobench.bench.experiment.training_spec import REWARDS_MODULE
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.metadata import extract_metadata, read_metadata

BUILTIN_MODULES = sorted({*loader.ALGORITHMS.values(), *loader.BONUSES.values(), REWARDS_MODULE})


@pytest.fixture
def append_to_builtin(monkeypatch):
    """Return a function that appends `lines` to the source of the built-in plugin `module`."""

    def append_lines(module, lines):
        def get_edited_plugin(name, *arguments):
            plugin = get_original_plugin(name, *arguments)
            text = plugin.source.text + lines * (name == module)
            return replace(plugin, source=replace(plugin.source, text=text))

        get_original_plugin = loader.get_builtin_plugin
        monkeypatch.setattr(loader, "get_builtin_plugin", get_edited_plugin)

    return append_lines


@pytest.mark.parametrize("module", BUILTIN_MODULES)
def test_metadata_matches_fully_loaded_module(module):
    def evaluate_metadata(metadata):
        config = metadata.config()
        episodic = metadata.episodic(config) if callable(metadata.episodic) else metadata.episodic
        return (
            asdict(config),
            metadata.workload(config),
            replace(metadata, config=None, workload=None, episodic=episodic),
        )

    plugin = loader.get_builtin_plugin(module, module)
    assert evaluate_metadata(read_metadata(plugin)) == evaluate_metadata(
        extract_metadata(loader.load_plugin(plugin))
    )


def test_builtin_metadata_does_not_import_torch():
    program = """
import sys
from curiobench.bench.plugins import loader
from curiobench.bench.plugins.metadata import read_metadata
for module in sys.argv[1:]:
    read_metadata(loader.get_builtin_plugin(module, module))
    assert "torch" not in sys.modules, module
"""
    subprocess.run([sys.executable, "-c", program, *BUILTIN_MODULES], check=True)


def test_torch_constant_does_not_affect_presets(append_to_builtin):
    original_cell = resolve_cell("icm", "MountainCar-v0", {}).cell
    append_to_builtin("bonuses.icm", "DTYPE = torch.float32")
    edited_cell = resolve_cell("icm", "MountainCar-v0", {}).cell
    assert edited_cell.settings == original_cell.settings and edited_cell.settings["optimizer"] == "rmsprop"


@pytest.mark.parametrize(
    "lines",
    [
        "BITS = torch.finfo(torch.float32).bits + 1\nPRESETS = {'classic': dict(width=BITS)}",
        "PRESETS['classic'] = dict(width=33)",
        "for name in ['classic']:\n    PRESETS.update({name: dict(width=33)})",
    ],
)
def test_computed_declarations(append_to_builtin, lines):
    # Copy `PRESETS`, since other bonuses share the original.
    append_to_builtin("bonuses.icm", f"PRESETS = dict(PRESETS)\n{lines}")
    assert resolve_cell("icm", "MountainCar-v0", {}).cell.settings["width"] == 33


def test_builtin_declaration_error_is_raised(append_to_builtin):
    append_to_builtin("bonuses.icm", "PRESETS = 1 / 0")
    with pytest.raises(ZeroDivisionError):
        resolve_cell("icm", "MountainCar-v0", {})


def test_plugin_with_metadata_error_is_not_trained(cli, inline):
    raise_once_source = (
        "import os\nif not os.path.exists('ran'):\n"
        "    open('ran', 'w').close()\n    raise OSError('only once')\n"
    )
    Path("custom.py").write_text(raise_once_source + loader.find_plugin("bonus", "rnd").source.text)
    result = cli("train a2c MountainCar-v0 --bonus custom.py --steps 256 --seeds 1 --no-report --out out")
    assert result.status == 1 and "only once" in result.err
    assert load("out").runs[["status", "steps"]].values.tolist() == [["failed", 0]]


def test_resource_estimate_uses_workload_not_setting_names():
    text = "from dataclasses import make_dataclass\nPolicy = train = None\n"
    text += "Config = make_dataclass('Config', [('buffer_size', int, 10**9), ('capacity', int, 10**9)])\n"
    Path("named.py").write_text(text)
    text += "from curiobench.algos.declarations import Workload\n"
    text += "workload = lambda c: Workload(buffer_size=c.capacity)"
    Path("declared.py").write_text(text)
    named_estimate, declared_estimate = (
        estimate_resources(resolve_cell(f"{name}.py", "CartPole-v1", {"steps": 10**9}))
        for name in ("named", "declared")
    )
    assert named_estimate.memory < 10**8 and declared_estimate.memory > 10**10
