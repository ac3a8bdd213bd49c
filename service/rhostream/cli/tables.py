"""Output of rows as an aligned table or as CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import Annotated, Any

from rhostream.cli.options import make_option
from rhostream.log_import.formula_escaping import escape_formula


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


FormatOption = Annotated[Format, make_option("format", "How to print it.")]


def write_csv(file: Any, rows: Iterable[Sequence[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(
        [escape_formula(cell) if type(cell) is str else cell for cell in row] for row in rows
    )


def align_columns(rows: list[list[Any]], left_column_count: int) -> Iterator[str]:
    """Yield lines with `left_column_count` left-aligned columns, then right-aligned ones."""
    texts = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        yield "  ".join(
            (cell.ljust if index < left_column_count else cell.rjust)(widths[index])
            for index, cell in enumerate(row)
        )
