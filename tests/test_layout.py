"""Checks that imports between packages follow the layer order, and that imports between modules are acyclic."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOP_PACKAGES = ("algos", "bench", "envs", "reports")
# Each layer, and the layers directly below it. docs/architecture.md has the diagram.
DIRECT_DEPENDENCIES = {
    "bench.cli": ["bench.api", "bench.speed", "bench.log_import"],
    "bench.api": ["bench.execution", "reports.build"],
    "bench.speed": ["bench.execution"],
    "bench.log_import": ["bench.experiment"],
    "bench.execution": ["bench.training", "bench.tuning", "bench.terminal"],
    "bench.training": ["bench.experiment", "bench.machine", "algos", "algos.runtime", "envs.backends"],
    "bench.tuning": ["bench.experiment"],
    "bench.experiment": ["bench.plugins"],
    "bench.plugins": ["bench.input_errors", "algos.interfaces", "reports.data"],
    "bench.machine": ["bench.gpus", "reports.data"],
    "bench.gpus": [],
    "bench.input_errors": [],
    "bench.terminal": [],
    "algos.learners": ["algos"],
    "algos.bonuses": ["algos"],
    "algos.runtime": ["algos.adapters"],
    "algos": ["algos.adapters"],
    "algos.adapters": ["algos.optimizer"],
    "algos.optimizer": ["algos.layers"],
    "algos.layers": ["algos.interfaces"],
    "algos.interfaces": ["envs"],
    "envs.backends": ["envs"],
    "envs": ["envs.tasks"],
    "envs.tasks": [],
    "reports.build": ["reports.sections"],
    "reports.sections": ["reports.render"],
    "reports.render": ["reports.data"],
    "reports.data": ["reports.statistics"],
    "reports.statistics": [],
}
# The toolkit's modules that the private packages build on. The rest of `algos` builds on those packages.
INTERFACES = {
    f"algos.{name}"
    for name in ("declarations", "protocols", "returns", "rollout", "settings", "stack", "state")
}
MODULES_USING_PRIVATE_APIS = {
    "algos.runtime.torch_internals",
    "bench.cli.argument_parser",
    "bench.execution.cluster",
}
SYNTAX_TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for package in TOP_PACKAGES
    for path in (ROOT / package).rglob("[!_]*.py")
}


def list_imports(module):
    """Return the curiobench modules that `module` imports, including within functions and for type checking."""
    names = []
    for node in ast.walk(SYNTAX_TREES[module]):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return {name.removeprefix("curiobench.") for name in names} & SYNTAX_TREES.keys()


def get_layer(module):
    if module in INTERFACES:
        return "algos.interfaces"
    package = ".".join(module.split(".")[:2])
    return package if package in DIRECT_DEPENDENCIES or module.count(".") > 1 else module.partition(".")[0]


def collect_allowed_layers(layer):
    """Return `layer` and its transitive dependencies."""
    return {layer}.union(*map(collect_allowed_layers, DIRECT_DEPENDENCIES[layer]))


def test_imports_follow_layer_order():
    upward_imports = [
        (module, imported)
        for module in SYNTAX_TREES
        for imported in list_imports(module)
        if get_layer(imported) not in collect_allowed_layers(get_layer(module))
    ]
    assert upward_imports == []
    assert {get_layer(module) for module in SYNTAX_TREES} == DIRECT_DEPENDENCIES.keys()


def test_imports_are_acyclic():
    order = list(
        graphlib.TopologicalSorter({module: list_imports(module) for module in SYNTAX_TREES}).static_order()
    )
    assert order.index("algos.stack") < order.index("algos.networks") < order.index("algos.memory")


@pytest.mark.parametrize("package", ["algos.learners", "algos.bonuses"])
def test_plugins_do_not_import_each_other(package):
    modules = [module for module in SYNTAX_TREES if get_layer(module) == package]
    assert modules and not [module for module in modules if list_imports(module) & set(modules)]


def test_private_library_apis_are_confined_to_listed_modules():
    def is_private(node):
        if isinstance(node, ast.Attribute):
            is_own_attribute = (
                isinstance(node.value, ast.Name) and node.value.id == "self" and node.attr in defined_names
            )
            is_named_tuple_api = node.attr in ("_replace", "_make", "_fields")
            return node.attr.startswith("_") and not (
                node.attr.endswith("__") or is_own_attribute or is_named_tuple_api
            )
        return isinstance(node, ast.Constant) and str(node.value).startswith(("ray._", "torch._"))

    defined_names = {
        node.name
        for tree in SYNTAX_TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    } | {
        node.attr
        for tree in SYNTAX_TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    modules = {module for module, tree in SYNTAX_TREES.items() if any(map(is_private, ast.walk(tree)))}
    assert modules == MODULES_USING_PRIVATE_APIS


def test_shared_code_does_not_branch_on_task_family():
    modules = {
        module
        for module, tree in SYNTAX_TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(".family")
    }
    assert modules == {"reports.sections.atari", "bench.training.policy_migration"}


def test_top_level_algos_modules_are_public():
    manual = (ROOT / "docs/extending.md").read_text().partition("## The public toolkit")[2]
    modules = [
        module.removeprefix("algos.") for module in SYNTAX_TREES if module.rpartition(".")[0] == "algos"
    ]
    undocumented = [name for name in modules if f"`{name}`" not in manual and f"/{name}.py" not in manual]
    assert modules and undocumented == []
