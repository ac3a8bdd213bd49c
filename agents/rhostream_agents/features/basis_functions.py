"""Action values that are linear in basis functions of raw readings. They need only NumPy."""

import math
from bisect import bisect_right
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, State

MIN_AVAILABILITY = 0.01  # an action that is available with a lower probability has no score

Weights = Annotated[Array, ArraySpec(np.floating, "terms", "actions")]
_ByInput = Annotated[Array, ArraySpec(np.float64, "inputs")]


class Axis(Schema):
    field: int
    knots: Annotated[Array, ArraySpec(np.float64, None)]  # ascending
    period: float  # or 0


class Grid(Schema, tag="grid", dict=True):
    """A state's scores are interpolated between the corners of the simplex that it lies in."""

    axes: list[Axis]

    @property
    def shape(self) -> list[int]:
        return [len(axis.knots) for axis in self.axes]

    @property
    def node_count(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[n + 1 :]) for n in range(len(self.axes))]

    @property
    def fields(self) -> list[int]:
        return [axis.field for axis in self.axes]

    @cached_property
    def _axis_lists(self) -> list[tuple[int, list[float], float, int]]:
        pairs = zip(self.axes, self.strides, strict=True)
        return [(axis.field, axis.knots.tolist(), axis.period, stride) for axis, stride in pairs]

    def compute_scores(self, table: Array, state: State) -> Array:
        """Interpolate in pure Python, to avoid compilation delays and NumPy's call overhead."""
        row = 0
        offsets = []
        for field, knots, period, stride in self._axis_lists:
            x = knots[0] + (state[field] - knots[0]) % period if period else state[field]
            below = bisect_right(knots, x, 1) - 1
            row += below * stride
            if x <= knots[below]:
                continue
            if below + 1 < len(knots):
                offsets.append(((x - knots[below]) / (knots[below + 1] - knots[below]), stride))
            elif period:
                offsets.append(((x - knots[-1]) / (knots[0] + period - knots[-1]), -below * stride))
        rows, weights = [row], [1.0]
        offsets.sort(reverse=True)
        for fraction, stride in offsets:
            rows.append(row := row + stride)
            weights[-1] -= fraction
            weights.append(fraction)
        scores: Array = np.array(weights).dot(table.take(rows, 0))
        return scores

    def build_nodes(self, default_state: Array) -> Array:
        """Return the state at each node, with the other fields as in `default_state`."""
        states = np.tile(default_state, (self.node_count, 1))
        for axis, stride in zip(self.axes, self.strides, strict=True):
            states[:, axis.field] = axis.knots[
                np.arange(self.node_count) // stride % len(axis.knots)
            ]
        return states


class QuadraticBasis(Schema, tag="quadratic", dict=True):
    """A basis for more fields than a grid can hold. Its arrays have an entry for each input.

    An input is a field's value within `low` and `high`, scaled to ±1; or, where those two are
    equal, whether it has that value; or, with a `period`, a sine that starts at `low`.
    The terms are a constant, the inputs, and the products of any two of the first `paired_count`.
    """

    field: Annotated[Array, ArraySpec(np.int64, "inputs")]
    low: _ByInput
    high: _ByInput
    period: _ByInput
    paired_count: int = msgspec.field(name="paired")

    @property
    def fields(self) -> list[int]:
        return sorted(set(self.field.tolist()))

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        first, second = np.triu_indices(len(self.field) + 1)
        is_included = (first == 0) | (second <= self.paired_count)
        return first[is_included], second[is_included]

    def compute_features(self, states: Array) -> Array:
        x = states[:, self.field] - self.low
        span = self.high - self.low
        inputs = np.ones((len(states), len(self.field) + 1))
        inputs[:, 1:] = np.where(span, 2 * x.clip(0, span) / np.where(span, span, 1) - 1, x == 0)
        if (periodic := np.flatnonzero(self.period)).size:
            inputs[:, 1 + periodic] = np.sin(math.tau * x[:, periodic] / self.period[periodic])
        return np.asarray(inputs[:, self._pairs[0]] * inputs[:, self._pairs[1]])

    def compute_scores(self, table: Array, state: State) -> Array:
        return np.asarray(self.compute_features(np.array([state]))[0] @ table)


type Basis = Grid | QuadraticBasis


class LinearActionValueFunction(Schema):
    """`weights` has a row for each basis function, and a column for each action."""

    basis: Basis
    weights: Weights = msgspec.field(name="table")
    regret: float  # the bound on the exploration cost per step; see `Distribution`

    def get_scores(self, state: State) -> Array:
        return self.basis.compute_scores(self.weights, state)


class MaskedActionValueFunction(LinearActionValueFunction):
    """`availability` is a second table: the probability that each action is allowed and tried."""

    availability: Weights

    def get_scores(self, state: State) -> Array:
        is_available = self.basis.compute_scores(self.availability, state) > MIN_AVAILABILITY
        return np.where(is_available, super().get_scores(state), np.nan)
