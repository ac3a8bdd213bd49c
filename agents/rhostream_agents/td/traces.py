"""Sparse eligibility traces, one per stream. Their values include the step sizes."""

from typing import Annotated, NamedTuple

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit, jit_inline
from rhostream_agents.schemas import Schema
from rhostream_agents.td.weights import Weights, add_to_cell
from rhostream_agents.transitions import Array

# An entry is pruned below PRUNING_RATIO times the current step's largest increment.
PRUNING_RATIO = 0.01
TEXTBOOK_PRUNING_RATIO = 1e-12


class StoredTrace(Schema):
    cells: Annotated[Array, ArraySpec(np.int64, "count")]  # row * columns + column
    z: Annotated[Array, ArraySpec(np.float64, "count")]


_EMPTY_TRACE = StoredTrace(np.zeros(0, np.int64), np.zeros(0))


class Trace(NamedTuple):
    """The active trace, as a sparse set with capacity for every cell."""

    cells: Array
    z: Array
    size: Array  # one element: the number of entries
    positions: Array  # for each cell of the weights: 1 + its index in `cells`, or 0
    is_accumulating: bool  # False for a replacing trace
    pruning_ratio: float


class Traces:
    """The active stream's trace, and compact copies of the other streams' traces."""

    def __init__(self, cell_count: int, *, is_accumulating: bool, is_textbook: bool) -> None:
        self._inactive: dict[int, StoredTrace] = {}
        self._active_stream = 0
        self.active = Trace(
            cells=np.empty(cell_count, np.int64),
            z=np.empty(cell_count),
            size=np.zeros(1, np.int64),
            positions=np.zeros(cell_count, np.int32),
            is_accumulating=is_accumulating,
            pruning_ratio=TEXTBOOK_PRUNING_RATIO if is_textbook else PRUNING_RATIO,
        )

    def select_stream(self, stream: int) -> None:
        if stream != self._active_stream:
            self._inactive.update(self._copy_active())
            self._activate_stream(stream)

    def get_state(self) -> dict[int, StoredTrace]:
        return self._inactive | self._copy_active()

    def load_state(self, traces: dict[int, StoredTrace]) -> None:
        self._inactive = dict(traces)
        self._activate_stream(self._active_stream)

    def _copy_active(self) -> dict[int, StoredTrace]:
        size = self.active.size.item()
        copy = StoredTrace(self.active.cells[:size].copy(), self.active.z[:size].copy())
        return {self._active_stream: copy} if size else {}

    def _activate_stream(self, stream: int) -> None:
        self._active_stream = stream
        trace = self._inactive.pop(stream, _EMPTY_TRACE)
        _load_trace(self.active, trace.cells, trace.z)


@jit
def _load_trace(trace: Trace, cells: Array, z: Array) -> None:
    clear_trace(trace)
    for n in range(len(cells)):
        add_to_trace(trace, cells[n], z[n])


@jit_inline
def clear_trace(trace: Trace) -> None:
    for n in range(trace.size[0]):
        trace.positions[trace.cells[n]] = 0
    trace.size[0] = 0


@jit_inline
def add_to_trace(trace: Trace, cell: int, increment: float) -> None:
    """z += increment, or z = increment in a replacing trace."""
    n = trace.positions[cell]
    if n:
        trace.z[n - 1] = trace.z[n - 1] + increment if trace.is_accumulating else increment
    else:
        size = trace.size[0]
        trace.cells[size], trace.z[size] = cell, increment
        trace.positions[cell] = trace.size[0] = size + 1


@jit_inline
def apply_trace(trace: Trace, q: Weights, error: float, decay: float, max_increment: float) -> None:
    """weights += error * z;  z *= decay."""
    threshold = trace.pruning_ratio * (max_increment or 1.0) if decay else np.inf
    weights = q.cells.flat
    size = np.uint64(0)  # numba skips the check for a negative index if it is unsigned
    for n in range(trace.size[0]):
        cell, z = np.uint64(trace.cells[n]), trace.z[n]
        weights[cell] = add_to_cell(weights[cell], z * error)
        # A pruned entry is written and then overwritten, since a branch would be mispredicted.
        trace.cells[size], trace.z[size] = cell, z * decay
        is_retained = np.uint64(abs(z) > threshold)
        size += is_retained
        trace.positions[cell] = size * is_retained
    trace.size[0] = size
