"""Checksums of sampled transitions of each run, to detect a run name reused for other data."""

import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Mapping

from rhostream_agents.transitions import COMPUTED_REWARD, Transition, Transitions

# A run of n transitions keeps O(log n) checksums: at these seqs, and at its last batch's end.
_SORTED_CHECKPOINTS = [0, 1, 2, 3, *(2**power for power in range(2, 63))]
CHECKPOINTS = frozenset(_SORTED_CHECKPOINTS)
_PAIR = struct.Struct("<QI")  # (seq, checksum), packed since there may be 100,000 runs


def compute_row_checksum(row: Transition, seq: int) -> dict[int, int]:
    """Return the checksum of `row` by its `seq`, or {} if `seq` is not a checkpoint."""
    if seq not in CHECKPOINTS:
        return {}
    reward = 0.0 if row.flags & COMPUTED_REWARD else row.reward
    return {seq: _checksum_values([*row.state, row.action, reward, *row.next_state])}


def compute_batch_checksums(rows: Transitions, start: int, stored: bytes) -> dict[int, int]:
    """Return checksums by seq for the checkpoints, the last row and the seqs in `stored`.

    `start` is the seq of the first row. A reward that the formula computes must still be NaN.
    """
    end = start + len(rows)
    first_index = bisect_left(_SORTED_CHECKPOINTS, start)
    seqs = set(_SORTED_CHECKPOINTS[first_index : bisect_left(_SORTED_CHECKPOINTS, end)])
    seqs.update(seq for seq in (end - 1, *unpack_checksums(stored)) if start <= seq < end)
    checksums = {}
    for seq in sorted(seqs):
        row = seq - start
        reward = rows.reward.item(row)
        values = [*rows.state[row], rows.action[row], reward if reward == reward else 0.0]
        checksums[seq] = _checksum_values([*values, *rows.next_state[row]])
    return checksums


def _checksum_values(values: Iterable[float]) -> int:
    numbers = [value + 0.0 for value in values]  # -0.0 becomes 0.0
    return zlib.crc32(struct.pack(f"<{len(numbers)}d", *numbers))


def pack_checksums(checksums: Mapping[int, int]) -> bytes:
    return b"".join(_PAIR.pack(*pair) for pair in checksums.items())


def unpack_checksums(data: bytes) -> dict[int, int]:
    return dict(_PAIR.iter_unpack(data))


def merge_checksums(stored: bytes, added: bytes) -> bytes:
    """Merge packed checksums, retaining the checkpoints and the highest seq."""
    checksums = unpack_checksums(stored + added)
    last_seq = max(checksums)
    return pack_checksums({s: c for s, c in checksums.items() if s in CHECKPOINTS or s == last_seq})
