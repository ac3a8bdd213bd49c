"""Simplex (Kuhn) interpolation of many states on a grid, as a sparse matrix."""

import numpy as np
from scipy.sparse import csr_array

from rhostream_agents.features.basis_functions import Grid
from rhostream_agents.jit import jit_nogil
from rhostream_agents.transitions import Array

MIN_WEIGHT = 1e-9


def interpolate_states(
    grid: Grid, states: Array, rows: Array | None = None, weights: Array | None = None
) -> csr_array:
    """Return states x nodes; or, with ascending `rows`, the weighted sum of each row's states."""
    rows = np.arange(len(states)) if rows is None else rows
    row_count = int(rows[-1]) + 1
    capacity = len(states) * (len(grid.axes) + 1)
    values, nodes, ends = (
        np.empty(capacity),
        np.empty(capacity, np.int32),
        np.zeros(row_count + 1, np.int32),
    )
    size = _fill_matrix(
        np.ascontiguousarray(states[:, grid.fields], float),
        rows,
        np.ones(len(states)) if weights is None else weights,
        np.concatenate([axis.knots for axis in grid.axes]).astype(float),
        np.cumsum([0, *grid.shape]),
        np.array([axis.period for axis in grid.axes], float),
        np.array(grid.strides),
        (
            np.empty(len(grid.axes) + 1),
            np.zeros(len(grid.axes) + 1, np.int64),
            np.full(grid.node_count, -1),
        ),
        (values, nodes, ends),
    )
    return csr_array(
        (values[:size].copy(), nodes[:size].copy(), ends), (row_count, grid.node_count)
    )


@jit_nogil
def _fill_matrix(
    points: Array,
    rows: Array,
    weights: Array,
    knots: Array,
    offsets: Array,
    periods: Array,
    strides: Array,
    scratch: tuple[Array, Array, Array],
    matrix: tuple[Array, Array, Array],
) -> int:
    fractions, steps, node_entry = scratch
    values, nodes, ends = matrix
    size = 0
    for point, row in enumerate(rows):
        node = count = 0
        for axis, period in enumerate(periods):
            first, last = offsets[axis], offsets[axis + 1] - 1
            x = points[point, axis]
            x = knots[first] + (x - knots[first]) % period if period else x
            below, above = first, last + 1
            while above - below > 1:
                middle = (below + above) // 2
                below, above = (middle, above) if knots[middle] <= x else (below, middle)
            node += (below - first) * strides[axis]
            if x <= knots[below] or (below == last and not period):
                continue
            upper = knots[below + 1] if below < last else knots[first] + period
            fraction = (x - knots[below]) / (upper - knots[below])
            k = count
            while k and fractions[k - 1] < fraction:  # insertion sort, descending
                fractions[k], steps[k] = fractions[k - 1], steps[k - 1]
                k -= 1
            fractions[k], steps[k] = fraction, strides[axis] * (1 if below < last else first - last)
            count += 1
        fractions[count] = 0.0
        for corner in range(count + 1):
            weight = (fractions[corner - 1] if corner else 1.0) - fractions[corner]
            if weight > MIN_WEIGHT:
                if node_entry[node] < ends[row]:  # the node is new in this row
                    node_entry[node], nodes[size], values[size] = size, node, 0.0
                    size += 1
                values[node_entry[node]] += weight * weights[point]
            node += steps[corner]
        ends[row + 1] = size
    return size
