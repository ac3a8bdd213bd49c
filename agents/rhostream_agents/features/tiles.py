"""Tile coding: a state activates one tile in each of several offset grids, the tilings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.transitions import Array, State

MAX_ROWS = 2**18  # larger tilings are hashed onto this many rows
BISECTION_STEPS = 12
_HASH_BASE = 40_503
_HASH_MODULUS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class _Axis:
    """A field's coordinate is `clip((value - low) / span, 0, limit) * scale`."""

    low: float
    span: float
    limit: float
    scale: float
    is_periodic: bool
    binned_field: Field | None  # if set, its bin index replaces `(value - low) / span`

    @classmethod
    def from_field(cls, field: Field) -> _Axis:
        return cls(
            low=float(field.low),
            span=float(field.high - field.low if field.is_tiled else 1),
            limit=float(1 if field.is_tiled else field.size),
            scale=float(field.size if field.is_tiled else 1),
            is_periodic=field.is_tiled and field.kind == FieldKind.PERIODIC,
            binned_field=None if field.is_tiled or field.is_discrete else field,
        )


class Tiles:
    def __init__(self, fields: Sequence[Field], tiling_count: int) -> None:
        self.fields = fields
        self.active_count = tiling_count
        extents = [field.size + field.is_tiled for field in fields]
        tile_count = math.prod(extents)
        self._rows_per_tiling = min(tile_count, MAX_ROWS // tiling_count | 1)
        self.row_count = self._rows_per_tiling * tiling_count
        self._is_hashed = tile_count > self._rows_per_tiling
        self._strides = np.array(
            [pow(_HASH_BASE, index + 1, _HASH_MODULUS) for index in range(len(extents))]
            if self._is_hashed
            else [math.prod(extents[index + 1 :]) for index in range(len(extents))]
        )
        tilings = np.arange(tiling_count)
        self._first_rows = tilings * self._rows_per_tiling
        # Odd multiples keep the tilings from lining up along the diagonal.
        is_tiled = np.array([field.is_tiled for field in fields])
        displacements = 2 * np.cumsum(is_tiled) - 1
        self._offsets = np.outer(tilings, displacements) % tiling_count / tiling_count * is_tiled
        self._axes = axes = [_Axis.from_field(field) for field in fields]
        self._lower_bounds = np.array([axis.low for axis in axes])
        self._spans = np.array([axis.span for axis in axes])
        self._limits = np.array([axis.limit for axis in axes])
        self._scales = np.array([axis.scale for axis in axes])
        self._periodic_indices = [index for index, axis in enumerate(axes) if axis.is_periodic]
        self._binned_indices = [index for index, axis in enumerate(axes) if axis.binned_field]

    def compute_coordinates(self, states: Array) -> Array:
        """Return `states` in tile widths along tiled fields, and as bin indices along others."""
        coordinates = (states - self._lower_bounds) / self._spans
        for index in self._periodic_indices:
            coordinates[:, index] %= 1
        for index in self._binned_indices:
            field = self.fields[index]
            values = field.wrap_values(states[:, index])
            coordinates[:, index] = np.searchsorted(field.edges[1:-1], values, "right")
        clipped: Array = np.minimum(np.maximum(coordinates, 0.0), self._limits) * self._scales
        return clipped

    def decode_coordinates(self, coordinates: Array) -> Array:
        """Invert `compute_coordinates`, exactly where a float allows, as tile edges require."""
        estimate = self._lower_bounds + coordinates / self._scales * self._spans
        for index in self._binned_indices:
            estimate[:, index] = self.fields[index].get_bin_centers(np.floor(coordinates[:, index]))
        is_discrete = [field.is_discrete for field in self.fields]
        estimate[:, is_discrete] = np.floor(estimate[:, is_discrete])
        # Rounding could move a point on an edge into another tile, so bisect for an exact inverse.
        is_inexact = self.compute_coordinates(estimate) != coordinates
        is_inexact &= [field.is_tiled for field in self.fields]
        margin = 4 * np.spacing(abs(self._lower_bounds) + self._spans) * is_inexact
        below, above = estimate - margin, estimate + margin
        for _ in range(BISECTION_STEPS if is_inexact.any() else 0):
            middle = (below + above) / 2
            is_below = self.compute_coordinates(middle) < coordinates
            below, above = np.where(is_below, middle, below), np.where(is_below, above, middle)
        return np.asarray(above)

    def encode(self, states: Array) -> Array:
        """Return the row of each state's tile in each tiling, as states x tilings."""
        # The array is transposed, because NumPy is fastest along long rows.
        tiles = np.zeros((self.active_count, len(states)), np.int64)
        for index, coordinates in enumerate(self.compute_coordinates(states).T.copy()):
            corners = (self._offsets[:, index, None] + coordinates).astype(np.int64)
            if index in self._periodic_indices:
                corners %= self.fields[index].size
            corners *= self._strides[index]
            tiles += corners
        return self._get_rows(tiles.T.copy())

    def active(self, state: State) -> list[int]:
        """Return the rows of one state, with few NumPy calls, for action selection."""
        coordinates = []
        for value, axis in zip(state, self._axes):  # noqa: B905
            x = (value - axis.low) / axis.span
            if axis.is_periodic:
                x %= 1
            elif axis.binned_field:
                x = axis.binned_field.find_bin(value)
            coordinates.append((0.0 if x < 0 else axis.limit if x > axis.limit else x) * axis.scale)
        corners = (self._offsets + coordinates).astype(np.int64)
        for index in self._periodic_indices:
            corners[:, index] %= self.fields[index].size
        rows: list[int] = self._get_rows(corners.dot(self._strides)).tolist()
        return rows

    def _get_rows(self, tiles: Array) -> Array:
        offsets = tiles % self._rows_per_tiling if self._is_hashed else tiles
        rows: Array = offsets + self._first_rows
        return rows
