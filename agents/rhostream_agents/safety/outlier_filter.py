"""A filter that keeps an isolated outlier in a reward, duration or reading from the learner.

An outlier lies far outside the range of all earlier values. Its transition is quarantined. If a
similar outlier follows, the value is confirmed, and both transitions are learned. A sensor's
error code is never confirmed, however often it recurs.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.error_codes import ERROR_CODES
from rhostream_agents.features.fields import FieldKind
from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import FIRST, TERMINATED, Array, Transitions

WARM_UP_TRANSITIONS = 32  # the first transitions, which are screened together once all have arrived
# An outlier's distance from the accepted range, as a multiple of the range's width.
REWARD_THRESHOLD = 25.0
TERMINAL_REWARD_THRESHOLD = 1000.0  # terminal rewards are often far larger than step rewards
READING_THRESHOLD = 10.0
DURATION_THRESHOLD = 100.0  # the range of durations starts at 0
MAX_DISTANCE_RATIO = 4.0  # two outliers confirm each other up to this ratio of distances
MAX_QUARANTINED = 32
# A fleet's sources pause together, so their pauses within MAX_EVENT_TRANSITIONS are one event.
MAX_EVENT_TRANSITIONS = 1000

# The screened columns.
REWARD_COLUMN = 0
DURATION_COLUMN = 1
FIRST_FIELD_COLUMN = 2  # one column for each field


class Outlier(Schema):
    column: int
    value: float
    row_number: int = msgspec.field(name="number")  # counted over all of the agent's transitions
    transitions: Transitions  # a reading occurs in two: as the next state, then as the state

    def is_separate_event(self, row: Transitions, row_number: int) -> bool:
        is_same_stream = self.transitions.stream.item(0) == row.stream.item(0)
        return bool(is_same_stream or row_number > self.row_number + MAX_EVENT_TRANSITIONS)


class OutlierFilter(Schema):
    """The accepted range of each column, and the quarantined outliers.

    Its methods take the `thresholds` that `get_outlier_thresholds` returns.
    """

    accepted_count: int = msgspec.field(name="seen")
    # The minimum and the maximum accepted value of each column.
    bounds: Annotated[Array, ArraySpec(np.float64, 2, "fields + 2")] = msgspec.field(name="ends")
    quarantine: list[Outlier] = msgspec.field(name="held")
    outlier_count: int = msgspec.field(name="count")  # unconfirmed outliers only

    @classmethod
    def create_empty(cls, problem: Problem) -> OutlierFilter:
        bounds = np.outer([np.inf, -np.inf], np.ones(FIRST_FIELD_COLUMN + len(problem.fields)))
        bounds[0, DURATION_COLUMN] = 0
        return cls(accepted_count=0, bounds=bounds, quarantine=[], outlier_count=0)

    @classmethod
    def from_warm_up(cls, rows: Transitions, thresholds: Array) -> OutlierFilter | None:
        """Return a filter for relearning the warm-up `rows`, or None if they have no outlier."""
        if len(rows) < WARM_UP_TRANSITIONS // 2:
            return None
        # Every state that is not flagged FIRST also occurs in `next_state`.
        initial_states = rows.state[rows.find_flagged_rows(FIRST)]
        outcomes = np.column_stack([rows.reward, rows.duration])
        padding = np.tile(np.median(outcomes, axis=0), (len(initial_states), 1))
        states = np.vstack([rows.next_state, initial_states])
        values = np.sort(np.hstack([np.vstack([outcomes, padding]), states]), axis=0)
        values[:2, DURATION_COLUMN] = 0
        extremes, trimmed_extremes = values[[0, -1]], values[[1, -2]]
        is_outlier = abs(extremes - trimmed_extremes) > thresholds * _get_widths(*trimmed_extremes)
        if not is_outlier.any():
            return None
        bounds = np.where(is_outlier, trimmed_extremes, extremes)
        return cls(
            accepted_count=WARM_UP_TRANSITIONS, bounds=bounds, quarantine=[], outlier_count=0
        )

    @property
    def field_ranges(self) -> Array:
        """The minimum and the maximum accepted value of each field, as fields x 2."""
        return self.bounds[:, FIRST_FIELD_COLUMN:].T

    def accept_rows(self, rows: Transitions, start: int, thresholds: Array) -> int:
        """Accept `rows` from `start`, and return the index of the first outlier or `len(rows)`."""
        screening_start = WARM_UP_TRANSITIONS - self.accepted_count + start
        end = self._extend_bounds(rows, start, screening_start, thresholds)
        self.accepted_count += end - start
        return end

    def handle_outlier(
        self, row: Transitions, row_number: int, thresholds: Array
    ) -> list[Transitions]:
        """Quarantine the outlier in `row`, or confirm it and return the transitions to learn."""
        low, high = self.bounds
        widths = _get_widths(low, high)
        outcome = row.reward.item(), row.duration.item()
        values = np.array([[*outcome, *row.next_state[0]], [*outcome, *row.state[0]]])
        is_outlier = np.maximum(low - values, values - high) > thresholds * widths
        # Prefer a reading or duration to the reward, which may have been computed from it.
        is_in_state, column = max(
            np.argwhere(is_outlier).tolist(), key=lambda cell: (cell[1] > REWARD_COLUMN, -cell[0])
        )
        value = values.item(is_in_state, column)
        distance = value - high[column]
        matches = [
            other
            for other in self.quarantine
            if other.column == column
            and 1 / MAX_DISTANCE_RATIO
            <= (other.value - high[column]) / distance
            <= MAX_DISTANCE_RATIO
        ]
        if column == DURATION_COLUMN:
            matches = [other for other in matches if other.is_separate_event(row, row_number)]
        if is_in_state and matches:
            last = matches[-1]
            if last.value == value and len(last.transitions) == 1:  # the same reading again
                last.transitions = Transitions.from_batches([last.transitions, row])
                return []
        if column >= FIRST_FIELD_COLUMN:
            matches = [other for other in matches if not ERROR_CODES & {value, other.value}]
        is_terminal_reward = (
            column == REWARD_COLUMN
            and row.has_flag(TERMINATED)
            and abs(distance) <= TERMINAL_REWARD_THRESHOLD * widths[REWARD_COLUMN]
        )
        if not (matches or is_terminal_reward):
            outlier = Outlier(column, value, row_number, row)
            self.quarantine = [*self.quarantine[1 - MAX_QUARANTINED :], outlier]
            self.outlier_count += 1
            return []
        self.quarantine = [other for other in self.quarantine if other not in matches]
        self.outlier_count -= len(matches)
        batches = [*(other.transitions for other in matches), row]
        for batch in batches:
            self._extend_bounds(batch, 0, len(batch), thresholds)
        return batches

    def _extend_bounds(
        self, rows: Transitions, start: int, screening_start: int, thresholds: Array
    ) -> int:
        return _scan_rows(
            rows.reward,
            rows.duration,
            rows.state,
            rows.next_state,
            start,
            screening_start,
            thresholds,
            self.bounds,
        )


def get_outlier_thresholds(problem: Problem) -> Array:
    """Return each column's threshold, which is infinite for a bounded or periodic field."""
    is_exempt = [field.is_bounded or field.kind == FieldKind.PERIODIC for field in problem.fields]
    field_thresholds = np.where(is_exempt, np.inf, READING_THRESHOLD)
    return np.append([REWARD_THRESHOLD, DURATION_THRESHOLD], field_thresholds)


def _get_widths(low: Array, high: Array) -> Array:
    """Return `high - low`. A constant column gets its magnitude, or infinity if that is 0."""
    return np.where(high > low, high - low, np.where(high, abs(high), np.inf))


class _Columns(NamedTuple):
    reward: Array
    duration: Array
    state: Array
    next_state: Array


@jit_inline
def _get_extremes(columns: _Columns, t: int, column: int) -> tuple[float, float]:
    """Return the minimum and the maximum of `column` in row `t`."""
    if column < FIRST_FIELD_COLUMN:
        value = columns.reward[t] if column == REWARD_COLUMN else columns.duration[t]
        return value, value
    value = columns.state[t, column - FIRST_FIELD_COLUMN]
    next_value = columns.next_state[t, column - FIRST_FIELD_COLUMN]
    return min(value, next_value), max(value, next_value)


@jit
def _scan_rows(
    reward: Array,
    duration: Array,
    state: Array,
    next_state: Array,
    start: int,
    screening_start: int,
    thresholds: Array,
    bounds: Array,
) -> int:
    """Widen `bounds` up to the first outlier at or after `screening_start`; return its index."""
    columns = _Columns(reward, duration, state, next_state)
    for t in range(start, len(reward)):
        is_outside = False
        for column in range(len(thresholds)):
            row_min, row_max = _get_extremes(columns, t, column)
            low, high = bounds[0, column], bounds[1, column]
            distance = max(low - row_min, row_max - high)
            if distance > 0:
                is_outside = True
                width = high - low if high > low else abs(high)
                if t >= screening_start and width > 0 and distance > thresholds[column] * width:
                    return t
        for column in range(len(thresholds) if is_outside else 0):
            row_min, row_max = _get_extremes(columns, t, column)
            bounds[0, column] = min(bounds[0, column], row_min)
            bounds[1, column] = max(bounds[1, column], row_max)
    return len(reward)
