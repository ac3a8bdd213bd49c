"""Matching a number to a numeric label within floating-point rounding error."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from numbers import Real
from typing import Any

RELATIVE_TOLERANCE = 4 * 2.0**-23  # 4 float32 epsilons
# The tolerance never exceeds MAX_GAP_FRACTION of the gap to the next label, or of 1. Sparse integer
# ids therefore stay distinct however large they are.
MAX_GAP_FRACTION = 0.01
ZERO_THRESHOLD = 1e-12  # relative to the gap; np.arange(-0.3, 0.3, 0.1) has 5.6e-17 for 0
MAX_EXACT_INTEGER = 2**53


def is_rounding_of(value: float, label: float, gap: float = 1.0) -> bool:
    """Return whether `value` is `label` up to rounding error. `gap` is the label spacing."""
    gap = min(gap, 1.0)
    scale = gap if abs(label) < ZERO_THRESHOLD * gap else abs(label)
    return abs(value - label) <= min(RELATIVE_TOLERANCE * scale, MAX_GAP_FRACTION * gap)


def _is_comparable(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return is_number and abs(value) <= MAX_EXACT_INTEGER


class NumericLabels:
    """The numbers among `labels`, sorted for approximate lookup."""

    def __init__(self, labels: Iterable[Any]) -> None:
        pairs = sorted((float(x), index) for index, x in enumerate(labels) if _is_comparable(x))
        self._values = [-math.inf, *(value for value, _ in pairs), math.inf]
        self._indices = [index for _, index in pairs]

    def find_index(self, value: Any) -> int | None:
        """Return the index of the label that equals `value` within rounding error, or None."""
        if not _is_comparable(value):
            return None
        values = self._values
        value = float(value)
        upper = bisect_left(values, value)
        for rank in range(max(upper - 1, 1), min(upper + 1, len(values) - 1)):
            previous_label, label, next_label = values[rank - 1 : rank + 2]
            if is_rounding_of(value, label, min(label - previous_label, next_label - label)):
                return self._indices[rank - 1]
        return None
