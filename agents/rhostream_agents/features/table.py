"""Tabular encoding: one row for each state, in row-major order."""

import math
from collections.abc import Sequence

import numpy as np

from rhostream_agents.features.fields import Field
from rhostream_agents.transitions import Array, State

# Within these limits, comparing with every edge is several times faster than binary search.
MAX_LINEAR_SEARCH_EDGES = 64
MIN_LINEAR_SEARCH_VALUES = 2000


class Table:
    """Encodes each state as one row index. An out-of-range reading is clamped to the end bin."""

    active_count = 1

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        sizes = [field.size for field in fields]
        self.row_count = math.prod(sizes)
        self._strides = [math.prod(sizes[index + 1 :]) for index in range(len(fields))]
        self._stride_column = np.array(self._strides, float)[:, None]
        self._lower_bounds = np.array([field.low for field in fields], float)
        self._inner_edges = {
            index: np.array(field.edges[1:-1])
            for index, field in enumerate(fields)
            if not field.is_discrete
        }
        self._is_identity = len(fields) == 1 and fields[0].is_discrete and fields[0].low == 0

    def encode(self, states: Array) -> Array:
        """Return the row of each state, as states x 1."""
        if self._is_identity:
            return states.astype(np.int64)
        bins = states - self._lower_bounds
        for index, edges in self._inner_edges.items():
            bins[:, index] = _find_bins(edges, self.fields[index].wrap_values(states[:, index]))
        rows: Array = bins.dot(self._stride_column).astype(np.int64)
        return rows

    def active(self, state: State) -> list[int]:
        """Return the row of one state, without NumPy's overhead, for action selection."""
        if self._is_identity:
            return [int(state[0])]
        row = 0
        for index, field in enumerate(self.fields):
            if index in self._inner_edges:
                bin_index = field.find_bin(state[index])
            else:
                bin_index = int(state[index] - field.low)
            row = row * field.size + bin_index
        return [row]

    def get_bin_centers(self, rows: Array) -> Array:
        """Return the state at the center of each of `rows`."""
        if self._is_identity:
            return rows.astype(float)[:, None]
        fields_and_strides = zip(self.fields, self._strides, strict=True)
        values = [
            field.get_bin_centers(rows // stride % field.size + 0.0)
            for field, stride in fields_and_strides
        ]
        return np.column_stack(values)


def _find_bins(edges: Array, values: Array) -> Array:
    """Return the number of `edges` at or below each of `values`."""
    if len(edges) > MAX_LINEAR_SEARCH_EDGES or len(values) < MIN_LINEAR_SEARCH_VALUES:
        return edges.searchsorted(values, "right")
    is_below = np.ascontiguousarray(values) < edges[:, None]
    return np.asarray(len(edges) - is_below.view(np.uint8).sum(axis=0, dtype=np.uint8))
