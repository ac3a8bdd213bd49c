"""The states and actions of format 1, and their conversion to the arrays of format 2."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import Array, PlainMap, Step

BINNED = 256  # the flag of format 2 for readings that are only bin centers
MAX_TILE_ROWS = 2**18  # larger grids are hashed
HASH_BASE = 40_503
HASH_MODULUS = 2**31 - 1
BISECTION_STEPS = 60


class Field(NamedTuple):
    kind: Literal["labels", "integers", "bins", "tiles"]
    low: float
    high: float
    size: int

    @classmethod
    def from_setting(cls, setting: Any) -> Field:
        if not isinstance(setting, dict):
            return cls("labels", 0, len(setting) - 1, len(setting))
        low, high = setting["min"], setting["max"]
        if "bins" in setting:
            return cls("bins", low, high, setting["bins"])
        if "tiles" in setting:
            return cls("tiles", low, high, setting["tiles"])
        return cls("integers", low, high, high - low + 1)

    def get_raw_values(self, coordinates: Array) -> Array:
        """Return values that encode to `coordinates`, which are indices or in tile widths."""
        span = self.high - self.low
        if self.kind == "bins":
            return np.asarray(self.low + (np.floor(coordinates) + 0.5) * span / self.size)
        if self.kind != "tiles":
            return np.asarray(self.low + np.floor(coordinates))
        values = np.asarray(self.low + coordinates / self.size * span)
        # Rounding could move a point on an edge into another tile, so bisect for an exact inverse.
        if (is_inexact := self._get_coordinates(values) != coordinates).any():
            margin = 4 * np.spacing(max(abs(self.low), abs(self.high), span))
            below, above = values[is_inexact] - margin, values[is_inexact] + margin
            for _ in range(BISECTION_STEPS):
                middle = (below + above) / 2
                is_below = self._get_coordinates(middle) < coordinates[is_inexact]
                below, above = np.where(is_below, middle, below), np.where(is_below, above, middle)
            values[is_inexact] = above
        return values

    def _get_coordinates(self, values: Array) -> Array:
        return np.asarray(np.clip((values - self.low) / (self.high - self.low), 0, 1) * self.size)


class Spaces:
    def __init__(self, settings: PlainMap) -> None:
        self.fields = [Field.from_setting(setting) for setting in settings["state"].values()]
        self.kinds = [field.kind for field in self.fields]
        self.sizes = [field.size for field in self.fields]
        self.action_count = Field.from_setting(settings["actions"]).size
        self.tiling_count: int = settings["tilings"] if "tiles" in self.kinds else 1
        self.state_flags = BINNED if "bins" in self.kinds else 0

    def get_raw_states(self, states: Sequence[Any]) -> Array:
        """Return the raw values of `states`, with shape (states, fields)."""
        if "tiles" in self.kinds:
            columns: Any = np.array(states, float).reshape(-1, len(self.fields)).T
        else:
            remainder = np.array(states, np.int64)
            columns = []
            for size in reversed(self.sizes):
                remainder, indices = np.divmod(remainder, size)
                columns.insert(0, indices)
        return np.column_stack(list(map(Field.get_raw_values, self.fields, columns, strict=True)))

    def get_weight_rows(self, states: Sequence[Any]) -> Array:
        """Return the rows of weights that `states` activate, with shape (states, tilings)."""
        if "tiles" not in self.kinds:
            return np.array(states, np.int64).reshape(-1, 1)
        is_tiled = np.array(self.kinds) == "tiles"
        extents = (self.sizes + is_tiled).tolist()
        grid_size = min(math.prod(extents), MAX_TILE_ROWS // self.tiling_count | 1)
        if grid_size == math.prod(extents):
            strides = [math.prod(extents[index + 1 :]) for index in range(len(extents))]
        else:
            strides = [pow(HASH_BASE, index + 1, HASH_MODULUS) for index in range(len(extents))]
        grids = np.arange(self.tiling_count)
        shifts = np.outer(grids, 2 * np.cumsum(is_tiled) - 1) % len(grids) / len(grids) * is_tiled
        points = np.array(states, float).reshape(-1, 1, len(self.fields))
        tiles = (shifts + points).astype(np.int64) @ strides
        return np.asarray(tiles % grid_size + grids * grid_size)

    def build_masks(self, allowed_actions: Sequence[tuple[int, ...] | None]) -> Array:
        """Return booleans with shape (rows, actions). None allows every action."""
        masks = np.ones((len(allowed_actions), self.action_count), bool)
        for row, actions in enumerate(allowed_actions):
            if actions is not None:
                masks[row] = False
                masks[row, list(actions)] = True
        return masks

    def build_columns(self, steps: Sequence[Step], streams: Sequence[int]) -> dict[str, Array]:
        """Return the columns that a learner stores for `steps` in format 2, in their order."""
        return {
            "state": self.get_weight_rows([step.state for step in steps]),
            "action": np.array([step.action for step in steps], np.int16),
            "reward": np.array([step.reward for step in steps], np.float64),
            "next_state": self.get_weight_rows([step.next_state for step in steps]),
            "next_action": np.array([step.next_action for step in steps], np.int16),
            "next_allowed": self.build_masks([step.next_allowed for step in steps]),
            "flags": np.array([step.flags | self.state_flags for step in steps], np.uint16),
            "duration": np.array([step.duration for step in steps], np.float64),
            "stream": np.array(streams, np.int32),
        }
