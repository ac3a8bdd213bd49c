"""Parsing of a log with one row per decision into float columns. A missing value is NaN."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from rhostream.log_import.column_parsing import (
    ColumnParser,
    InvalidCellError,
    NumericColumnParser,
    make_field_parser,
    make_reward_parser,
    make_unit_parser,
    parse_boolean,
)
from rhostream.log_import.file_reader import Chunk, FileReader, InvalidLogError
from rhostream.log_import.number_parsing import NumberParser
from rhostream.log_import.time_parsing import InvalidTimeError, TimeNotation, parse_times
from rhostream.protocol.sensor_payloads import is_missing_value
from rhostream.spaces.error_codes import mask_error_codes
from rhostream.spaces.fields import DeclaredField, LabelField, ReadingField
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import Array

SAMPLE_ROW_COUNT = 2000
TIME_COLUMNS = ("time", "timestamp", "datetime", "date")


@dataclass(frozen=True)
class LogLayout:
    """The names of a log's columns, except the state's, and the file's notation."""

    action_column: str | None
    reward_column: str | None  # None: a column named "reward", or else the settings' formula
    is_cost: bool
    unit_column: str | None = None  # names the unit, such as a machine, that each row belongs to
    time_column: str | None = None
    duration_unit_seconds: float | None = None  # None gives every step a duration of 1
    time_notation: TimeNotation = TimeNotation()  # noqa: RUF009
    decimal_mark: str | None = None
    encoding: str = "utf-8-sig"
    max_gap_seconds: float | None = None  # None derives the limit from the typical gap
    units_are_episodes: bool = False  # each unit's last row ends an episode


class Table(NamedTuple):
    """A log's columns, sorted by unit and then by time. A column that the file lacks is None."""

    line_numbers: Array
    state: Array
    action: Array
    reward: Array | None
    unit: Array  # indices into `unit_names`
    unit_names: list[str]
    time: Array | None
    next_state: Array | None
    terminated: Array | None
    truncated: Array | None
    duration: Array | None
    untimed_row_count: int  # rows that were skipped because they have no time


class _ColumnNames(NamedTuple):
    state: dict[str, str]  # by field name
    action: str
    next_state: dict[str, str]  # by field name; empty if the log has no next states
    optional: dict[str, str]  # by the name of the `Table` attribute
    reserved: set[str]  # casefolded names that cannot denote a flag, a duration or a time


def read_table(reader: FileReader, spaces: Spaces, layout: LogLayout) -> Table:
    # A field with only one value needs no column.
    fields = {
        name: field
        for name, field in spaces.fields.items()
        if isinstance(field, ReadingField) or field.size != 1
    }
    names = _find_columns(reader, spaces, fields, layout)
    field_columns = [(names.state[name], field) for name, field in fields.items()]
    field_columns.append((names.action, spaces.actions))
    field_columns += [(column, fields[name]) for name, column in names.next_state.items()]
    column_names = [column for column, _ in field_columns] + [*names.optional.values()]
    chunks = reader.read_chunks(
        [*column_names, layout.time_column] if layout.time_column else column_names
    )

    sample_chunks = _take_sample(chunks)
    numeric_indices = [
        n for n, (_, field) in enumerate(field_columns) if not isinstance(field, LabelField)
    ]
    numeric_indices += [len(field_columns)] if "reward" in names.optional else []
    sample_cells = [
        cell for chunk in sample_chunks for n in numeric_indices for cell in chunk.columns[n]
    ]
    number_parser = NumberParser(layout.decimal_mark, sample_cells, reader.has_semicolons)
    if not (layout.time_column or names.next_state):
        _reject_descending_times(reader, names.reserved, layout, number_parser)
    unit_indices: dict[str, int] = {}
    optional_parsers = {
        "reward": make_reward_parser(spaces, number_parser, layout.is_cost),
        "unit": make_unit_parser(unit_indices),
        "terminated": ColumnParser(parse_boolean),
        "truncated": ColumnParser(parse_boolean),
        "duration": NumericColumnParser(number_parser, float, np.isfinite),
    }
    parsers = [make_field_parser(field, number_parser) for _, field in field_columns]
    parsers += [optional_parsers[key] for key in names.optional]

    parsed_chunks = []
    untimed_row_count = 0
    time_cells: list[Any] = []
    for chunk in chain(sample_chunks, chunks):
        if layout.time_column:
            untimed_row_count += len(chunk.line_numbers)
            chunk = _drop_untimed_rows(chunk)
            untimed_row_count -= len(chunk.line_numbers)
            time_cells += chunk.columns[-1]
        parsed_chunks.append(_parse_chunk(chunk, parsers, column_names, reader.row_label))
    if not any(parsed_chunk.size for parsed_chunk in parsed_chunks):
        raise InvalidLogError("it holds no transition")
    line_numbers, *columns = np.hstack(parsed_chunks)
    optional_columns = dict(zip(names.optional, columns[len(field_columns) :], strict=True))
    unit = optional_columns.setdefault("unit", np.zeros(len(line_numbers)))
    if layout.time_column:
        needs_scale = bool(layout.duration_unit_seconds or layout.max_gap_seconds)
        try:
            times = parse_times(time_cells, unit, layout.time_notation, number_parser, needs_scale)
        except InvalidTimeError as error:
            location = (
                f"{reader.row_label} {line_numbers[error.row]:.0f}, column {layout.time_column!r}"
            )
            raise InvalidLogError(f"{location}: {error}") from None
        optional_columns["time"] = times
    sort_keys = [optional_columns[key] for key in ("time", "unit") if key in optional_columns]
    is_sorted = all((key[1:] >= key[:-1]).all() for key in sort_keys)
    order = slice(None) if is_sorted else np.lexsort(sort_keys)

    def build_states(state_columns: list[Array]) -> Array:
        by_name = dict(zip(fields, state_columns, strict=True))
        all_columns = [
            mask_error_codes(field, by_name[name])
            if name in by_name
            else np.full(len(line_numbers), float(getattr(field, "low", 0)))
            for name, field in spaces.fields.items()
        ]
        return np.column_stack(all_columns)[order]

    next_columns = columns[len(fields) + 1 : len(field_columns)]
    optional_columns = {key: column[order] for key, column in optional_columns.items()}
    return Table(
        line_numbers=line_numbers[order],
        state=build_states(columns[: len(fields)]),
        action=columns[len(fields)][order] - spaces.actions.low,
        reward=optional_columns.get("reward"),
        unit=optional_columns["unit"],
        unit_names=list(unit_indices) or [""],
        time=optional_columns.get("time"),
        next_state=build_states(next_columns) if next_columns or not fields else None,
        terminated=optional_columns.get("terminated"),
        truncated=optional_columns.get("truncated"),
        duration=optional_columns.get("duration"),
        untimed_row_count=untimed_row_count,
    )


def _find_columns(
    reader: FileReader, spaces: Spaces, fields: dict[str, DeclaredField], layout: LogLayout
) -> _ColumnNames:
    action = layout.action_column or reader.find_column("action", "actions")
    reward = (
        reader.find_column("reward", "rewards")
        if layout.reward_column is None
        else layout.reward_column
    )
    if reward is None and spaces.rules.reward is None:
        raise InvalidLogError(
            "pass either --reward or --cost, or set a formula for one in the settings"
        )
    if action is None:
        raise InvalidLogError("specify the column of the action taken with --action")
    state = {name: reader.find_column(f"state.{name}", name) or name for name in fields}
    aliases = ["next_state"] if len(fields) == 1 else []
    next_state = {
        name: column
        for name in fields
        if f"next_{name}" not in spaces.fields
        and (column := reader.find_column(f"next_state.{name}", f"next_{name}", *aliases))
    }
    if next_state and (missing_fields := [name for name in fields if name not in next_state]):
        raise InvalidLogError(f"there is no column 'next_{missing_fields[0]}'")
    reserved = {name.casefold() for name in (*state.values(), action, reward or "")}
    terminated = reader.find_column("terminated", "terminal", "done", exclude=reserved)
    terminated = terminated or _find_flag_column(
        reader, reserved, "terminals", "dones", "terminations"
    )
    # Accept `timeout` only beside a termination column; alone, it may mean a request timeout.
    truncated = reader.find_column("truncated", exclude=reserved) or _find_flag_column(
        reader, reserved, "truncations", "timeouts", *["timeout"] * bool(terminated)
    )
    # Accept `duration` only beside next states; alone, it may mean the length of a call.
    duration = (
        reader.find_column("duration", exclude=reserved)
        if next_state and not layout.duration_unit_seconds
        else None
    )
    candidates = {
        "reward": reward,
        "unit": layout.unit_column,
        "terminated": terminated,
        "truncated": truncated,
        "duration": duration,
    }
    optional = {key: name for key, name in candidates.items() if name}
    return _ColumnNames(state, action, next_state, optional, reserved)


def _find_flag_column(reader: FileReader, reserved: set[str], *names: str) -> str | None:
    """Return the first of `names` that is a column, unless its values are not booleans."""
    if column := reader.find_column(*names, exclude=reserved):
        with suppress(InvalidCellError):
            ColumnParser(parse_boolean).parse_cells(_sample_column(reader, column))
            return column
    return None


def _sample_column(reader: FileReader, column: str) -> list[Any]:
    return [cell for _, (cell,) in islice(reader.read_rows([column]), SAMPLE_ROW_COUNT)]


def _take_sample(chunks: Iterator[Chunk]) -> list[Chunk]:
    """Consume and return the first `chunks`, until they hold `SAMPLE_ROW_COUNT` rows."""
    sample = []
    row_count = 0
    while row_count < SAMPLE_ROW_COUNT and (chunk := next(chunks, None)):
        sample.append(chunk)
        row_count += len(chunk.line_numbers)
    return sample


def _drop_untimed_rows(chunk: Chunk) -> Chunk:
    """Return the rows of `chunk` that have a value in the last column, which is the time."""
    cells = chunk.columns[-1]
    with suppress(TypeError):  # fast path: every cell is a string that starts with a digit
        if min(cells) >= "0" and max(cells) < ":":
            return chunk
    has_time = [not is_missing_value(cell) for cell in cells]
    columns = [list(compress(column, has_time)) for column in chunk.columns]
    return Chunk(list(compress(chunk.line_numbers, has_time)), columns)


def _parse_chunk(
    chunk: Chunk, parsers: list[ColumnParser], column_names: list[str], row_label: str
) -> Array:
    """Stack the line numbers and each parser's values. Raise for the earliest invalid cell."""
    values = [np.array(chunk.line_numbers, float)]
    errors = []
    for name, parser, cells in zip(column_names, parsers, chunk.columns, strict=False):
        try:
            values.append(parser.parse_cells(cells))
        except InvalidCellError as error:
            location = f"{row_label} {chunk.line_numbers[error.row]}, column {name!r}"
            errors.append((error.row, f"{location}: {error}"))
    if errors:
        raise InvalidLogError(min(errors, key=itemgetter(0))[1])
    return np.array(values)


def _reject_descending_times(
    reader: FileReader, reserved: set[str], layout: LogLayout, number_parser: NumberParser
) -> None:
    """Raise if rows are newest first: without --time, each step would be learned backward."""
    if not (column := reader.find_column(*TIME_COLUMNS, exclude=reserved)):
        return
    if not (cells := _sample_column(reader, column)):
        return
    with suppress(InvalidTimeError):
        times = parse_times(cells, np.zeros(len(cells)), layout.time_notation, number_parser, False)
        gaps = np.diff(times)
        if (gaps < 0).sum() > 2 * (gaps > 0).sum() + 1:
            raise InvalidLogError(
                f"its rows seem to be newest first; to put them in order, pass --time {column}"
            )
