"""Indexing the action masks that steps arrive with, in bounded memory.

The first masks each get a permanent index. Any later mask goes into a ring buffer of its state, and
replaces the oldest there. A ring is thus a fair sample of the state's further masks, and each slot
stands for an equal share of their steps.
"""

from collections.abc import Callable

import msgspec
import numpy as np

from rhostream_agents.model_based.models.counts import MASK_BITS, find_unique_rows
from rhostream_agents.schemas import Schema
from rhostream_agents.transitions import Array

NO_INDEX = -1
MAX_INDEXED_MASKS = 2**15
MAX_CELLS = 2**21  # indexed masks x actions
MIN_RING_SIZE, MAX_RING_SIZE = 8, 2**12
FIRST_RING_INDEX = (1 << MASK_BITS) - MAX_RING_SIZE


class MaskRegistry(Schema):
    """A node is a state and a mask's index, as in `Counts`. Index 0 allows all actions."""

    action_count: int = msgspec.field(name="actions")
    capacity: int = msgspec.field(name="most_numbered")
    ring_size: int
    indices: dict[bytes, int] = msgspec.field(name="numbers")  # by a mask's packed bits
    rings: dict[int, bytes]  # by node
    ring_write_counts: dict[int, int] = msgspec.field(
        name="turns"
    )  # by state: the writes to its ring
    overwritten_count: int = msgspec.field(name="replaced")  # steps whose mask was overwritten

    @classmethod
    def create_empty(cls, state_count: int, action_count: int) -> MaskRegistry:
        capacity = min(MAX_INDEXED_MASKS, MAX_CELLS // action_count)
        ring_size = min(max(capacity // (4 * state_count), MIN_RING_SIZE), MAX_RING_SIZE)
        full_mask = np.packbits(np.ones(action_count, bool)).tobytes()
        return cls(action_count, capacity, ring_size, {full_mask: 0}, {}, {}, 0)

    def assign_nodes(self, states: Array, masks: Array) -> Array:
        first_rows, inverse = find_unique_rows(masks)
        bits = np.packbits(masks.take(first_rows, axis=0), axis=1)
        packed = bits.view(f"V{bits.shape[1]}").ravel().tolist()
        indices = np.array(list(map(self._assign_index, packed)), np.int64)[inverse]
        nodes: Array = states << MASK_BITS | indices
        for row in np.flatnonzero(indices == NO_INDEX).tolist():
            nodes[row] = self._write_to_ring(states.item(row), packed[inverse[row]])
        return nodes

    def _assign_index(self, mask: bytes) -> int:
        if len(self.indices) < self.capacity:
            return self.indices.setdefault(mask, len(self.indices))
        return self.indices.get(mask, NO_INDEX)

    def _write_to_ring(self, state: int, mask: bytes) -> int:
        first_node = state << MASK_BITS | FIRST_RING_INDEX
        write_count = self.ring_write_counts.get(state, 0)
        if write_count == 1 and self.rings[first_node] == mask:  # the state's mask is constant
            return first_node
        node = first_node + write_count % self.ring_size
        self.overwritten_count += node in self.rings
        self.rings[node] = mask
        self.ring_write_counts[state] = write_count + 1
        return node

    def create_reader(self) -> Callable[[Array], Array]:
        """Return a thread-safe function from nodes to their current masks."""
        indexed, rings = list(self.indices), dict(self.rings)

        def get_masks(nodes: Array) -> Array:
            row = nodes & (1 << MASK_BITS) - 1
            in_ring = np.flatnonzero(np.isin(nodes, list(rings)))
            row[in_ring] = len(indexed) + np.arange(len(in_ring))
            masks = [*indexed, *(rings[node] for node in nodes[in_ring].tolist())]
            bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
            return np.unpackbits(bits[row], axis=1, count=self.action_count).view(bool)

        return get_masks
