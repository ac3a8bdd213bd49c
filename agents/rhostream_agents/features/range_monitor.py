"""Detection of readings that no longer match the ranges that their bins were fitted to.

The monitor probes a fixed subset of each window of transitions. A refit needs a long streak of
consecutive windows that show the same mismatch, so outliers and short seasons cause none.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.features.discretization import FIT_SCHEDULE, fit_ranges, widen_range
from rhostream_agents.features.fields import Field
from rhostream_agents.problem import Ranges
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transitions, append_batch

WINDOW_STEPS = 1000
PROBE_COUNT = 64
# Irregular offsets, because a fixed stride would alias with sources that report in turn.
_OFFSETS = np.sort((np.arange(PROBE_COUNT) ** 2 * math.sqrt(2) % 1 * WINDOW_STEPS).astype(np.int64))
_OFFSET_LIST: list[int] = _OFFSETS.tolist()
TRIMMED_FRACTION = 0.1  # dropped from each end of a window's sorted probes
MARGIN_FRACTION = 0.05  # a range is padded by this fraction of its width at each end
MAX_OUTSIDE_FRACTION = 0.25  # a window with more probes outside the padded range is out of range
NARROW_FRACTION = 1 / 6  # a window is narrow if it spans a smaller fraction of the range
MIN_ZOOM = 2  # factor by which a refit to narrow readings must shrink the range
DRIFT_RATIO = 2  # streak width over window width, above which the readings are drifting
# Streak lengths in windows. Any season that the initial fit covered is shorter than NARROW_WINDOWS.
RETURN_WINDOWS = 2  # before an archived learner may be restored
OUTSIDE_WINDOWS = 16
NARROW_WINDOWS = 2 * math.ceil(FIT_SCHEDULE[-1] / WINDOW_STEPS)
SKIPPED_WINDOWS = 3  # after a window without a mismatch, to keep batch learning fast
BUFFERED_WINDOWS = 8  # the last windows of a streak, which the new learner is trained on
MAX_BUFFERED_ROWS = 2 * BUFFERED_WINDOWS * WINDOW_STEPS  # including unrewarded rows


class Streak(Schema):
    """Consecutive windows in which one field is out of range, or narrow."""

    is_outside: bool
    window_count: int
    low: float  # bounds of the trimmed probes
    high: float
    last_width: float

    @classmethod
    def create_empty(cls, is_outside: bool = False) -> Streak:
        return cls(is_outside, int(is_outside), math.inf, -math.inf, 0.0)

    @property
    def remaining_windows(self) -> int:
        return (OUTSIDE_WINDOWS if self.is_outside else NARROW_WINDOWS) - self.window_count

    def add_window(self, field: Field, readings: list[float]) -> Streak:
        """Return the streak after a window with these sorted `readings`."""
        trim_count = int(TRIMMED_FRACTION * len(readings))
        low, high = readings[trim_count], readings[-1 - trim_count]
        is_outside = _get_outside_fraction(readings, field.low, field.high) > MAX_OUTSIDE_FRACTION
        bounds = min(self.low, low), max(self.high, high)
        is_narrow = bounds[1] - bounds[0] < NARROW_FRACTION * (field.high - field.low)
        if is_outside == self.is_outside and (is_outside or is_narrow):
            return Streak(is_outside, self.window_count + 1, *bounds, high - low)
        # The first window has no bounds, because it may contain readings from before the change.
        return Streak.create_empty(is_outside)

    def fit_range(self, field: Field, readings: Array) -> tuple[float, float] | None:
        """Return the new range for `field`, or None if `readings` do not confirm the mismatch."""
        low, high = fit_ranges([field], readings[:, None])[field.name]
        low, high = min(low, self.low), max(high, self.high)
        if not self.is_outside:
            is_finer = MIN_ZOOM * (high - low) <= field.high - field.low
            return widen_range(field, low, high) if is_finer and self.high > self.low else None
        is_adjacent = max(low - field.high, field.low - high) < high - low
        if is_adjacent and self.high - self.low > DRIFT_RATIO * self.last_width:
            # Headroom makes the number of refits logarithmic in the distance drifted.
            headroom = (max(high, field.high) - min(low, field.low)) / 2
            low = low - headroom if low < field.low else field.low
            high = high + headroom if high > field.high else field.high
        return widen_range(field, low, high)


class RangeMonitor(Schema):
    position: int  # transitions in the current window
    probes: Annotated[Array, ArraySpec(np.float64, PROBE_COUNT, "fields")]
    streaks: list[Streak]  # by field
    buffer: list[Transitions] | None  # None unless a streak is near its end
    buffered_rows: int
    windows_to_skip: int

    @classmethod
    def create_empty(cls, field_count: int) -> RangeMonitor:
        streaks = [Streak.create_empty() for _ in range(field_count)]
        probes = np.zeros((PROBE_COUNT, field_count))
        return cls(0, probes, streaks, buffer=None, buffered_rows=0, windows_to_skip=0)

    def add_probes(self, states: Array) -> None:
        if self.windows_to_skip:
            return
        start = self.position
        self.position += len(states)
        first, last = bisect_left(_OFFSET_LIST, start), bisect_left(_OFFSET_LIST, self.position)
        if first < last:
            self.probes[first:last] = states.take(_OFFSETS[first:last] - start, axis=0)

    def buffer_rows(self, rows: Transitions) -> None:
        if self.buffer is not None and self.buffered_rows < MAX_BUFFERED_ROWS:
            row_count = min(len(rows), MAX_BUFFERED_ROWS - self.buffered_rows)
            append_batch(self.buffer, rows[np.arange(row_count)])  # a copy, not a view
            self.buffered_rows += row_count

    def join_buffer(self) -> Transitions | None:
        """Return the buffer as one batch, which also makes its stored form batch-independent."""
        if not self.buffer:
            return None
        self.buffer = [Transitions.from_batches(self.buffer)]
        return self.buffer[0]

    def close_window(self, fields: Sequence[Field], may_skip: bool) -> dict[str, list[float]]:
        """Advance the streaks, and return each fitted field's sorted probes if there are enough."""
        if self.windows_to_skip:
            self.windows_to_skip -= 1
            return {}
        probe_count = bisect_left(_OFFSET_LIST, self.position)
        self.position = 0
        if probe_count < PROBE_COUNT // 2:
            return {}
        columns = np.sort(self.probes[:probe_count].T).tolist()
        readings = {}
        for index, field in enumerate(fields):
            if field.is_open_ended:
                readings[field.name] = columns[index]
                self.streaks[index] = self.streaks[index].add_window(field, columns[index])
        if all(streak.remaining_windows > BUFFERED_WINDOWS for streak in self.streaks):
            self.buffer = None
            self.buffered_rows = 0
        elif self.buffer is None:
            self.buffer = []
        if may_skip and not any(streak.window_count for streak in self.streaks):
            self.windows_to_skip = SKIPPED_WINDOWS
        return readings

    @property
    def has_left_range(self) -> bool:
        return any(s.is_outside and s.window_count >= RETURN_WINDOWS for s in self.streaks)

    def propose_ranges(self, fields: Sequence[Field]) -> Ranges:
        """Return new ranges for the mismatched fields, once a streak is complete."""
        if all(streak.remaining_windows > 0 for streak in self.streaks):
            return {}
        rows = self.join_buffer()
        ranges = {}
        for index, (field, streak) in enumerate(zip(fields, self.streaks, strict=True)):
            # Fields that moved together may be detected a few windows apart.
            if rows and streak.remaining_windows <= BUFFERED_WINDOWS // 2:
                if bounds := streak.fit_range(field, rows.state[:, index]):
                    ranges[field.name] = bounds
                self.streaks[index] = Streak.create_empty()
        return ranges


def covers_readings(ranges: Ranges, readings: dict[str, list[float]]) -> bool:
    return all(
        _get_outside_fraction(values, *ranges[name]) <= MAX_OUTSIDE_FRACTION / 2
        for name, values in readings.items()
    )


def _get_outside_fraction(sorted_readings: list[float], low: float, high: float) -> float:
    margin = MARGIN_FRACTION * (high - low)
    start = bisect_left(sorted_readings, low - margin)
    end = bisect_left(sorted_readings, high + margin)
    return 1 - (end - start) / len(sorted_readings)
