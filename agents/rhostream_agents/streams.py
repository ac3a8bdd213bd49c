"""Helpers for arrays that kernels index by stream number."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from rhostream_agents.transitions import Array


def count_streams(streams: Array) -> int:
    """Return the row count that an array needs to be indexed by every number in `streams`."""
    return 1 + int(streams.item() if len(streams) == 1 else streams.max(initial=-1))


def ensure_row_capacity(array: Array, row_count: int) -> Array:
    """Return `array` zero-padded to at least `row_count` rows.

    The new length is a power of two, so it does not depend on batch boundaries.
    """
    if row_count <= len(array):
        return array
    padded = np.zeros((1 << (row_count - 1).bit_length(), *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def split_stream_runs(streams: Array) -> Iterator[slice]:
    """Return a slice for each run of consecutive equal numbers in `streams`."""
    boundaries = [] if len(streams) == 1 else (np.flatnonzero(np.diff(streams)) + 1).tolist()
    return (slice(start, end) for start, end in pairwise([0, *boundaries, len(streams)]))
