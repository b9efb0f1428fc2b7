"""Tables of arms by tasks."""

from collections.abc import Mapping, Sequence

from curiobench.reports.render.document import Grid, GridEntry

MAX_TASKS = 6  # side by side: more would fit neither a page nor a terminal

RowHeader = tuple[str, ...]  # the leading entries, which identify a row


def split_task_columns(tasks: Sequence[str]) -> list[Sequence[str]]:
    """Split `tasks` into chunks of at most `MAX_TASKS`, one for each table."""
    return [tasks[start : start + MAX_TASKS] for start in range(0, len(tasks), MAX_TASKS)]


def build_grid(
    name: str,
    part_number: int,
    caption: str,
    header_titles: RowHeader,
    columns: Mapping[str, Mapping[RowHeader, GridEntry]],
) -> Grid:
    """Build the table of one chunk of tasks. An arm that did not run on a task has an empty entry there."""
    row_headers = dict.fromkeys(row_header for column in columns.values() for row_header in column)
    entries = [
        [*map(GridEntry, row_header), *(column.get(row_header, GridEntry("")) for column in columns.values())]
        for row_header in row_headers
    ]
    return Grid(
        f"{name}-{part_number}" if part_number > 1 else name,
        caption,
        [*header_titles, *columns],
        entries,
        len(header_titles),
    )
