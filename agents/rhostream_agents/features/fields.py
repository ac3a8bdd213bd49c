"""The description of a state field that a learner receives."""

from bisect import bisect_right
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np


class FieldKind(StrEnum):
    LABELS = "labels"  # each value is the index of a label
    INTEGER = "whole"
    COUNT = "count"
    READING = "reading"
    PERIODIC = "periodic"


@dataclass(frozen=True)
class Field:
    """A state field. `size` counts its values, or its bins or tiles from `low` to `high`."""

    name: str
    kind: FieldKind
    low: float
    high: float
    size: int
    is_tiled: bool = False
    is_open_ended: bool = False  # no range was declared, so the range is fitted to the data

    @cached_property
    def is_bounded(self) -> bool:
        return self.kind in (FieldKind.LABELS, FieldKind.INTEGER)

    @property
    def is_integer(self) -> bool:
        return self.is_bounded or self.kind == FieldKind.COUNT

    @cached_property
    def is_discrete(self) -> bool:
        """Whether every value has its own bin."""
        return self.is_bounded and self.size == self.high - self.low + 1

    @cached_property
    def edges(self) -> list[float]:
        """The bin edges, rounded so that a reading of 0.3 is in the bin shown to start at 0.3."""
        return [float(f"{edge:.15g}") for edge in np.linspace(self.low, self.high, self.size + 1)]

    def wrap_values(self, values: Any) -> Any:
        """Return `values` modulo the period if the field is periodic, or else unchanged."""
        return values % self.high if self.kind == FieldKind.PERIODIC else values

    def find_bin(self, value: float) -> int:
        return bisect_right(self.edges, self.wrap_values(value), 1, self.size) - 1

    def get_bin_centers(self, bins: Any) -> Any:
        """Return the value at the center of each of `bins`."""
        if self.is_discrete:
            return self.low + bins
        return self.low + (bins + 0.5) * (self.high - self.low) / self.size
