"""The migration from format 2 to format 3.

Format 3 only appends fields, and a field whose default suits old data needs no step here. Log
entries are not converted: they carry no version and stay in the store as the history, so format 3
must decode the entries of format 2.

To add a step, write a function that changes the snapshot in place, and append it to `STEPS`.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from typing import Any

type PlainSnapshot = dict[str, Any]
type HistoryReader = Callable[[], Iterable[list[Any]]]  # yields the entries before the snapshot

ENTRY_EVENTS_INDEX = 4
TICK_EVENT_TAG = 4
BOUND_SYSTEM_LOG = ""  # the log name of the system that an agent is bound to
MAX_INTERVALS = 10_000
MERGE_TOLERANCE_STEPS = 1e-3
UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ms|s|min|m|h|d)", re.ASCII | re.IGNORECASE)


def _parse_step_seconds(snapshot: PlainSnapshot) -> float | None:
    """Return the setting `every` in seconds, or None if the agent is not bound to topics."""
    if (duration_text := snapshot["settings"].get("every")) is None:
        return None
    parts = DURATION_PART.findall(duration_text)
    return sum(float(count) * UNIT_SECONDS[unit.lower()] for count, unit in parts)


def _add_step_length(snapshot: PlainSnapshot, read_history: HistoryReader) -> None:
    """Record the current step length for all of the history, since format 2 stored no other."""
    for epoch in snapshot["history"]["eras"]:
        epoch["every"] = _parse_step_seconds(snapshot)


def _add_step_index(snapshot: PlainSnapshot, read_history: HistoryReader) -> None:
    """Record the time that a bound agent's ticks cover, so that `replay` skips those steps."""
    if (step_seconds := _parse_step_seconds(snapshot)) is None:
        return
    bounds: list[float] = []  # start, end, start, end ...
    for entry in read_history():
        for tag, _source, row_count, *fields in entry[ENTRY_EVENTS_INDEX]:
            if tag == TICK_EVENT_TAG and row_count:
                tick_time = fields[0][0]
                _merge_interval(bounds, tick_time - step_seconds, tick_time, step_seconds)
    intervals = {BOUND_SYSTEM_LOG: bounds} if bounds else {}
    snapshot["step_index"] = {"intervals": intervals, "segments": {}}


def _merge_interval(bounds: list[float], start: float, end: float, step_seconds: float) -> None:
    start_index = bisect_left(bounds, start - MERGE_TOLERANCE_STEPS * step_seconds)
    end_index = bisect_right(bounds, end + MERGE_TOLERANCE_STEPS * step_seconds)
    # An odd index lies within an interval, which then absorbs that end.
    bounds[start_index:end_index] = [start] * (start_index % 2 == 0) + [end] * (end_index % 2 == 0)
    if len(bounds) > 2 * MAX_INTERVALS:
        del bounds[1:3]


STEPS = (_add_step_length, _add_step_index)


def migrate_snapshot(snapshot: PlainSnapshot, read_history: HistoryReader) -> PlainSnapshot:
    """Convert `snapshot` to format 3 in place, and return it."""
    for apply_step in STEPS:
        apply_step(snapshot, read_history)
    return snapshot
