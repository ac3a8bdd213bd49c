"""`rhostream history`."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import chain, islice
from typing import Annotated, Any

import orjson
from typer import Option

from rhostream.cli import options
from rhostream.cli.api import fetch_lines
from rhostream.cli.tables import Format, FormatOption, align_columns, write_csv
from rhostream.errors import RhostreamError

type Record = dict[str, Any]

SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
OUTCOME_COLUMNS = ("duration", "terminated", "truncated", "chosen_by", "probability", "binned")
FIXED_COLUMNS = ("time", "source", "action", "reward", *OUTCOME_COLUMNS)
ROWS_PER_BATCH = 5000  # aligned together, so that a long history starts to print at once
TIME_HELP = "A time such as 2027-01-31T14:00, seconds since 1970, or so long ago, such as 2h."


def print_history(
    name: str,
    since: Annotated[str | None, Option(metavar="T", help=f"From then on. {TIME_HELP}")] = None,
    until: Annotated[str | None, Option(metavar="T", help="Before then.")] = None,
    output_format: FormatOption = Format.TABLE,
    http: options.HttpAddress = options.DEFAULT_HTTP_ADDRESS,
) -> None:
    """Print what a running agent has been told: each transition, with its readings as they came."""
    time_bounds = {"since": since, "until": until}
    query = {key: repr(_parse_time(f"--{key}", text)) for key, text in time_bounds.items() if text}
    lines = fetch_lines(http, "agents", name, "history", query=query)
    fields = orjson.loads(next(lines) + b"]}")["fields"]
    records = _parse_records(lines)
    if output_format == Format.JSON:
        _print_json(records)
        return
    rows = chain([_build_header(fields)], (_build_row(record, fields) for record in records))
    if output_format == Format.CSV:
        write_csv(sys.stdout, rows)
        return
    while batch := list(islice(rows, ROWS_PER_BATCH)):
        cells = [["-" if cell is None else cell for cell in row] for row in batch]
        print("\n".join(align_columns(cells, left_column_count=2)))


def _parse_time(option_name: str, text: str) -> float:
    """Return `text` as a Unix timestamp. A time without a zone is local time."""
    text = text.strip()
    if match := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text):
        return time.time() - float(match[1]) * SECONDS_PER_UNIT[match[2]]
    if re.fullmatch(r"\d{9,10}(\.\d*)?|0", text):  # fewer digits could be a date
        return float(text)
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        raise RhostreamError(f"{option_name} {text!r} is not a time. {TIME_HELP}") from None


def _parse_records(lines: Iterable[bytes]) -> Iterator[Record]:
    for line in lines:
        if line.startswith(b"]"):
            return
        record = orjson.loads(line.rstrip(b",\n"))
        record["time"] = _format_timestamp(record["time"])
        yield record
    raise RhostreamError("the service stopped before it had sent the whole history")


@lru_cache(maxsize=1)
def _format_timestamp(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="microseconds")


def _print_json(records: Iterable[Record]) -> None:
    separator = "["
    for record in records:
        print(separator, orjson.dumps(record).decode(), sep="\n", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def _build_header(fields: list[str]) -> list[str]:
    reserved_names = {*FIXED_COLUMNS, *(f"next_{field}" for field in fields)}
    names = [f"state.{field}" if field in reserved_names else field for field in fields]
    return [
        "time",
        "source",
        *names,
        "action",
        "reward",
        *(f"next_{name}" for name in names),
        *OUTCOME_COLUMNS,
    ]


def _build_row(record: Record, fields: list[str]) -> list[Any]:
    state = record["state"]
    next_state = record["next_state"] or {}
    return [
        record["time"],
        record["source"],
        *map(state.get, fields),
        record["action"],
        record["reward"],
        *map(next_state.get, fields),
        *map(record.get, OUTCOME_COLUMNS),
    ]
