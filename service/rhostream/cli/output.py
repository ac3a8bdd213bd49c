"""Console output and value formatting. User-supplied text is never interpreted as markup."""

from collections.abc import Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from rhostream.errors import format_duration

console = Console(markup=False, highlight=False, emoji=False)
error_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def format_out_of_range(total_count: int, counts_by_field: Mapping[str, int]) -> str:
    fields = ", ".join(
        f"{field_count:,} of {name}" for name, field_count in counts_by_field.items()
    )
    return (
        f"{total_count:,} readings were out of range, and went to the nearest bin"
        + f": {fields}" * bool(fields)
    )


def format_input(summary: Mapping[str, Any]) -> str:
    """Format one element of an agent status's `inputs`."""
    value = f"{summary['value']:.10g}" if isinstance(summary["value"], float) else summary["value"]
    parts = [
        None if value is None else f"= {value}",
        summary["problem"],
        None if summary["age"] is None else f"heard {format_duration(summary['age'])} ago",
        "but retained, so it may be far older" if summary.get("retained") else None,
    ]
    return f"{summary['name']} {', '.join(filter(None, parts))}"


def make_table(*headings: str, left_column_count: int = 1, title: str | None = None) -> Table:
    """Return a table with `left_column_count` left-aligned columns, then right-aligned ones."""
    columns = [
        Column(heading, justify="left" if index < left_column_count else "right", overflow="fold")
        for index, heading in enumerate(headings)
    ]
    return Table(*columns, box=SIMPLE_HEAD, title=title, title_justify="left")


def format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if 0.1 <= abs(value) < 1e6 else f"{value:.4g}"


def make_progress_bar() -> Progress:
    """Return a transient progress display on stderr, with each description after its bar."""
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(
        *columns, console=error_console, transient=True, disable=not error_console.is_terminal
    )
