"""Tabular or tile-coded weights, and the operations in which the update rules are written.

A value is the sum of one cell per tiling, and a table has one tiling. Without an `initial_value`,
a table's cell is NaN until its first visit.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit_inline
from rhostream_agents.problem import Problem
from rhostream_agents.td.steps import is_allowed
from rhostream_agents.transitions import Array
from rhostream_agents.uncertainty import MIN_VISITS


class Weights(NamedTuple):
    """Q(s, a) has a column per action, and V(s) has one column."""

    cells: Annotated[Array, ArraySpec(np.float64, "rows", "columns")]
    visits: Annotated[Array, ArraySpec(np.int64, "rows", "columns")]
    # The uncertainty penalty, which is subtracted when actions are compared.
    penalty: Annotated[Array, ArraySpec(np.float64, "rows", "columns", may_be_empty=True)]


def create_weights(shape: tuple[int, int], fill_value: float) -> Weights:
    return Weights(np.full(shape, fill_value), np.zeros(shape, np.int64), np.zeros((0, 0)))


def compute_coverage(visits: Array) -> float | None:
    visited_rows = visits[visits.any(axis=1)]
    return float((visited_rows >= MIN_VISITS).mean()) if len(visited_rows) else None


def get_visit_counts(weights: Weights, problem: Problem, states: Array) -> Array:
    """Return states x actions, averaged over the tilings."""
    counts = weights.visits[problem.features.encode(states)].mean(axis=1)
    return np.broadcast_to(counts, (len(states), problem.actions))


@jit_inline
def get_value(q: Weights, states: Array, t: int, action: int) -> float:
    """Return Q(s, a) for s = `states[t]`, or 0 for an unvisited pair."""
    total = _sum_cells(q, states, t, action)
    return 0.0 if math.isnan(total) else total


@jit_inline
def get_max_value(q: Weights, states: Array, t: int, masks: Array) -> float:
    """Return max Q(s, .) over the allowed, visited actions, or 0 if there are none."""
    max_score = -math.inf
    for action in range(q.cells.shape[1]):
        score = _get_score(q, states, t, action)
        if score > max_score and is_allowed(masks, t, action):
            max_score = score
    return 0.0 if max_score == -math.inf else max_score


@jit_inline
def is_greedy(q: Weights, states: Array, t: int, action: int) -> bool:
    score = _get_score(q, states, t, action)
    has_higher_score = False
    for other_action in range(q.cells.shape[1]):
        has_higher_score |= _get_score(q, states, t, other_action) > score
    return not has_higher_score


@jit_inline
def update_value(
    q: Weights, states: Array, t: int, action: int, step_size: Array, error: float
) -> None:
    """Q(s, a) += step_size * error."""
    for k in range(states.shape[1]):
        row = states[t, k]
        q.cells[row, action] = add_to_cell(q.cells[row, action], step_size[k] * error)


@jit_inline
def add_to_cell(cell: float, increment: float) -> float:
    return increment if math.isnan(cell) else cell + increment


@jit_inline
def _sum_cells(q: Weights, states: Array, t: int, action: int) -> float:
    total: float = q.cells[states[t, 0], action]
    for k in range(1, states.shape[1]):
        total += q.cells[states[t, k], action]
    return total


@jit_inline
def _get_score(q: Weights, states: Array, t: int, action: int) -> float:
    """Return Q(s, a) minus its penalty. An unvisited pair's NaN compares as false."""
    penalty: float = q.penalty[states[t, 0], action] if q.penalty.shape[0] else 0.0
    return _sum_cells(q, states, t, action) - penalty
