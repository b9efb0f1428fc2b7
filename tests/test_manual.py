"""Runs the manual's examples: blocks marked `file=NAME` are saved, and those marked `test` are run, in order.

The released manual's examples run too, since a program that follows it must keep working.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import curiobench

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/fixtures/release-*/manual/*.md"))


def extract_code_blocks(page):
    """Return the language, marker and text of each marked code block of `page`."""
    return re.findall(r"^```(\w+) (\S+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# A page whose examples have not changed since the release is run once.
EXAMPLES = {
    tuple(extract_code_blocks(page)): page for page in [*RELEASED_PAGES, *PAGES] if extract_code_blocks(page)
}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page in RELEASED_PAGES)) for page in EXAMPLES.values()],
    ids=lambda page: f"{page.parent.name}/{page.stem}",
)
@pytest.mark.integration
def test_examples_run(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, marker, text in extract_code_blocks(page):
        if marker.startswith("file="):
            (tmp_path / marker.removeprefix("file=")).write_text(text)
        else:
            command = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}[language]
            process = subprocess.run(
                [*command, text], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, f"{text}\n{process.stderr}"

    results_directories = [path.parent for path in tmp_path.rglob("experiments")]
    runs = curiobench.load(*results_directories).runs
    assert set(runs.status) == {"finished"}
    assert runs.final_return.notna().all()


def test_builtin_plugins_import_only_public_toolkit():
    """The manual promises that a copy of any built-in learner or bonus keeps working."""
    toolkit = (ROOT / "docs/extending.md").read_text().partition("## The public toolkit")[2]
    public_names = set(re.findall(r"`(curiobench\.[\w.]+)`", toolkit))
    for modules, names in re.findall(r"^\| (.*?) \| (.*) \|$", toolkit, re.MULTILINE):
        for module in re.findall(r"`(\w+)`", modules):
            public_names.add(f"curiobench.algos.{module}")
            public_names |= {f"curiobench.algos.{module}.{name}" for name in re.findall(r"`(\w+)`", names)}
    imported_names = {
        f"{node.module}.{alias.name}"
        for package in ("learners", "bonuses")
        for path in ROOT.glob(f"algos/{package}/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("curiobench")
        for alias in node.names
    }
    assert imported_names and imported_names - public_names == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
