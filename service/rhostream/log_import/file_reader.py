"""Chunked reading of selected columns from a CSV, JSON or Parquet file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import chain, islice, repeat
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

lazy import duckdb

from rhostream import limits
from rhostream.errors import RhostreamError, format_value
from rhostream_agents.settings import format_suggestion

# The line number (the row number in a format without lines), and the requested cells.
type Row = tuple[int, Sequence[Any]]

type _CsvRecord = tuple[list[str], int]  # the cells, and the number of the record's last line


class Chunk(NamedTuple):
    line_numbers: Sequence[int]  # as in `Row`
    columns: Sequence[Sequence[Any]]


ROWS_PER_CHUNK = 2000
CHARACTERS_PER_BLOCK = 2**16
MAX_HEADER_LINES = 30  # title lines may precede the header
MAX_SAMPLE_RECORDS = 1000  # the keys of the sampled records are the column names
DELIMITERS = ",;\t|"
DATE_AND_TIME = ("date", "time")
_JSON_ARRAY_START = re.compile(r"\[\s*[\[{]")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([AP]M)? ?(Z|[+-][\d:]+)?", re.IGNORECASE)
_TOTAL_LABEL = re.compile(r"\s*(grand )?(totals?|sum):?\s*", re.IGNORECASE)


class InvalidLogError(RhostreamError):
    """A log cannot be parsed. The message gives the location."""


class FileReader:
    """Detects a file's format and reads its columns. `on_progress` gets the fraction read."""

    def __init__(self, path: Path, encoding: str, on_progress: Callable[[float], None]) -> None:
        self._path = path
        self._encoding = encoding
        self._on_progress = on_progress
        suffixes = [suffix.lower() for suffix in path.suffixes]
        self._decompress = DECOMPRESSORS.get("".join(suffixes[-1:]))
        suffix = "".join(suffixes[-2:-1] if self._decompress else suffixes[-1:])
        if suffix in (".xlsx", ".xls", ".ods", ".tar"):
            raise InvalidLogError("save or unpack it as CSV, JSON Lines or Parquet first")
        self._first_lines: list[str] = []
        self._read_columns: Callable[[Sequence[str], int], Iterator[Chunk]]
        self.row_label = "row"  # what error messages call a position in the file: "row" or "line"
        self.has_semicolons = False
        if suffix in (".parquet", ".pq"):
            self._read_columns = partial(_read_parquet_chunks, path, on_progress)
            names = _read_parquet_header(path)
        else:
            names = self._detect_text_format(suffix)
        self._column_names = set(map(_normalize_name, names))

    def _detect_text_format(self, suffix: str) -> list[str]:
        """Select the JSON or the CSV reader, and return the column names."""
        with closing(self._read_blocks()) as blocks:
            self._first_lines = list(islice(chain.from_iterable(blocks), MAX_HEADER_LINES))
        if not (text := "".join(self._first_lines).lstrip()):
            raise InvalidLogError("it is empty")
        if _JSON_ARRAY_START.match(text) or text[0] == "{" or suffix.endswith(("json", "jsonl")):
            self.row_label = "row" if text[0] == "[" or _is_envelope(self._first_lines) else "line"
            self._read_columns = self._read_json_chunks
            with closing(self._read_json_records()) as records:
                return [key for _, record in islice(records, MAX_SAMPLE_RECORDS) for key in record]
        self.row_label = "line"
        self._read_columns = self._read_csv_chunks
        self.has_semicolons = text[:4096].count(";") > text[:4096].count("\n")
        return _guess_header(self._first_lines)

    def find_column(self, *names: str, exclude: Container[str] = ()) -> str | None:
        """Return the first of `names` that matches a column, ignoring case and spacing."""
        matches = (name for name in names if _normalize_name(name) in self._column_names)
        return next((name for name in matches if name not in exclude), None)

    def read_chunks(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
        """Yield non-empty chunks. A CSV row may end before the `optional` columns."""
        all_columns = [*columns, *optional]
        if not (time_parts := self._find_split_time(all_columns)):
            return self._read_columns(all_columns, len(columns))
        chunks = self._read_columns([*time_parts, *all_columns], len(time_parts) + len(columns))
        is_time = [_normalize_name(column) in time_parts for column in all_columns]
        return (_join_date_and_time(chunk, is_time) for chunk in chunks)

    def _find_split_time(self, requested: Sequence[str]) -> Sequence[str]:
        """Return DATE_AND_TIME if either is `requested`, and together they hold the timestamp."""
        names = set(DATE_AND_TIME)
        if names <= self._column_names and names & set(map(_normalize_name, requested)):
            for chunk in islice(self._read_columns(DATE_AND_TIME, len(DATE_AND_TIME)), 1):
                cells = [str(cell).strip() for cell in chunk.columns[1] if cell]
                if cells and _TIME_OF_DAY.fullmatch(cells[0]):
                    return DATE_AND_TIME
        return ()

    def read_rows(self, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
        for chunk in self.read_chunks(columns, optional):
            yield from zip(chunk.line_numbers, zip(*chunk.columns, strict=True), strict=True)

    def _read_lines(self) -> Iterator[str]:
        return chain.from_iterable(self._read_blocks())

    def _read_blocks(self) -> Generator[list[str]]:
        try:
            with self._path.open("rb") as raw_file:
                file_size = self._path.stat().st_size
                stream = self._decompress(raw_file) if self._decompress else raw_file
                with io.TextIOWrapper(stream, self._encoding, newline="") as file:
                    for lines in _split_into_blocks(file):
                        if "\0" in lines[0]:
                            raise UnicodeError
                        self._on_progress(raw_file.tell() / file_size)
                        yield lines
        except (OSError, EOFError, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as error:
            raise InvalidLogError(
                f"cannot be read: {getattr(error, 'strerror', None) or error}"
            ) from None
        except UnicodeError:
            encoding_name = self._encoding.removesuffix("-sig").upper()
            raise InvalidLogError(
                f"it is not {encoding_name} text; give --encoding, such as cp1252 or utf-16"
            ) from None

    def _read_csv_chunks(self, columns: Sequence[str], required_count: int) -> Iterator[Chunk]:
        remaining_lines = islice(self._read_lines(), len(self._first_lines), None)
        return _parse_csv(self._first_lines, remaining_lines, columns, required_count)

    def _read_json_records(self) -> Generator[tuple[int, dict[str, Any]]]:
        records: Iterable[tuple[int, Any]]
        if self.row_label == "line":
            lines = enumerate(self._read_lines(), 1)
            records = (
                (line_number, _parse_json(line)) for line_number, line in lines if line.strip()
            )
        elif isinstance(array := _unwrap_records(_parse_json("".join(self._read_lines()))), list):
            # Home Assistant's API returns a list for each entity.
            groups = (_fill_entity_id(item) if type(item) is list else [item] for item in array)
            records = enumerate(chain.from_iterable(groups), 1)
        else:
            raise InvalidLogError("it is not valid JSON")
        for line_number, record in records:
            if not isinstance(record, dict):
                raise InvalidLogError(
                    f"{self.row_label} {line_number} is not one JSON object, as each must be"
                )
            yield line_number, record | dict(_flatten_nested_keys(record))

    def _read_json_chunks(self, columns: Sequence[str], required_count: int) -> Iterator[Chunk]:
        rows = self._read_json_rows(columns)
        while batch := list(islice(rows, ROWS_PER_CHUNK)):
            line_numbers, cells = zip(*batch, strict=True)
            yield Chunk(line_numbers, list(zip(*cells, strict=True)))

    def _read_json_rows(self, columns: Sequence[str]) -> Iterator[Row]:
        for column in columns:
            if not self.find_column(column):
                _get_column_indices(sorted(self._column_names), [column])  # raises
        for line_number, record in self._read_json_records():
            normalized = {_normalize_name(key): value for key, value in record.items()}
            cells = [
                record[name] if name in record else normalized.get(_normalize_name(name))
                for name in columns
            ]
            yield line_number, cells


def _split_into_blocks(file: IO[str]) -> Iterator[list[str]]:
    """Yield complete lines, about CHARACTERS_PER_BLOCK at a time."""
    max_length = None
    while text := file.read(CHARACTERS_PER_BLOCK):
        if max_length is None:
            is_json = text.lstrip().startswith(("[", "{"))
            max_length = limits.MAX_JSON_LINE_CHARACTERS if is_json else limits.MAX_LINE_CHARACTERS
        if len(tail := file.readline(max_length)) >= max_length:
            raise InvalidLogError(f"a line has over {max_length:,} characters, which is the limit")
        *lines, last_line = io.StringIO(text, newline="")
        # If the block ends within `last_line`, `tail` is its remainder; otherwise the next line.
        is_complete = last_line.endswith("\n") or (last_line.endswith("\r") and tail != "\n")
        yield [*lines, *filter(None, [last_line, tail] if is_complete else [last_line + tail])]


def _join_date_and_time(chunk: Chunk, is_time: list[bool]) -> Chunk:
    """Pair the first two columns, date and time, and put the pairs in each column `is_time`."""
    dates, times, *columns = chunk.columns
    pairs = [pair if all(pair) else "" for pair in zip(dates, times, strict=True)]
    joined = [pairs if flag else column for flag, column in zip(is_time, columns, strict=True)]
    return Chunk(chunk.line_numbers, joined)


def _is_envelope(first_lines: list[str]) -> bool:
    """Return whether JSON that starts with `first_lines` is one object that wraps the records."""
    first_line, *other_lines = (line for line in first_lines if line.strip())
    if other_lines:
        return first_line.strip() == "{" or first_line.rstrip().endswith(("[", "{"))
    return bool(_find_record_arrays(_parse_json(first_line)))


def _find_record_arrays(content: Any, depth: int = 3) -> dict[str, list[Any]]:
    """Return each array of objects within the object `content`, by its path."""
    arrays = {}
    for key, value in content.items() if isinstance(content, dict) and depth else ():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            arrays[key] = value
        arrays |= {f"{key}.{k}": v for k, v in _find_record_arrays(value, depth - 1).items()}
    return arrays


def _unwrap_records(content: Any) -> Any:
    """Return the records of an envelope such as {"data": [...]}; other `content` unchanged."""
    if not isinstance(content, dict):
        return content
    if len(arrays := _find_record_arrays(content)) != 1:
        actual = f"several: {format_value(list(arrays))}" if arrays else "none"
        raise InvalidLogError(f"its JSON object must hold one array of records, and has {actual}")
    return arrays.popitem()[1]


def _open_zip_member(raw_file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw_file)
    files = [f for f in archive.infolist() if not (f.is_dir() or f.filename.startswith("__MACOSX"))]
    if len(files) != 1:
        raise InvalidLogError(f"it holds {len(files)} files; unpack the one that is the log")
    return archive.open(files[0])


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def _parse_json(text: str) -> Any:
    """Return the value of `text`, or None if it is not valid JSON."""
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return None


def _fill_entity_id(records: list[Any]) -> list[Any]:
    """Copy the first record's `entity_id` to the other `records`, which may omit it."""
    first = records[0] if records and isinstance(records[0], dict) else {}
    defaults = {"entity_id": first["entity_id"]} if "entity_id" in first else {}
    return [defaults | record if isinstance(record, dict) else record for record in records]


def _flatten_nested_keys(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key in ("state", "next_state", "attributes"):
        if isinstance(nested := record.get(key), dict):
            yield from ((f"{key}.{name}", value) for name, value in nested.items())


def _guess_header(first_lines: list[str]) -> list[str]:
    """Return the cells of the first line that has the most non-empty cells."""
    candidates = (_split_line(line, delimiter) for line in first_lines for delimiter in DELIMITERS)
    return max(candidates, key=lambda cells: sum(map(bool, cells)), default=[])


def _split_line(line: str, delimiter: str) -> list[str]:
    text = line[:100_000].strip("\r\n")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


@lru_cache(maxsize=4096)  # each record of a JSON file repeats its keys
def _normalize_name(name: str) -> str:
    return "_".join(name.casefold().split())


def _get_column_indices(header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the indices of `columns` in `header`. An exact match beats a normalized match."""
    indices = []
    for column in columns:
        matches = [n for n, name in enumerate(header) if name == column] or [
            n for n, name in enumerate(header) if _normalize_name(name) == _normalize_name(column)
        ]
        if len(matches) > 1:
            raise InvalidLogError(f"there are {len(matches)} columns named {column!r}")
        if not matches:
            available = ", ".join(map(format_value, header[:30])) or "none"
            raise InvalidLogError(
                f"there is no column {column!r}{format_suggestion(column, header)}; "
                f"it has {available}"
            )
        indices += matches
    return indices


def _parse_csv(
    first_lines: list[str],
    remaining_lines: Iterable[str],
    columns: Sequence[str],
    required_count: int,
) -> Iterator[Chunk]:
    """Yield `columns`, using the header line and the delimiter that match most of their names."""
    expected_names = set(map(_normalize_name, columns))

    def score_header(candidate: tuple[int, str]) -> tuple[int, int]:
        line_index, delimiter = candidate
        cells = _split_line(first_lines[line_index], delimiter)
        return len(expected_names.intersection(map(_normalize_name, cells))), len(cells)

    candidates = ((n, delimiter) for n in range(len(first_lines)) for delimiter in DELIMITERS)
    line_offset, delimiter = max(candidates, key=score_header)
    lines = chain(first_lines[line_offset:], remaining_lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        indices = _get_column_indices(header, columns)
        min_cell_count = max(indices[:required_count]) + 1
        records = zip(reader, map(attrgetter("line_num"), repeat(reader)), strict=False)
        total_row: list[_CsvRecord] = []  # deferred, and dropped if it is the file's last row
        while batch := list(islice(records, ROWS_PER_CHUNK)):
            batch = total_row + _filter_data_rows(batch, header, min_cell_count, line_offset)
            total_row = [batch.pop()] if batch and _TOTAL_LABEL.fullmatch(batch[-1][0][0]) else []
            if batch:
                rows = list(map(itemgetter(0), batch))
                line_numbers = list(map(itemgetter(1), batch))
                if line_offset:
                    line_numbers = [line_offset + number for number in line_numbers]
                yield Chunk(line_numbers, [list(map(itemgetter(n), rows)) for n in indices])
    except csv.Error as error:
        raise InvalidLogError(f"line {line_offset + reader.line_num}: {error}") from None


def _filter_data_rows(
    records: list[_CsvRecord], header: list[str], min_cell_count: int, line_offset: int
) -> list[_CsvRecord]:
    """Drop blank rows and the repeated headers of concatenated exports, and pad short rows."""
    rows = list(map(itemgetter(0), records))
    if set(map(len, rows)) == {len(header)}:
        last_cells = list(map(itemgetter(-1), rows))
        if header[-1] not in last_cells and all(map(str.strip, map(itemgetter(0), rows))):
            return records
    data_records = []
    for cells, line_number in records:
        if not any(map(str.strip, cells)) or cells[1:] == header[1:] != [] or cells == header:
            continue
        if len(cells) < min_cell_count or any(map(str.strip, cells[len(header) :])):
            raise InvalidLogError(
                f"line {line_offset + line_number} has {len(cells)} cells, "
                f"but the header has {len(header)}"
            )
        data_records.append((cells + [""] * (len(header) - len(cells)), line_number))
    return data_records


@contextmanager
def _open_parquet(path: Path) -> Iterator[Callable[[str], Any]]:
    """Yield a function that runs an SQL query, in which {} stands for the file."""
    try:
        connect = duckdb.connect  # resolves the lazy import
    except ImportError:
        raise InvalidLogError('reading Parquet needs an extra: pip install ".[parquet]"') from None
    # DuckDB treats a path as a glob pattern.
    escaped_path = "".join(f"[{c}]" if c in "*?[" else c for c in str(path.absolute()))
    source = "read_parquet(?, hive_partitioning = false)"
    try:
        with connect() as database:
            yield lambda query: database.execute(query.format(source), [escaped_path])
    except duckdb.Error as error:
        raise InvalidLogError(f"cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _read_parquet_header(path: Path) -> list[str]:
    with _open_parquet(path) as run_query:
        return [name for name, *_ in run_query("DESCRIBE SELECT * FROM {}").fetchall()]


def _read_parquet_chunks(
    path: Path, on_progress: Callable[[float], None], columns: Sequence[str], required_count: int
) -> Iterator[Chunk]:
    indices = _get_column_indices(_read_parquet_header(path), columns)
    with _open_parquet(path) as run_query:
        ((row_count,),) = run_query("SELECT count(*) FROM {}").fetchall()
        # Cast to text, so that dates and decimals are parsed as they are from a CSV file.
        expressions = ", ".join(f"CAST(#{index + 1} AS VARCHAR)" for index in indices)
        cursor = run_query(f"SELECT {expressions} FROM {{}}")
        offset = 0
        while rows := cursor.fetchmany(ROWS_PER_CHUNK):
            yield Chunk(range(offset + 1, offset + 1 + len(rows)), list(zip(*rows, strict=True)))
            offset += len(rows)
            on_progress(offset / row_count)
