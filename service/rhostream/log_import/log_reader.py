"""Conversion of a log's rows to transitions.

Unless the log has next-state columns, a row's next state is the state of its unit's next row.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rhostream import limits
from rhostream.log_import.file_reader import FileReader, InvalidLogError
from rhostream.log_import.sensor_history import read_sensor_history
from rhostream.log_import.table import LogLayout, Table, read_table
from rhostream.settings.agents import AgentSettings
from rhostream.spaces.spaces import Spaces
from rhostream_agents.transitions import TERMINATED, TRUNCATED, Array, Transitions

MIN_OUTAGE_SAMPLE_SIZE = 4
MIN_REGULAR_FRACTION = 0.8
REGULAR_RELATIVE_TOLERANCE = 0.15
OUTAGE_TO_MEDIAN_RATIO = 1.75
OUTAGE_TO_LONG_GAP_RATIO = 20.0
LONG_GAP_QUANTILE = 0.9
OUTAGE_REASON = "across a gap in time that is taken for an outage (see --max-gap)"
LAST_ROW_REASON = "in a unit's last row (if episodes end there, pass --episodes)"


@dataclass(frozen=True)
class ParsedLog:
    transitions: Transitions
    unit: Array  # per transition, a checksum of the unit's name
    time: Array  # per transition; 0 if the log has no times
    row_count: int
    unit_count: int
    skip_messages: list[str]  # a message for each reason that steps were skipped
    is_sensor_history: bool = False  # if so, `time` is each transition's end
    inputs: Mapping[str, Array] = frozendict()  # by name, each transition's value for the formula


def read_log(
    path: Path, settings: AgentSettings, layout: LogLayout, on_progress: Callable[[float], None]
) -> ParsedLog:
    """Read a table of decisions or a sensor history. `on_progress` gets the fraction read."""
    try:
        reader = FileReader(path, layout.encoding, on_progress)
        if (history := read_sensor_history(reader, settings, layout)) is None:
            table = read_table(reader, settings.spaces, layout)
            return _build_transitions(table, settings.spaces, layout, reader.row_label)
    except InvalidLogError as error:
        raise InvalidLogError(f"{path}: {error}") from None
    transitions, end_times, row_count, skip_messages, inputs = history
    return ParsedLog(
        transitions=transitions,
        unit=np.zeros(len(end_times)),
        time=end_times,
        row_count=row_count,
        unit_count=1,
        skip_messages=skip_messages,
        is_sensor_history=True,
        inputs=inputs,
    )


def _build_transitions(
    table: Table, spaces: Spaces, layout: LogLayout, row_label: str
) -> ParsedLog:
    row_count = len(table.line_numbers)
    next_row = np.minimum(np.arange(row_count) + 1, row_count - 1)
    has_next = np.append(table.unit[:-1] == table.unit[1:], False)
    terminated = np.zeros(row_count, bool) if table.terminated is None else table.terminated > 0
    truncated = np.zeros(row_count, bool) if table.truncated is None else table.truncated > 0
    is_complete = ~np.isnan(table.action + (0 if table.reward is None else table.reward))
    if layout.units_are_episodes:  # a last row without an action holds only the terminal state
        precedes_terminal_state = has_next & ~has_next[next_row] & ~is_complete[next_row]
        terminated |= (~has_next & is_complete | precedes_terminal_state) & ~truncated
    continues = has_next & ~terminated & ~truncated
    gaps = np.zeros(row_count) if table.time is None else table.time[next_row] - table.time
    _reject_duplicate_times(table, gaps, continues, layout, row_label)
    is_outage = continues & _detect_outages(gaps, table.action, continues, layout.max_gap_seconds)
    continues &= ~is_outage

    has_outcome = continues | terminated
    if table.next_state is None:
        uses_next_row = continues | terminated & has_next & ~is_complete[next_row]
        next_state = np.where(uses_next_row[:, None], table.state[next_row], table.state)
    else:
        # Only a measured duration needs the next row.
        has_outcome |= not layout.duration_unit_seconds
        is_missing = terminated[:, None] & np.isnan(table.next_state)
        next_state = np.where(is_missing, table.state, table.next_state)
    has_readings = ~np.isnan(table.state + next_state).any(axis=1)
    rows = np.flatnonzero(has_outcome & is_complete & has_readings)
    if not len(rows):
        raise InvalidLogError("it holds no transition, which needs two complete rows of one unit")

    duration = np.ones(row_count)
    if layout.duration_unit_seconds:
        median_gap = np.median(gaps[continues]) if continues.any() else layout.duration_unit_seconds
        duration = np.where(continues, gaps, median_gap) / layout.duration_unit_seconds
    elif table.duration is not None:
        duration = np.nan_to_num(table.duration, nan=1.0)
    min_duration, max_duration = limits.DURATION_RANGE
    for row in rows[(duration[rows] < min_duration) | (duration[rows] > max_duration)][:1]:
        raise InvalidLogError(
            f"{row_label} {table.line_numbers[row]:.0f}: no usable time passes after it"
        )
    is_contiguous = np.append(np.diff(rows) == 1, False) & continues[rows]
    is_contiguous &= (next_state[rows] == table.state[next_row[rows]]).all(axis=1)
    transitions = Transitions.from_columns(
        state=table.state[rows],
        action=table.action[rows],
        reward=np.zeros(len(rows)) if table.reward is None else table.reward[rows],
        next_state=next_state[rows],
        flags=np.where(terminated[rows], TERMINATED, np.where(is_contiguous, 0, TRUNCATED)),
        duration=duration[rows],
    )
    spaces.compute_rewards(transitions, np.full(len(rows), table.reward is None))

    is_step = has_next | (table.next_state is not None)
    masks_by_reason = {
        "with a reading missing": has_outcome & is_complete & ~has_readings,
        "without an action or a reward": has_outcome & ~is_complete & is_step,
        OUTAGE_REASON: is_outage & ~has_outcome,
        LAST_ROW_REASON: ~has_outcome & is_complete & ~is_step & bool(layout.unit_column),
    }
    skip_messages = [
        f"{mask.sum():,} {reason}, first in {row_label} {table.line_numbers[mask].min():.0f}."
        for reason, mask in masks_by_reason.items()
        if mask.any()
    ]
    if table.untimed_row_count:
        skip_messages.append(f"{table.untimed_row_count:,} without a time.")
    checksums = np.array([zlib.crc32(name.encode(errors="replace")) for name in table.unit_names])
    unit = table.unit[rows].astype(int)
    return ParsedLog(
        transitions=transitions,
        unit=checksums[unit],
        time=np.zeros(len(rows)) if table.time is None else table.time[rows],
        row_count=row_count + table.untimed_row_count,
        unit_count=int(np.count_nonzero(np.diff(unit))) + 1,
        skip_messages=skip_messages,
    )


def _reject_duplicate_times(
    table: Table, gaps: Array, continues: Array, layout: LogLayout, row_label: str
) -> None:
    """Raise if two consecutive rows are identical, or if most steps take no time."""
    if table.time is None or table.next_state is not None:
        return
    if not len(tied_rows := np.flatnonzero(continues & (gaps == 0))):
        return
    rewards = [] if table.reward is None else [table.reward]
    cells = np.column_stack([table.state, table.action, *rewards])
    duplicate_rows = tied_rows[(cells[tied_rows] == cells[tied_rows + 1]).all(axis=1)]
    for row in (tied_rows if len(tied_rows) > continues.sum() / 2 else duplicate_rows)[:1]:
        first_line, second_line = table.line_numbers[row : row + 2]
        raise InvalidLogError(
            f"{row_label}s {first_line:.0f} and {second_line:.0f} have the same "
            f"{layout.time_column!r}. If they are of different units, name those with --by; if one "
            "is a copy, remove it; if the rows are in order as they stand, leave out --time."
        )


def _detect_outages(gaps: Array, action: Array, continues: Array, max_gap: float | None) -> Array:
    """Return a mask of the gaps that are outages.

    Without `max_gap`, each action gets a separate threshold, because actions differ in duration.
    It is a multiple of the median if the gaps are regular, and otherwise of `LONG_GAP_QUANTILE`.
    """
    if max_gap is not None:
        return np.asarray(gaps > max_gap)
    is_outage = np.zeros(len(gaps), bool)
    for mask in (continues & (action == value) for value in np.unique(action[continues])):
        has_enough_gaps = mask.sum() >= MIN_OUTAGE_SAMPLE_SIZE
        sample = gaps[mask if has_enough_gaps else continues]
        if sample.size < MIN_OUTAGE_SAMPLE_SIZE or not sample.any():
            continue
        median = np.median(sample)
        regular_fraction = (abs(sample - median) < REGULAR_RELATIVE_TOLERANCE * median).mean()
        if has_enough_gaps and regular_fraction >= MIN_REGULAR_FRACTION:
            threshold = OUTAGE_TO_MEDIAN_RATIO * median
        else:
            long_gap = np.quantile(sample[sample > 0], LONG_GAP_QUANTILE, method="lower")
            threshold = OUTAGE_TO_LONG_GAP_RATIO * long_gap
        is_outage |= mask & (gaps > threshold)
    return is_outage
