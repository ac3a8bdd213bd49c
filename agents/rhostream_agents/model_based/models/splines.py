"""Sums of products of linear, hinge and step functions, and the candidates for such factors."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.sparse import block_diag, coo_array, csc_array, hstack

from rhostream_agents.model_based.config import SplineConfig
from rhostream_agents.transitions import Array

# Each item is a column, or a scalar for all rows. The first is a column.
type Columns = Sequence[Array]


class Shape(Enum):
    LINE = auto()
    RIGHT_HINGE = auto()
    LEFT_HINGE = auto()
    ABOVE = auto()
    UP_TO = auto()
    EQUALS = auto()


class Factor(NamedTuple):
    input: int
    shape: Shape
    knot: float

    def compute_values(self, x: Array) -> Array:
        match self.shape:
            case Shape.LINE:
                return x - self.knot
            case Shape.RIGHT_HINGE:
                return np.maximum(x - self.knot, 0)
            case Shape.LEFT_HINGE:
                return np.maximum(self.knot - x, 0)
            case Shape.ABOVE:
                return x > self.knot
            case Shape.UP_TO:
                return x <= self.knot
        return np.asarray(x == self.knot)


type Term = tuple[Factor, ...]

NUMERIC_SHAPES = (Shape.LINE, Shape.RIGHT_HINGE, Shape.LEFT_HINGE, Shape.ABOVE, Shape.UP_TO)


class Input(NamedTuple):
    values: Array
    shapes: tuple[Shape, ...]
    knots: Array | None = None  # by default, they follow the values
    penalty: float = 0.0  # added to the threshold of its terms
    is_parent: bool = False  # its levels may interact with others before they matter alone
    is_slow: bool = False  # so that autocorrelated noise resembles its effect
    is_additive: bool = False  # it never interacts


def compute_term(term: Term, columns: Columns) -> Array:
    product = np.ones(len(columns[0]))
    for factor in term:
        product *= factor.compute_values(columns[factor.input])
    return product


class Spline(NamedTuple):
    terms: list[Term]
    weights: Array

    def predict_values(self, columns: Columns) -> Array:
        total = np.zeros(len(columns[0]))
        for term, weight in zip(self.terms, self.weights, strict=True):
            total += weight * compute_term(term, columns)
        return total

    @property
    def inputs(self) -> set[int]:
        return {factor.input for term in self.terms for factor in term}


class CandidateFactors:
    """Each factor is linear between knots, so its inner products follow from sums by bin."""

    def __init__(self, inputs: Sequence[Input], config: SplineConfig) -> None:
        self.inputs = inputs
        self.config = config
        self.columns = [source.values for source in inputs]
        self.factors: list[Factor] = []
        lines, squares, sums, square_sums = [], [], [], []
        for index, source in enumerate(inputs):
            knots = _choose_knots(source, config) if source.knots is None else source.knots
            center = float(source.values.mean())
            factors = [
                Factor(index, shape, knot)
                for shape in source.shapes
                for knot in ([center] if shape is Shape.LINE else knots.tolist())
            ]
            # Bin b is above knot b - 1, and up to knot b.
            ends = np.append(knots, max(knots[-1], source.values.max()))
            level, slope = _linearize_factors(factors, ends, center)
            x = source.values - center
            layout = np.searchsorted(knots, source.values), np.arange(len(x) + 1)
            powers = [csc_array((x**p, *layout), (len(ends), len(x))).T for p in (0, 1, 2)]
            self.factors += factors
            lines.append(coo_array(np.hstack([level, slope])))
            squares.append(coo_array(np.hstack([level**2, 2 * level * slope, slope**2])))
            sums += powers[:2]
            square_sums += powers
        self._lines, self._squares = (block_diag(x, "csr") for x in (lines, squares))
        self._sums, self._square_sums = (hstack(x, "csr").T for x in (sums, square_sums))
        self.factor_inputs = np.array([factor.input for factor in self.factors], int)

    def multiply_factors(self, columns: Array) -> Array:
        """Return factors x columns: their inner products."""
        return np.asarray(self._lines @ (self._sums @ columns))

    def multiply_squares(self, column: Array) -> Array:
        return np.asarray(self._squares @ (self._square_sums @ column))


def _choose_knots(source: Input, config: SplineConfig) -> Array:
    levels, counts = np.unique(source.values, return_counts=True)
    if len(levels) <= config.max_levels:
        return levels
    if source.shapes == (Shape.EQUALS,):
        return np.sort(levels[np.argsort(-counts, kind="stable")[: config.max_levels]])
    # Some are evenly spaced, for the regions that are seldom visited.
    quantiles = np.quantile(source.values, np.linspace(0, 1, config.max_knots), method="nearest")
    return np.union1d(quantiles, np.linspace(levels[0], levels[-1], config.max_knots // 2))


def _linearize_factors(factors: list[Factor], ends: Array, center: float) -> tuple[Array, Array]:
    """Return factors x bins: the value at `center` and the slope of each linear piece."""
    knot = np.array([factor.knot for factor in factors])[:, None]
    shapes = np.array([factor.shape.value for factor in factors])[:, None]
    line, right, left, above, up_to, equals = (shapes == shape.value for shape in Shape)
    high = ends > knot
    slope = 1.0 * (line | right & high) - (left & ~high)
    return slope * (center - knot) + (above & high | up_to & ~high | equals & (ends == knot)), slope
