"""An index of pending states, for matching an observed state that may have been rounded."""

from collections.abc import Iterator, Sequence

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.transitions import Array, State

MIN_CAPACITY = 64
MAX_UNSORTED_ROWS = 256
MAX_ROUNDING_MULTIPLE = 5  # a reading may be rounded to a multiple of 5 in its last digit


def get_rounding_step(value: float) -> float:
    """Return the place value of the last non-zero digit, at float32 precision: 0.1 for 20.4."""
    digits, _, exponent = f"{abs(value):.6e}".partition("e")
    decimals = len(digits.rstrip("0")) - 2
    return 10.0 ** (int(exponent) - decimals)


def _get_tolerance(field: Field, value: float) -> float:
    if field.is_integer:
        return 0.0
    step = get_rounding_step(value)
    binary_step = 1 / float(value).as_integer_ratio()[1]  # such as 0.25
    return max(step, MAX_ROUNDING_MULTIPLE * min(step, 1.0), binary_step)


class NearestStateIndex:
    """States with an id and an action, sorted by one field so that a query reads only a slice."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._periods = [(i, f.high) for i, f in enumerate(fields) if f.kind == FieldKind.PERIODIC]
        self._states, self._tolerances = np.empty((2, MIN_CAPACITY, len(fields)))
        self._ids, self._actions = np.empty((2, MIN_CAPACITY), np.int64)
        self._removed_ids: set[int] = set()
        self._row_count = self._sorted_count = 0
        self._sort_axis = 0
        self._sort_keys = np.empty(0)
        self._max_tolerance = 0.0

    def add_state(self, state_id: int, state: State, action: int) -> None:
        if self._row_count == len(self._ids):
            self._sort_rows()
        row = self._row_count
        self._row_count += 1
        self._states[row] = state
        self._tolerances[row] = self._get_tolerances(state)
        self._ids[row] = state_id
        self._actions[row] = action

    def remove_state(self, state_id: int) -> None:
        self._removed_ids.add(state_id)

    def find_ids(self, state: State, action: int, scales: Sequence[float]) -> Iterator[int]:
        """Yield the ids within rounding error: matches of `action` first, then by distance and id.

        `scales` is the unit of distance for each field.
        """
        is_stale = len(self._removed_ids) > max(self._row_count // 2, MIN_CAPACITY)
        if is_stale or self._row_count - self._sorted_count > MAX_UNSORTED_ROWS:
            self._sort_rows()
        tolerances = self._get_tolerances(state)
        rows = self._get_candidate_rows(state, tolerances[self._sort_axis])
        distances = abs(self._states.take(rows, axis=0) - state)
        for index, period in self._periods:
            distances[:, index] = abs((distances[:, index] + period / 2) % period - period / 2)
        is_near = distances <= np.maximum(self._tolerances.take(rows, axis=0), tolerances)
        near_indices = np.flatnonzero(is_near.all(axis=1))
        rows = rows[near_indices]
        squares = ((distances[near_indices] / scales) ** 2).sum(axis=1)
        ids = self._ids[rows]
        for state_id in map(int, ids[np.lexsort((ids, squares, self._actions[rows] != action))]):
            if state_id not in self._removed_ids:
                yield state_id

    def _get_tolerances(self, state: State) -> list[float]:
        return list(map(_get_tolerance, self._fields, state, strict=True))

    def _get_candidate_rows(self, state: State, tolerance: float) -> Array:
        if self._fields[self._sort_axis].kind == FieldKind.PERIODIC:
            return np.arange(self._row_count)
        radius = 2 * max(tolerance, self._max_tolerance)
        start = self._sort_keys.searchsorted(state[self._sort_axis] - radius, "left")
        end = self._sort_keys.searchsorted(state[self._sort_axis] + radius, "right")
        return np.append(np.arange(start, end), np.arange(self._sorted_count, self._row_count))

    def _sort_rows(self) -> None:
        """Drop removed rows, sort by the most selective field, and reserve capacity."""
        rows = np.flatnonzero(~np.isin(self._ids[: self._row_count], list(self._removed_ids)))
        if len(rows):
            tolerances = self._tolerances[rows].max(axis=0)
            selectivity = np.ptp(self._states[rows], axis=0) / np.where(tolerances, tolerances, 1)
            selectivity[[index for index, _ in self._periods]] = -1
            self._sort_axis = int(selectivity.argmax())
            self._max_tolerance = float(tolerances[self._sort_axis])
            rows = rows[self._states[rows, self._sort_axis].argsort()]
        self._row_count = self._sorted_count = len(rows)
        padded_rows = np.pad(rows, (0, max(len(rows), MIN_CAPACITY)))
        self._states = self._states[padded_rows]
        self._tolerances = self._tolerances[padded_rows]
        self._ids = self._ids[padded_rows]
        self._actions = self._actions[padded_rows]
        self._sort_keys = self._states[: len(rows), self._sort_axis].copy()
        self._removed_ids.clear()
