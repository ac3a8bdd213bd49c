"""Placing a grid's knots: densest along the controlled fields, and where the data is."""

import math
from collections.abc import Sequence

import numpy as np

from rhostream_agents.features.basis_functions import Axis
from rhostream_agents.model_based.config import GridConfig
from rhostream_agents.model_based.models.base import FieldSummary
from rhostream_agents.transitions import Array

PERCENTILES = np.linspace(0, 1, 101)


def count_min_nodes(fields: Sequence[FieldSummary], config: GridConfig) -> int:
    """Return the size of the coarsest grid that is still useful."""
    return math.prod(
        _count_knots(field, config, config.min_controlled_knots if field.is_controlled else 2)
        for field in fields
    )


def build_axes(fields: Sequence[FieldSummary], node_count: float, config: GridConfig) -> list[Axis]:
    """Divide `node_count` among `fields`. Each keeps at least two knots, or all of its labels."""
    node_count = min(node_count, config.max_nodes)
    targets = [_count_knots(field, config) for field in fields]
    sizes = [_count_knots(field, config, 2) for field in fields]
    weights = [1.0 if x.is_controlled or x.is_clock else config.exogenous_weight for x in fields]
    for n in (n for n, field in enumerate(fields) if field.is_clock):
        # Between its ticks, a clock would miss what happens on the hour.
        reserve = config.knots_beside_clock ** (len(sizes) - 1)
        if math.prod(sizes) / sizes[n] * targets[n] * reserve <= node_count:
            sizes[n] = targets[n]
    while growing := [n for n, size in enumerate(sizes) if size < targets[n]]:
        n = min(growing, key=lambda n: sizes[n] / (math.sqrt(targets[n]) * weights[n]))
        if math.prod(sizes) * (1 + 1 / sizes[n]) > node_count:
            break
        sizes[n] += 1
    return [_build_axis(field, size, config) for field, size in zip(fields, sizes, strict=True)]


def _count_knots(field: FieldSummary, config: GridConfig, limit: int | None = None) -> int:
    """Return the knots that `field` can use; for a numeric field, at most `limit`."""
    count = config.max_knots if (levels := _find_levels(field, config)) is None else len(levels)
    return count if field.is_categorical else min(count, limit or count)


def _find_levels(field: FieldSummary, config: GridConfig) -> Array | None:
    """Return the values that `field` takes, if they are few."""
    levels = np.unique(field.values)
    if field.is_categorical:
        return levels
    if field.is_integer and levels[-1] - levels[0] < config.max_levels:
        low, high = np.clip([levels[0] - 1, levels[-1] + 1], *field.limits)
        return np.arange(low, high + 1)
    max_count = min(config.max_levels, len(field.values) / config.min_rows_per_level)
    return levels if len(levels) <= max_count else None


def _build_axis(field: FieldSummary, size: int, config: GridConfig) -> Axis:
    period, levels = field.period, _find_levels(field, config)
    if levels is not None and size >= config.min_level_fraction * len(levels):
        return Axis(field.column, levels, period)
    low, high = field.values.min(), field.values.max()
    outer: list[float] = []
    if period and high - low > period / 2:
        low, high, size = 0.0, period, size + 1
    elif field.is_persistent and not period:
        dense, sparse = (low, high) if np.median(field.values) < (low + high) / 2 else (high, low)
        ends = (dense, sparse, config.dense_end_margins), (sparse, dense, config.sparse_end_margins)
        outer = [
            end + margin * (end - other_end)
            for end, other_end, margins in ends
            for margin, min_size in margins
            if size >= min_size
        ]
        outer = sorted(set(np.clip(outer, *field.limits).tolist()) - {low, high})
    knots = np.union1d(choose_knots(field, low, high, size - len(outer)), outer)
    knots = np.unique(np.round(knots)) if field.is_integer else knots
    return Axis(field.column, np.unique(knots % period) if period else knots, period)


def choose_knots(field: FieldSummary, low: float, high: float, count: int) -> Array:
    """Return quantiles of an equal mixture of the data and a uniform distribution."""
    values = np.sort(field.values)
    points = np.union1d(np.quantile(values, PERCENTILES), [low, high]).clip(low, high)
    mixture = np.searchsorted(values, points) / len(values) + (points - low) / (high - low or 1)
    knots = np.interp(np.linspace(mixture[0], mixture[-1], count), mixture, points)
    return np.unique(np.round(knots) if field.is_integer else knots)
