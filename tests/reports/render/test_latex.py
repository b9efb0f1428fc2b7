import re
import shutil
import subprocess

import numpy as np
import pytest

from curiobench.reports.build import build_report
from curiobench.reports.render import figure_export, latex

NAMES = [r"GAE $\lambda$", "β ≤ 1, naïve", r'[a] 100% #1 & {b}_c ~^ "d" --e', r"$\input{secret}$ \x", "*<|>`"]


def test_escape_text_keeps_formulas_only_with_math():
    assert latex.escape_text(r"$\lambda$ λ --") == r"\$\textbackslash{}lambda\$ $\lambda$ -{}-"
    assert latex.escape_text(r"$\lambda_1$ costs $5_", math=True) == r"$\lambda_1$ costs \$5\_"
    assert latex.format_numbers("-1.5 ± 0.2") == r"$-$1.5 $\pm$ 0.2"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize(("math", "columns"), [(False, "onecolumn"), (True, "twocolumn")])
def test_tables_compile_and_publication_tables_fit(builder, tmp_path, monkeypatch, math, columns):
    # Rendering figures takes most of the time of a report.
    monkeypatch.setattr(figure_export, "_group_into_pages", lambda _: [])
    for task in range(7):
        for index, name in enumerate(NAMES):
            env = f"MiniGrid-Key_Corridor&S3R{task}-v0"
            builder.add_finished_cell(
                name, 40 * index - 50 + np.arange(8), env, first_success_steps=[100 + 100 * index] * 8
            )
    build_report([builder.path], tmp_path, math=math)

    def compile_tables(tables):
        inputs = "".join(f"\\input{{tables/{path.name}}}\\clearpage\n" for path in tables)
        preamble = rf"\documentclass[{columns}]{{article}}\usepackage{{booktabs,graphicx}}"
        (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{inputs}\\end{{document}}\n")
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
        process = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace", timeout=120)
        assert process.returncode == 0, process.stdout[-2000:]
        return process.stdout

    compile_tables(sorted(tmp_path.glob("tables/*.tex")))
    log = compile_tables([*tmp_path.glob("tables/paper-*.tex"), *tmp_path.glob("tables/verdict*.tex")])
    assert "Overfull" not in log and "multiply defined" not in log
    assert re.search(r"\((\d+) pages", log)[1] == "10"  # five tables, each in two parts
    assert (NAMES[0] in (tmp_path / "tables/paper-final-return.tex").read_text()) == math
