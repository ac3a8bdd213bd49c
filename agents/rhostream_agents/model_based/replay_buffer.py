"""The transitions that the learner keeps: recent ones, novel ones, and blocks of its whole past."""

from dataclasses import replace
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from rhostream_agents.array_specs import ArraySpec
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array, Transitions, append_batch

BLOCK_ROWS = 64  # a power of 2
MAX_OLDER_PARTS = 64
AFTER_GAP = 2**15  # a flag: the preceding rows of this row's stream were dropped


class IndexedRows(NamedTuple):
    indices: Annotated[Array, ArraySpec(np.int64, None)]  # among all rows that were ever added
    rows: Transitions


class ReplayBuffer(Schema):
    """Its content does not depend on how rows were batched. Its arrays are never changed."""

    capacity: int = msgspec.field(
        name="recent"
    )  # rows that it keeps; and as many older ones, if `keeps_older`
    keeps_older: bool
    total_count: int = msgspec.field(name="seen")
    pinned_indices: Annotated[Array, ArraySpec(np.int64, None)] = msgspec.field(
        name="for_good"
    )  # indices of rows that it never drops
    older_parts: list[IndexedRows] = msgspec.field(name="older")
    newer_parts: list[Transitions] = msgspec.field(name="newer")  # consecutive, up to the last
    newer_count: int = msgspec.field(name="in_newer")

    @classmethod
    def create_empty(cls, capacity: int, keeps_older: bool) -> ReplayBuffer:
        return cls(capacity, keeps_older, 0, np.zeros(0, np.int64), [], [], 0)

    def pin_rows(self, indices: Array) -> None:
        """Never drop the rows at `indices`, which must be recent or yet to be added."""
        if len(indices):
            self.pinned_indices = np.union1d(self.pinned_indices, indices)

    def add_rows(self, batch: Transitions) -> None:
        append_batch(self.newer_parts, batch)
        self.total_count += len(batch)
        self.newer_count += len(batch)
        if self.newer_count >= 2 * self.capacity:
            self._thin_newer()
            older_count = sum(len(part.rows) for part in self.older_parts)
            if len(self.older_parts) > MAX_OLDER_PARTS or older_count > 2 * self.capacity:
                self._thin_older()

    def _thin_newer(self) -> None:
        while self.newer_parts and (excess := self.newer_count - self.capacity) > 0:
            first = self.newer_parts[0]
            start = self.total_count - self.newer_count
            count = min(excess, len(first))
            self.newer_parts[:1] = [first[count:]] if count < len(first) else []
            self.newer_count -= count
            if (
                self.keeps_older
                and (rows := self._select_retained(np.arange(start, start + count))).size
            ):
                self.older_parts.append(IndexedRows(start + rows, first[rows]))

    def _thin_older(self) -> None:
        if self.older_parts:
            indices = np.concatenate([part.indices for part in self.older_parts])
            retained = self._select_retained(indices)
            rows = Transitions.from_batches([part.rows for part in self.older_parts])[retained]
            self.older_parts = [IndexedRows(indices[retained], _drop_full_masks(rows))]

    def _select_retained(self, indices: Array) -> Array:
        """Select every nth block. n only doubles, so a dropped block is never needed again."""
        stride = 1 << max((self.total_count - 1) // self.capacity - 1, 0).bit_length()
        is_retained = indices & (stride - 1) * BLOCK_ROWS == 0
        start, end = self.pinned_indices.searchsorted([indices[0], indices[-1] + 1])
        is_retained[indices.searchsorted(self.pinned_indices[start:end])] = True
        return np.flatnonzero(is_retained)

    def compact_parts(self) -> None:
        """Bring the buffer into a canonical form, which does not show the batch boundaries."""
        self._thin_newer()
        self._thin_older()
        self.newer_parts = (
            [_drop_full_masks(Transitions.from_batches(self.newer_parts))]
            if self.newer_parts
            else []
        )

    def get_all(self) -> IndexedRows:
        """Return all rows, of which there must be at least one."""
        self.compact_parts()
        parts = [
            *self.older_parts,
            IndexedRows(
                np.arange(self.total_count - self.newer_count, self.total_count), *self.newer_parts
            ),
        ]
        indices = np.concatenate([part.indices for part in parts])
        rows = Transitions.from_batches([part.rows for part in parts])
        rows = replace(rows, flags=rows.flags.copy())
        run = np.cumsum(np.diff(indices, prepend=-1) > 1)
        _, first_rows = np.unique(run << 32 | rows.stream, return_index=True)
        rows.set_flag(first_rows[run[first_rows] > 0], AFTER_GAP)
        return IndexedRows(indices, rows)

    def get_latest(self, count: int) -> Transitions:
        parts = []
        remaining = min(count, self.capacity)
        for part in reversed(self.newer_parts):
            parts.append(part[max(len(part) - remaining, 0) :])
            if (remaining := remaining - len(part)) <= 0:
                break
        return Transitions.from_batches(parts[::-1])


def _drop_full_masks(rows: Transitions) -> Transitions:
    if rows.next_allowed.shape[1] and rows.next_allowed.all():
        return replace(rows, next_allowed=rows.next_allowed[:, :0])
    return rows
