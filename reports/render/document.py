"""The format-independent blocks of a report, and the functions that write them to files."""

import base64
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jinja2
import pandas as pd

from curiobench.reports.data import storage
from curiobench.reports.render import latex, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILE_LIST_NAME = ".files"  # lists the last build's figures and tables, the only files that may be deleted
_GENERATED_PATH_PATTERN = re.compile(r"(figures|tables)/[a-z0-9-]+\.(png|pdf|csv|tex)")


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    name: str
    caption: str
    rows: pd.DataFrame  # of strings


class GridEntry(NamedTuple):
    """One entry of a `Grid`."""

    text: str
    note: str = ""  # rendered in a smaller font
    style_class: str = ""  # the CSS class; never user input


@dataclass(frozen=True)
class Grid:
    """A table with a row for each arm and a column for each task."""

    kind: ClassVar[str] = "grid"
    name: str
    caption: str
    columns: Sequence[str]
    entries: Sequence[Sequence[GridEntry]]
    header_column_count: int  # the leading columns that identify a row

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        rows = [[f"{entry.text} {entry.note}".strip() for entry in row] for row in self.entries]
        return pd.DataFrame(rows, columns=list(self.columns))

    @property
    def numeric_column_mask(self) -> list[bool]:
        """For each column, whether it contains numbers."""
        return [
            any(re.match(r"[-~]?\d", entry.text) for entry in column)
            for column in zip(*self.entries, strict=True)
        ]

    @property
    def terminal_rows(self) -> pd.DataFrame:
        """The rows without their notes, for a terminal."""
        rows = [[text.collapse_whitespace(entry.text) for entry in row] for row in self.entries]
        return pd.DataFrame(rows, columns=list(map(text.collapse_whitespace, self.columns)))


@dataclass(frozen=True)
class Picture:
    kind: ClassVar[str] = "picture"
    name: str
    caption: str
    png: bytes
    pdf: bytes | None  # None, as is `figure`, for a stored picture
    width_inches: float
    figure: "Figure | None"


@dataclass(frozen=True)
class Bullets:
    kind: ClassVar[str] = "bullets"
    caption: str
    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    kind: ClassVar[str] = "code"
    caption: str
    lines: Sequence[str]


Block = Table | Grid | Picture | Bullets | Code


@functools.cache
def _create_template_environment() -> jinja2.Environment:
    """Return the Jinja environment, with the escaping filters of each output format."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("curiobench.reports.render"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "md": text.escape_markdown,
        "md_code": text.format_markdown_code,
        "tex": latex.escape_text,
        "tex_numbers": latex.format_numbers,
        "tex_heading": latex.format_heading,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment


def render_template(template_name: str, **values: object) -> str:
    """Render the file `template_name` of the templates directory with `values`."""
    return _create_template_environment().get_template(template_name).render(values)


def save_file(path: Path, content: str | bytes, root: Path) -> None:
    """Write `content` to `path` atomically. `path` must be inside the directory `root`."""
    with storage.open_atomically(path, root) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def _render_block_files(blocks: Sequence[Block], math: bool) -> Iterator[tuple[str, str | bytes]]:
    """Yield the relative path and content of each figure file and table file of `blocks`."""
    for block in blocks:
        if isinstance(block, Picture):
            yield f"figures/{block.name}.png", block.png
            if block.pdf is not None:
                yield f"figures/{block.name}.pdf", block.pdf
        elif isinstance(block, Table | Grid):
            yield f"tables/{block.name}.csv", text.format_csv(block.rows)
            yield f"tables/{block.name}.tex", render_template(f"{block.kind}.tex", block=block, math=math)


def check_output_directory(output_directory: Path) -> None:
    """Raise ResultError if a symbolic link would redirect the report outside the parent of `output_directory`."""
    for directory in (output_directory, output_directory / "figures", output_directory / "tables"):
        storage.check_inside(directory, output_directory.parent)


def write_report(
    output_directory: Path, title: str, sections: Mapping[str, Sequence[Block]], math: bool
) -> Path:
    """Write the report's pages, figures and tables to `output_directory`, and return the HTML page's path.

    The first non-empty section is expanded, and the others are collapsed.
    """
    root = output_directory.parent
    sections = {heading: blocks for heading, blocks in sections.items() if blocks}
    files = dict(_render_block_files([block for blocks in sections.values() for block in blocks], math))
    for name, content in files.items():
        save_file(output_directory / name, content, root)
    for page in ("report.md", "index.html"):
        save_file(output_directory / page, render_template(page, title=title, sections=sections), root)
    with contextlib.suppress(OSError):
        for name in (output_directory / _FILE_LIST_NAME).read_text(errors="replace").splitlines():
            if name not in files and _GENERATED_PATH_PATTERN.fullmatch(name):
                storage.delete_file(output_directory / name, root)
    save_file(output_directory / _FILE_LIST_NAME, "".join(f"{name}\n" for name in files), root)
    return output_directory / "index.html"
