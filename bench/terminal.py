"""Terminal output of messages and tables. User-supplied text is never interpreted as markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

_CONSOLE_OPTIONS = {"markup": False, "highlight": False, "emoji": False}
stderr_console = Console(stderr=True, soft_wrap=True, **_CONSOLE_OPTIONS)  # type: ignore[arg-type]


def print_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(**_CONSOLE_OPTIONS)  # type: ignore[arg-type]
    if not console.is_terminal:
        console.width = 240
    with console.capture() as rendered:  # on a closed pipe rich exits with 1, which means a failed run
        console.print(table)
    print(rendered.get(), end="")
