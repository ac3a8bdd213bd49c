"""Parsing of a log's time column into Unix timestamps."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
lazy from dateutil import parser

from rhostream.errors import format_value
from rhostream.log_import.number_parsing import NumberParser
from rhostream_agents.transitions import Array

HOUR_SECONDS = 3600
DAY_SECONDS = 86400
MAX_MONTH = 12
SUNDAY = 6
SECONDS_PER_UNIT = {
    "s": 1.0,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
    "min": 60.0,
    "h": HOUR_SECONDS,
    "day": DAY_SECONDS,
}
SPREADSHEET_UNIT = "spreadsheet"  # serial day numbers
SPREADSHEET_UNIX_EPOCH = 25569  # the serial day number of 1970-01-01
SPREADSHEET_DAY_RANGE = (32_000, 60_000)
TIMESTAMP_RANGE = (6e8, 5e9)  # from 1989 to 2128
# A file with more offsets is rejected, since its suffixes are probably end times of intervals.
MAX_UTC_OFFSETS = 3
DST_CHANGE_MONTHS = (3, 4, 9, 10, 11)
MAX_DST_CHANGE_HOUR = 3
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_LENIENT_ISO_DATETIME = re.compile(
    r"[\d/-]{10}([T ]+\d\d?(:\d\d(:\d\d([.,]\d+)?)?)? ?([AP]M)? ?(Z|UTC|GMT)? ?"
    r"([+-]\d\d(:?(00|30|45))?)?)?",
    re.IGNORECASE,
)
_STRICT_ISO_DATETIME = re.compile(
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)(Z|[+-][\d:]+)?"
)
_DATE_DIRECTIVE = re.compile("%[cdDeFjmxyY]")
_TIME_DIRECTIVE = re.compile("%[cHIRTX]")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_COMPACT_DATE = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])((0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?)?"
)
# Mosquitto writes Z+0100 for an hour ahead of UTC, which dateutil parses as an hour behind.
_UTC_BEFORE_OFFSET = re.compile(r"(Z|UTC|GMT)(?=[+-]\d)")
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)\b")
_DATE_WITH_YEAR = re.compile(
    r"^\d{4}-\d\d$|^\d\d?-[a-z]{3}-\d\d\b|\b\d{4}\b.*[a-z]{3}|[a-z]{3}.*\b\d{4}\b|^\d{4}([-/.])\d\d?\1\d",
    re.IGNORECASE,
)


class InvalidTimeError(ValueError):
    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


class TimeNotation(NamedTuple):
    """The format of a log's times. None means that it is inferred from the file."""

    pattern: str | None = None  # for strptime
    unit: str | None = None  # of numeric times
    zone: str | None = None  # of times without a UTC offset


class _ParsedDates(NamedTuple):
    times: Array  # a date without a zone counts as UTC
    has_zone: Array


def parse_times(
    cells: Sequence[Any],
    unit_ids: Array,
    notation: TimeNotation,
    number_parser: NumberParser,
    needs_scale: bool,
) -> Array:
    """Return `cells` as Unix timestamps. `unit_ids` assigns each row to a sequence.

    If `needs_scale` is false, times only order the rows, so an ambiguous scale is not an error.
    """
    if isinstance(cells[0], tuple):
        cells, notation = _join_pairs(cells, notation)
    texts = list(map(str.strip, map(str, cells)))
    must_infer_scale = needs_scale and not (notation.pattern or notation.unit)
    if must_infer_scale and all(map(_COMPACT_DATE.fullmatch, texts)):
        raise InvalidTimeError(
            0, f"{texts[0]} may be a date or a number; pass --time-format or --time-unit"
        )
    if not (notation.pattern or _ISO_DATE.match(texts[0]) or _is_date(texts[0])):
        times = _parse_numeric_times(cells, number_parser)
        if notation.unit == SPREADSHEET_UNIT:
            local_times = np.round((times - SPREADSHEET_UNIX_EPOCH) * DAY_SECONDS)
            return _convert_to_utc(local_times, unit_ids, notation.zone, needs_scale)
        return times * SECONDS_PER_UNIT[notation.unit or _infer_time_unit(times, needs_scale)]
    dates = None if notation.pattern else _parse_uniform_iso_dates(texts)
    times, has_zone = dates or _parse_dates(texts, notation.pattern)
    if notation.pattern and not _DATE_DIRECTIVE.search(notation.pattern):
        _reject_midnight_rollover(times, unit_ids)
    if has_zone.any() and not has_zone.all() and not notation.zone:
        raise InvalidTimeError(
            int(has_zone.argmin()), "only some times name their zone; pass --zone"
        )
    naive_rows = np.flatnonzero(~has_zone)
    times[naive_rows] = _convert_to_utc(
        times[naive_rows], unit_ids[naive_rows], notation.zone, needs_scale
    )
    return times


def _join_pairs(pairs: Sequence[Any], notation: TimeNotation) -> tuple[list[str], TimeNotation]:
    """Join each date to its time of day. The pattern may describe either part, or both."""
    pattern = notation.pattern or ""
    has_date = bool(_DATE_DIRECTIVE.search(pattern))
    has_time = bool(_TIME_DIRECTIVE.search(pattern))
    texts = []
    for row, pair in enumerate(pairs):
        date, time = (str(cell).strip() for cell in pair)
        try:
            if has_date and not has_time:
                date = datetime.strptime(date, pattern).date().isoformat()
            elif has_time and not has_date:
                time = datetime.strptime(time, pattern).timetz().isoformat()
        except ValueError:
            raise _make_parse_error(row, date if has_date else time, pattern) from None
        texts.append(f"{date} {time}")
    return texts, notation if has_date == has_time else notation._replace(pattern=None)


def _reject_midnight_rollover(times: Array, unit_ids: Array) -> None:
    """Raise if times without a date pass midnight, because sorting would reorder them."""
    order = np.argsort(unit_ids, kind="stable")
    is_rollover = (abs(np.diff(times[order])) > DAY_SECONDS / 2) & (np.diff(unit_ids[order]) == 0)
    for row in order[1:][is_rollover][:1].tolist():
        raise InvalidTimeError(
            row, "the times seem to pass midnight here, and have no date; add one"
        )


def _parse_numeric_times(cells: Sequence[Any], number_parser: NumberParser) -> Array:
    times = number_parser.parse_vectorized(cells)
    times = np.full(len(cells), np.nan) if times is None else times
    for row in np.flatnonzero(~np.isfinite(times)).tolist():
        try:
            times[row] = number_parser.parse_cell(cells[row])
        except ValueError:
            raise _make_parse_error(row, cells[row], None) from None
    return times


def _parse_dates(texts: list[str], pattern: str | None) -> _ParsedDates:
    times = np.empty(len(texts))
    has_zone = np.empty(len(texts), bool)
    offsets = set()
    is_day_first = not pattern and _is_day_first(texts)
    for row, text in enumerate(texts):
        try:
            date = _parse_date(text, pattern, is_day_first)
            times[row] = date.replace(tzinfo=date.tzinfo or UTC).timestamp()
        except ValueError, OverflowError:
            raise _make_parse_error(row, text, pattern) from None
        has_zone[row] = date.tzinfo is not None
        offsets.add(date.utcoffset())
        if len(offsets) > MAX_UTC_OFFSETS and not pattern:
            raise _make_parse_error(row, text, None)
    return _ParsedDates(times, has_zone)


def _parse_uniform_iso_dates(texts: list[str]) -> _ParsedDates | None:
    """Parse ISO dates that differ only in their digits, ten times as fast as `_parse_dates`.

    Return None for any other `texts`.
    """
    match = _STRICT_ISO_DATETIME.fullmatch(texts[0])
    encoded_texts = "\n".join([*texts, ""]).encode()
    template = encoded_texts[: len(texts[0]) + 1].translate(_DIGITS_TO_ZERO)
    if not match or encoded_texts.translate(_DIGITS_TO_ZERO) != template * len(texts):
        return None
    if b"\n0000" in encoded_texts:  # NumPy accepts the year 0, and Python does not
        return None
    dtype = [("local", f"S{match.end(1)}"), ("zone", f"S{len(template) - match.end(1)}")]
    records = np.frombuffer(encoded_texts, dtype)
    run_starts = np.flatnonzero(np.append(True, records["zone"][1:] != records["zone"][:-1]))
    try:
        # Convert from a list, because NumPy crashes on an invalid date in a long array of bytes.
        times = np.array(records["local"].tolist(), "datetime64[us]").astype(np.int64) / 1e6
        # Each run of rows with the same zone suffix gets the UTC offset of its first row.
        first_dates = _parse_dates([texts[row] for row in run_starts.tolist()], None)
    except ValueError:
        return None
    offsets = np.round(first_dates.times - times[run_starts])
    times += np.repeat(offsets, np.diff(run_starts, append=len(texts)))
    return _ParsedDates(times, np.full(len(texts), first_dates.has_zone[0]))


def _is_date(text: str) -> bool:
    return bool(_YEAR_LAST_DATE.match(text) or _DATE_WITH_YEAR.search(text))


def _make_parse_error(row: int, cell: Any, pattern: str | None) -> InvalidTimeError:
    reason = f"does not match {pattern!r}" if pattern else "is not a number or a date like the rest"
    return InvalidTimeError(
        row, f"{format_value(cell)} {reason}; say how it is written with --time-format"
    )


def _parse_date(text: str, pattern: str | None, is_day_first: bool) -> datetime:
    if pattern:
        return datetime.strptime(text, pattern)
    text = _UTC_BEFORE_OFFSET.sub("", text)
    if _ISO_DATE.match(text):
        if not _LENIENT_ISO_DATETIME.fullmatch(text):
            raise ValueError(text)
        try:
            return datetime.fromisoformat(text.replace("/", "-"))
        except ValueError:
            is_day_first = False
    elif not _is_date(text):
        raise ValueError(text)
    date: datetime = parser.parse(
        text, default=datetime(2000, 1, 1), dayfirst=is_day_first, tzinfos=_require_utc_offset
    )
    return date


def _require_utc_offset(zone_name: str | None, offset: int | None) -> int | None:
    """Return `offset`. Raise for a `zone_name` without one, because CST and such are ambiguous."""
    if zone_name and offset is None:
        raise ValueError(zone_name)
    return offset


def _is_day_first(texts: Sequence[str]) -> bool:
    """Return whether the day precedes the month in `texts`. Raise if that is ambiguous."""
    matches = {row: m for row, text in enumerate(texts) if (m := _YEAR_LAST_DATE.match(text))}
    dates = {(int(match[1]), int(match[3]), match[4]) for match in matches.values()}
    first_parts = {first_part for first_part, _, _ in dates}
    years = {year for _, _, year in dates}
    is_day_first = any(first_part > MAX_MONTH for first_part in first_parts)
    is_month_first = any(second_part > MAX_MONTH for _, second_part, _ in dates)
    if not is_month_first and len(years) > len(first_parts) and all(len(y) == 2 for y in years):
        raise InvalidTimeError(
            0, f"{format_value(texts[0])} may have the year first; pass --time-format"
        )
    if not matches or is_day_first != is_month_first:
        return is_day_first
    row, match = next(iter(matches.items()))
    if not is_day_first and (match[2] == "." or (len(dates) == 1 and len(matches) == len(texts))):
        return True  # dots always mean day first, and for a single date the order is irrelevant
    raise InvalidTimeError(
        row,
        f"{format_value(texts[row])} may have the day or the month first; "
        f"say which with --time-format",
    )


def _infer_time_unit(times: Array, needs_scale: bool) -> str:
    """Return the unit in which all `times` are plausible timestamps, or else "s"."""
    for unit in ("s", "ms", "us", "ns"):
        timestamps = times * SECONDS_PER_UNIT[unit]
        is_plausible = (TIMESTAMP_RANGE[0] < timestamps) & (timestamps < TIMESTAMP_RANGE[1])
        if is_plausible.all():
            return unit
        if is_plausible.mean() > 0.5 and needs_scale:
            row = int(is_plausible.argmin())
            raise InvalidTimeError(
                row, f"{times[row]:.14g} is not a plausible time like the rest; or pass --time-unit"
            )
    min_day, max_day = SPREADSHEET_DAY_RANGE
    if needs_scale and min_day < times.min() and times.max() < max_day:
        raise InvalidTimeError(
            0,
            f"{times[0]:.11g} may be a date or seconds; set its unit with --time-unit "
            f"{SPREADSHEET_UNIT} or --time-unit s, or pass --time-format",
        )
    return "s"


def _convert_to_utc(
    local_times: Array, unit_ids: Array, zone: str | None, needs_scale: bool
) -> Array:
    """Convert wall-clock times. The row order resolves the hour that repeats when DST ends."""
    times = local_times.copy() if zone is None else _subtract_offsets(local_times, ZoneInfo(zone))
    order = np.argsort(unit_ids, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(unit_ids[order])) + 1):
        rows = rows[::-1] if (np.diff(local_times[rows]) < 0).sum() > len(rows) / 2 else rows
        if zone is None:
            _reject_dst_change(local_times, rows, needs_scale)
            continue
        for index in np.flatnonzero(np.isnan(times[rows])).tolist():
            row = rows.item(index)
            previous_time = times.item(rows[index - 1]) if index else -np.inf
            date = datetime.fromtimestamp(local_times[row], UTC).replace(tzinfo=ZoneInfo(zone))
            first, second = date.timestamp(), date.replace(fold=1).timestamp()
            # Equal times may be of different sensors. Only in an hourly log do they imply a fold.
            is_hourly = row > 1 and abs(local_times[row - 1] - local_times[row - 2]) >= HOUR_SECONDS
            is_fold = (
                row > 0 and first <= previous_time < second and (first < previous_time or is_hourly)
            )
            times[row] = second if is_fold else first
    return times


def _subtract_offsets(local_times: Array, zone: ZoneInfo) -> Array:
    """Return `local_times` in UTC, with NaN on the days when the offset of `zone` changes."""
    days, day_indices = np.unique(local_times // DAY_SECONDS, return_inverse=True)
    offsets = np.full(len(days), np.nan)
    for index, day_start in enumerate((days * DAY_SECONDS).tolist()):
        with suppress(ValueError, OverflowError):  # the first or the last representable day
            bounds = (
                datetime.fromtimestamp(day_start + x, UTC)
                for x in (-HOUR_SECONDS, DAY_SECONDS + 2 * HOUR_SECONDS)
            )
            before, after = (x.replace(tzinfo=zone).utcoffset() or timedelta() for x in bounds)
            offsets[index] = before.total_seconds() if before == after else np.nan
    return np.asarray(local_times - offsets[day_indices])


def _reject_dst_change(local_times: Array, rows: Array, needs_scale: bool) -> None:
    """Raise if the times of `rows`, which have no zone, appear to cross a DST change."""
    gaps = np.diff(local_times[rows])
    if len(gaps) < 2 or (gaps < 0).mean() > 1 / 3:  # skip the check for an unsorted file
        return
    median = np.median(gaps)
    jumps_back = (gaps > -HOUR_SECONDS) & (gaps < 0) | (gaps == 0) & (median == HOUR_SECONDS)
    jumps_forward = (
        needs_scale
        & (0 < median <= HOUR_SECONDS)
        & (abs(gaps - median - HOUR_SECONDS) < 0.1 * median)
    )
    for row in rows[1:][jumps_back | jumps_forward].tolist():
        date = datetime.fromtimestamp(local_times[row], UTC)
        is_change_day = date.month in DST_CHANGE_MONTHS and date.weekday() == SUNDAY
        if is_change_day and date.hour <= MAX_DST_CHANGE_HOUR + 1:
            raise InvalidTimeError(
                row,
                "the clocks seem to change here; give the time zone, as in "
                "--zone Europe/Brussels, or --zone UTC",
            )
