"""Discretization of fields that were declared without a range, for learners with bins or tiles.

The ranges are fitted to the first transitions. The fit is repeated at fixed transition counts, and
each time those transitions are learned again. After the last of these fits, `range_monitor`
decides when to refit.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rhostream_agents.features.fields import Field, FieldKind
from rhostream_agents.transitions import Array

FIT_SCHEDULE = (32, 128, 512, 2048, 8192, 32_768)  # transition counts
TARGET_STATE_COUNT = 1000  # the table size that undeclared bin counts are chosen for
MAX_DISPLAY_STATES = 4096
MIN_BINS = 2
MAX_BINS = 12
RANGE_QUANTILES = (0.01, 0.99)  # not the extremes, so that an outlier does not widen the range


def divided(fields: Sequence[Field]) -> tuple[Field, ...]:
    """Return `fields` with bins for those whose size is 0, or tiles if another field has tiles."""
    unsized_count = sum(not field.size for field in fields)
    if not unsized_count:
        return tuple(fields)
    size_product = TARGET_STATE_COUNT / math.prod(field.size or 1 for field in fields)
    size = min(max(round(size_product ** (1 / unsized_count)), MIN_BINS), MAX_BINS)
    is_tiled = any(field.is_tiled for field in fields)
    return tuple(f if f.size else replace(f, size=size, is_tiled=is_tiled) for f in fields)


def coarsen_fields(fields: Sequence[Field]) -> tuple[Field, ...]:
    """Return `fields` with the largest sizes halved until MAX_DISPLAY_STATES is not exceeded."""
    sizes = [field.size for field in fields]
    while math.prod(sizes) > MAX_DISPLAY_STATES:
        index = max(reversed(range(len(sizes))), key=sizes.__getitem__)
        sizes[index] = math.ceil(sizes[index] / 2)
    return tuple(replace(field, size=size) for field, size in zip(fields, sizes, strict=True))


def fit_ranges(fields: Sequence[Field], states: Array) -> dict[str, tuple[float, float]]:
    """Return a range for each open-ended field, from the quantiles of `states`."""
    ranges = {}
    for field, values in zip(fields, states.T, strict=True):
        if field.is_open_ended:
            low, high = np.quantile(values, RANGE_QUANTILES, method="nearest").tolist()
            ranges[field.name] = widen_range(field, low, high + (field.kind == FieldKind.COUNT))
    return ranges


def widen_range(field: Field, low: float, high: float) -> tuple[float, float]:
    """Return a non-empty range that contains `[low, high)` and divides evenly into the bins."""
    if field.kind == FieldKind.COUNT:  # every bin holds the same number of integers
        low = float(math.floor(low))
        high = low + field.size * math.ceil((high - low) / field.size)
    return low, high if high > low else low + max(abs(low), 1.0)
