"""Sufficient statistics for each edge, which is a distinct outcome of a state-action pair."""

from typing import Annotated, NamedTuple

import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.jit import jit_nogil
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

# An edge's key is pair | next state | index of the next state's mask. The last two are its node.
MASK_BITS = 17
NODE_BITS = 38
NODE_MASK = (1 << NODE_BITS) - 1
GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its fractional part, in 64 bits

# The rows of `sums`: the count, reward, duration, and their products. The last three cover one of
# two folds, for evaluating a policy on steps that did not select it.
SUM_COUNT = 9
N, R, D, RR, DD, RD, FOLD_N, FOLD_R, FOLD_D = range(SUM_COUNT)


class Counts(Schema):
    """Never changed in place, so that another thread can plan on it."""

    keys: Annotated[Array, ArraySpec(np.int64, "edges")]  # sorted
    sums: Annotated[Array, ArraySpec(np.float64, SUM_COUNT, "edges")]

    @classmethod
    def create_empty(cls) -> Counts:
        return cls(np.zeros(0, np.int64), np.zeros((SUM_COUNT, 0)))

    @classmethod
    def from_steps(cls, key: Array, reward: Array, duration: Array, in_fold: Array) -> Counts:
        first_rows, edge = find_unique_rows(key[:, None])
        sums = np.zeros((len(first_rows), SUM_COUNT))  # edge-major, for locality while adding
        _accumulate_steps(edge, reward, duration, in_fold, sums)
        order = key[first_rows].argsort()
        counts = cls(key[first_rows[order]], np.empty((SUM_COUNT, len(order))))
        _transpose_sums(sums, order, counts.sums)
        return counts

    def __len__(self) -> int:
        return len(self.keys)

    def __add__(self, other: Counts) -> Counts:
        if not len(self) or not len(other):
            return self if len(self) else other
        keys = np.empty(len(self) + len(other), np.int64)
        indices, other_indices = (np.empty(len(counts), np.int64) for counts in (self, other))
        size = _merge_sorted(self.keys, other.keys, keys, indices, other_indices)
        if size == len(self):
            total = Counts(self.keys, self.sums.copy())
        else:
            total = Counts(keys[:size].copy(), np.zeros((SUM_COUNT, size)))
            _scatter_add(total.sums, indices, self.sums)
        _scatter_add(total.sums, other_indices, other.sums)
        return total

    def group_by_pair(self) -> tuple[Array, Array]:
        """Return each pair's first edge, and each edge's pair index."""
        is_first = np.diff(self.keys >> NODE_BITS, prepend=-1) > 0
        return np.flatnonzero(is_first), np.cumsum(is_first) - 1

    def limit_samples(self, max_samples: float) -> Counts:
        """Return the same proportions, with a weight of at most `max_samples` for each pair."""
        first_edges, pair = self.group_by_pair()
        scale = np.minimum(1, max_samples / np.add.reduceat(self.sums[N], first_edges))
        sums = self.sums * scale[pair]
        is_retained = sums[N] > 1e-9
        return Counts(self.keys[is_retained], sums.compress(is_retained, axis=1))

    def convert_to_episodes(self, offset: float, restart_state: int, horizon: float) -> Counts:
        """Return counts with time measured in episodes, so that the gain is an episode's return.

        A step takes 1 / `horizon`, or a policy that never terminates would have no gain. `offset`
        was subtracted from each reward per unit of duration, and is added back.
        """
        old = self.sums
        sums = old.copy()
        sums[R] = old[R] + offset * old[D]
        sums[FOLD_R] = old[FOLD_R] + offset * old[FOLD_D]
        sums[RR] = old[RR] + 2 * offset * old[RD] + offset**2 * old[DD]
        time = np.where((self.keys & NODE_MASK) >> MASK_BITS == restart_state, 1, 1 / horizon)
        sums[[D, DD, RD, FOLD_D]] = (
            time * old[N],
            time**2 * old[N],
            time * sums[R],
            time * old[FOLD_N],
        )
        return Counts(self.keys, sums)


class UniqueRows(NamedTuple):
    first_rows: Array  # where each distinct row first occurs, ascending
    inverse: Array  # for each row, an index into `first_rows`


def find_unique_rows(rows: Array) -> UniqueRows:
    """Deduplicate integer or boolean rows by hashing, several times faster than sorting."""
    bits = (2 * len(rows)).bit_length()
    first_rows, inverse = np.empty((2, len(rows)), np.int64)
    slots = np.zeros(1 << bits, np.int32)
    count = _hash_rows(np.ascontiguousarray(rows), slots, bits, first_rows, inverse)
    return UniqueRows(first_rows[:count], inverse)


@jit_nogil
def _hash_rows(rows: Array, slots: Array, bits: int, first_rows: Array, inverse: Array) -> int:
    """Probe linearly. A slot holds 1 + an index into `first_rows`, or 0 while it is free."""
    count = 0
    for t in range(len(rows)):
        digest = np.uint64(0)
        for k in range(rows.shape[1]):
            digest = (digest + np.uint64(rows[t, k]) + np.uint64(1)) * GOLDEN_RATIO
        slot = np.int64(digest >> np.uint64(64 - bits))
        while slots[slot]:
            first = first_rows[slots[slot] - 1]
            is_equal = True
            for k in range(rows.shape[1]):
                is_equal &= rows[first, k] == rows[t, k]
            if is_equal:
                break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            first_rows[count] = t
            slots[slot] = count = count + 1
        inverse[t] = slots[slot] - 1
    return count


@jit_nogil
def _accumulate_steps(
    edge: Array, reward: Array, duration: Array, fold: Array, sums: Array
) -> None:
    for t in range(len(edge)):
        r, d, f = reward[t], duration[t], fold[t]
        for row, term in enumerate((1.0, r, d, r * r, d * d, d * r, f, f * r, f * d)):
            sums[edge[t], row] += term


@jit_nogil
def _transpose_sums(by_edge: Array, order: Array, sums: Array) -> None:
    for index, edge in enumerate(order):
        for row in range(SUM_COUNT):
            sums[row, index] = by_edge[edge, row]


@jit_nogil
def _merge_sorted(a: Array, b: Array, union: Array, a_indices: Array, b_indices: Array) -> int:
    """Fill `union`, and the indices of `a` and `b` within it. Return the size of the union."""
    n = m = size = 0
    while n < len(a) and m < len(b):
        # An index is overwritten until it is right, since a branch would often be mispredicted.
        x, y = a[np.uint64(n)], b[np.uint64(m)]
        a_indices[np.uint64(n)] = b_indices[np.uint64(m)] = size
        union[np.uint64(size)] = min(x, y)
        n, m, size = n + (x <= y), m + (y <= x), size + 1
    for keys, indices, start in ((a, a_indices, n), (b, b_indices, m)):
        for k in range(start, len(keys)):
            indices[k], union[size], size = size, keys[k], size + 1
    return size


@jit_nogil
def _scatter_add(sums: Array, indices: Array, addend: Array) -> None:
    for row in range(SUM_COUNT):
        for edge, index in enumerate(indices):
            sums[row, np.uint64(index)] += addend[row, edge]
